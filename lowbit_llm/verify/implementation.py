"""Is the implementation right? Our layers against stock float32 on the same rounded weights.

Rounding activations and the cache is the only intended difference. So the reference is run a second
time with that rounding, and our error is measured in units of the noise that this shows.
"""

import re
from collections.abc import Iterator
from typing import Any

import torch
from transformers import DynamicCache

from ..generation.caches import use_pages
from ..generation.rope import rope_boundary
from ..generation.runtime import runtime_of
from ..loading.explain import explain
from ..models.decoder import FusedDecoder
from ..nn.cache import PagedLayer, batch_of
from ..nn.packed_module import HoldsPacked
from ..nn.stock_state import StockState
from .reference import RoundingCache, dequantized_twin, round_inputs, unfused_twin
from .results import Check, Parting
from .trace import Trace, find_stages, last_logits_only, trace

# Healthy models reach about 2 at their worst position.
NOISE_LIMIT = 4.0
# A near tie in a router can go either way, and then a token rightly takes another expert.
_REROUTED_SHARE = 0.05
_SHORT_TOKENS, _DECODED_TOKENS, _GENERATED_TOKENS = 96, 12, 128
_SECRET = "4817"


def _check_weights(model: Any) -> Check:
    for name, module in model.named_modules():
        for weight in module.packed_weights().values() if isinstance(module, HoldsPacked) else ():
            if damage := weight.damage():
                remedy = "Convert or download the model again."
                return Check("weights", False, f"{name}: {damage}. {remedy}", name)
    return Check("weights", True, "every checksum matches")


class _Reference:
    """The twin's states for one text, and the noise of each."""

    def __init__(self, model: Any, twin: Any, ids: torch.Tensor, first_logits: int) -> None:
        self._ids, self._first_logits = ids, first_logits
        self._names = ["the embedding", *find_stages(model), "the output head"]
        self._routes = any("Experts" in type(module).__name__ for module in model.modules())
        self.exact = trace(twin, ids, first_logits=first_logits)
        cache = RoundingCache(config=model.config.get_text_config(decoder=True))
        cache.format = runtime_of(model).cache_format or "float16"
        round_inputs(twin, True)
        rounded = trace(twin, ids, None, cache, self.exact, first_logits)
        round_inputs(twin, False)
        # One position can be quiet by luck; a stage without any rounding still has float32's.
        self._noise = [
            noise.clamp(min=noise.median()) + 1e-5 * states[0].norm(dim=-1) + 1e-30
            for noise, states in zip(
                self._distances(rounded), self._stages(self.exact), strict=True
            )
        ]

    @staticmethod
    def _stages(run: Trace) -> list[torch.Tensor]:
        return [run.inputs[0], *run.outputs, run.logits]

    def _distances(self, run: Trace) -> list[torch.Tensor]:
        pairs = zip(self._stages(run), self._stages(self.exact), strict=True)
        return [(ours - exact)[0].norm(dim=-1).nan_to_num(torch.inf) for ours, exact in pairs]

    def check(self, name: str, model: Any, chunks: list[int] | None = None) -> Check:
        cache = None if chunks is None else _new_cache(model)
        run = trace(model, self._ids, chunks, cache, self.exact, self._first_logits)
        worst = 0.0
        for stage, distance, noise in zip(
            self._names, self._distances(run), self._noise, strict=True
        ):
            ratios = distance / noise
            beyond = (ratios > NOISE_LIMIT).nonzero()
            if len(beyond) > _REROUTED_SHARE * len(ratios) * self._routes:
                index = int(beyond[0])
                position = self._first_logits + index if stage == self._names[-1] else index
                detail = (
                    f"{stage} is {ratios[index]:.1f} times the rounding noise off at position "
                    f"{position}, and up to {ratios.max():.1f}; the limit is {NOISE_LIMIT:g}"
                )
                return Check(name, False, detail, stage, position)
            worst = max(worst, float(ratios[ratios <= NOISE_LIMIT].max()))
        return Check(name, True, f"at most {worst:.1f} times the rounding noise")


def _new_cache(model: Any) -> Any:
    cache = DynamicCache(config=model.config.get_text_config(decoder=True))
    use_pages(model, cache)
    return cache


def _chunks(model: Any, tokens: int, sizes: list[int]) -> list[int]:
    """These sizes, then the rest, then single tokens."""
    singles = min(_DECODED_TOKENS, tokens - 1)
    fits = sum(sizes) < tokens - singles
    # Some recurrent layers continue from their state only when given a single token.
    sizes = sizes if fits and _takes_any_chunks(model) else []
    return [*sizes, tokens - singles - sum(sizes), *[1] * singles]


def _takes_any_chunks(model: Any) -> bool:
    cache = _new_cache(model)
    layers = [layer for layer in cache.layers if not getattr(layer, "is_sliding", False)]
    return batch_of(cache) is not None or not StockState(layers).is_recurrent


def _long_prompt(tokenizer: Any, filler: str, tokens: int) -> list[int]:
    """A fact, a lot of other text, and a question whose answer has been begun."""
    fact, answer = f"The door code is {_SECRET}. Remember it.", "The door code is"
    filler_ids = tokenizer(filler, add_special_tokens=False, verbose=False)["input_ids"]

    def encode(count: int) -> list[int]:
        between = tokenizer.decode((filler_ids * (count // len(filler_ids) + 1))[:count])
        text = f"{fact}\n\n{between}\n\nWhat is the door code?"
        if not getattr(tokenizer, "chat_template", None):
            return list(tokenizer(f"{text}\n{answer}", verbose=False)["input_ids"])
        messages = [{"role": "user", "content": text}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)
        return [*ids["input_ids"], *tokenizer(answer, add_special_tokens=False)["input_ids"]]

    return encode(max(0, tokens - len(encode(0))))[-tokens:]


def _find_parting(
    tokenizer: Any, ours: torch.Tensor, exact: torch.Tensor, start: int
) -> Parting | None:
    """Logits are [generated tokens, vocabulary]; the first chose the token at `start`."""
    differs = (ours.argmax(-1) != exact.argmax(-1)).nonzero()
    if not len(differs):
        return None
    step = int(differs[0])

    def top_five(logits: torch.Tensor) -> list[tuple[str, float]]:
        values, ids = logits[step].topk(5)
        return [
            (tokenizer.decode([i]), v) for i, v in zip(ids.tolist(), values.tolist(), strict=True)
        ]

    gap = exact[step].max() - exact[step, ours[step].argmax()]
    # Two logits move, each by the usual noise, and the step that parts is a noisy one.
    noise = 2**0.5 * (ours - exact).std(-1).median()
    return Parting(start + step, top_five(ours), top_five(exact), bool(gap <= NOISE_LIMIT * noise))


def _check_generation(
    model: Any, ids: torch.Tensor, generated: Any, exact: Trace, parting: Parting | None
) -> Check:
    """`generate` skips the forwards that the other checks follow, so it is compared as a whole."""
    name, ours = "long generation", torch.cat(generated.logits)
    start = ids.shape[1] - len(ours)
    with torch.no_grad():
        whole = model(ids, use_cache=True, **last_logits_only(model, len(ours)))
    logits, layers = whole.logits[0, -len(ours) :], explain(model).layers
    same_bits = all(layer.fused for layer in layers)
    noise = (logits - exact.logits[0]).norm(dim=-1)
    limit = (
        0
        if same_bits
        else NOISE_LIMIT * noise.clamp(min=noise.median()) + 1e-4 * logits.norm(dim=-1)
    )
    beyond = (~((ours - logits).norm(dim=-1) <= limit)).nonzero()
    if len(beyond) > _REROUTED_SHARE * len(ours) * (not same_bits):
        layer, position = "the output head", start + int(beyond[0])
        if same_bits:
            pairs = zip(generated.past_key_values.layers, whole.past_key_values.layers, strict=True)
            layer, position = next(_cache_differences(layers, pairs), (layer, position))
        detail = f"generate and one forward call first differ in {layer} at position {position}"
        return Check(name, False, detail, layer, position)
    text = (
        "the reference's text"
        if parting is None
        else f"the same text up to position {parting.position}"
    )
    bits = "the same bits as one forward call, and " if same_bits else ""
    return Check(name, True, f"{len(ours)} tokens with {bits}{text}")


def _cache_differences(layers: Any, pairs: Any) -> Iterator[tuple[str, int]]:
    for layer, (stepped, whole) in zip(layers, pairs, strict=True):
        if not isinstance(stepped, PagedLayer):
            continue
        tokens = min(stepped.get_seq_length(), whole.get_seq_length())
        differs = torch.zeros(tokens, dtype=torch.bool)
        for ours, expected in ((stepped.keys, whole.keys), (stepped.values, whole.values)):
            assert ours is not None
            differs |= (ours[0, :, :tokens] != expected[0, :, :tokens]).any(-1).any(0)
        if differs.any():
            yield f"the cache of {layer.name}", int(differs.nonzero()[0])


def _check_retrieval(
    tokenizer: Any, reply: list[int], parting: Parting | None, start: int
) -> Check:
    answer = tokenizer.decode(reply)
    if re.match(rf"\W*{_SECRET}", answer):
        return Check("retrieval", True, f"found the fact {start} tokens back")
    if parting is not None and not parting.near_tie:
        theirs = tokenizer.decode(reply[: parting.position - start]) + parting.reference[0][0]
        digits = re.sub(r"^\W*", "", theirs)[: len(_SECRET)]
        if digits and _SECRET.startswith(digits):
            detail = f"answered {answer[:20]!r} where the reference begins {theirs!r}"
            return Check("retrieval", False, detail, None, parting.position)
    return Check("retrieval", True, "not found, but the reference does no better")


def check_implementation(
    model: Any, tokenizer: Any, filler: str, long_tokens: int
) -> tuple[list[Check], Parting | None]:
    checks, twin = [_check_weights(model)], dequantized_twin(model)
    config = model.config.get_text_config(decoder=True)
    # Past a rotary boundary, results rightly depend on how a text is fed.
    window = min(
        getattr(config, "max_position_embeddings", None) or long_tokens, rope_boundary(config)[0]
    )
    length = int(min(long_tokens, window))
    new_tokens = min(_GENERATED_TOKENS, length // 4)
    prompt = torch.tensor([_long_prompt(tokenizer, filler, length - new_tokens)])

    short = prompt[:, :_SHORT_TOKENS]
    reference, variants = _Reference(model, twin, short, 0), {"optimize_model on": model}
    if any(isinstance(module, FusedDecoder) for module in model.modules()):
        variants["optimize_model off"] = unfused_twin(model)
    else:
        variants = {"own forwards": model}
    for name, variant in variants.items():
        checks.append(reference.check(f"{name}, cache off", variant))
        chunks = _chunks(variant, short.shape[1], [43, 20])
        checks.append(reference.check(f"{name}, cache on", variant, chunks))

    generated = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        eos_token_id=None,
        max_new_tokens=new_tokens,
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        no_repeat_ngram_size=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    ids, start = generated.sequences[:, :-1], prompt.shape[1]
    reference = _Reference(model, twin, ids, start - 1)
    chunks = _chunks(model, ids.shape[1], [1, 63, 2, 191, 7, 257])
    checks.append(reference.check("chunked prefill", model, chunks))
    parting = _find_parting(
        tokenizer, torch.cat(generated.logits), reference.exact.logits[0], start
    )
    checks.append(_check_generation(model, ids, generated, reference.exact, parting))
    reply = generated.sequences[0, start:].tolist()
    return [*checks, _check_retrieval(tokenizer, reply, parting, start)], parting
