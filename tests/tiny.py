"""Small random models of every family, and other helpers that tests share."""

import copy
import dataclasses
import functools
import os
import warnings

import tokenizers
import torch
import transformers
from tiny_families import FAMILIES, WRAPPERS

import lowbit_llm
from lowbit_llm.kernels.structs import Pairing
from lowbit_llm.models import plan

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 264
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% if enable_thinking %}?{% endif %}{% endif %}"
)

_SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_experts_per_tok": 2}
_SHARED = {
    "n_routed_experts": 8,
    "moe_intermediate_size": 128,
    "first_k_dense_replace": 1,
    "n_group": 2,
    "topk_group": 1,
    **_SIZES,
}
_LATENT = {
    "kv_lora_rank": 64,
    "q_lora_rank": 64,
    "qk_rope_head_dim": 32,
    "qk_nope_head_dim": 32,
    "v_head_dim": 64,
    "head_dim": ...,
    "num_key_value_heads": 4,
}
MIXTURES = {
    "mixtral": _SIZES,
    "qwen3_moe": {**_SIZES, "moe_intermediate_size": 128, "norm_topk_prob": True},
    "glm4_moe": {**_SHARED, "use_qk_norm": True, "attention_bias": True},
    "gpt_oss": {**_SIZES, "num_local_experts": 4, "sliding_window": 24},
    "deepseek_v3": {**_SHARED, **_LATENT},
    "glm_moe_dsa": {**_SHARED, **_LATENT, "index_n_heads": 16, "index_head_dim": 64},
}


def float_model(model_type="llama", seed=0, **overrides):
    """Weights are large enough for attention to be sharp, so that a wrong position shows."""
    fields = {
        "vocab_size": VOCABULARY,
        "hidden_size": 136,
        "intermediate_size": 200,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "max_position_embeddings": 16384,
        "pad_token_id": 256,
        "bos_token_id": 257,
        "eos_token_id": 258,
    }
    fields |= FAMILIES.get(model_type, {}) | overrides
    fields = {name: copy.deepcopy(value) for name, value in fields.items() if value is not ...}
    auto_class = transformers.AutoModelForCausalLM
    if model_type in WRAPPERS:
        (model_type, tower), auto_class = (
            WRAPPERS[model_type],
            transformers.AutoModelForImageTextToText,
        )
        fields = {"text_config": fields, "vision_config": dict(tower)}
        if model_type == "muse_glimmer":
            fields |= {"out_hidden_size": 64, "projector_hidden_size": 16}
    config = transformers.AutoConfig.for_model(model_type, **fields)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        if model_type == "mistral4":  # which no Auto class has
            model = transformers.Mistral4ForCausalLM(config).eval()
        else:
            model = auto_class.from_config(config).eval()
        for parameter in model.parameters():
            if parameter.dim() >= 2:
                parameter.normal_(std=1.3 / max(parameter.shape[-1], 1) ** 0.5)
            else:
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
        for name, parameter in model.named_parameters():
            # From a memory of 100 tokens to one of 1.
            if name.endswith(".A_log") and parameter.dim() == 1:
                parameter.copy_(torch.linspace(-5, -0.5, len(parameter)))
            # Gemma 4 leaves it to this norm to scale the scores.
            if name.endswith("q_norm.weight") and model_type.startswith("gemma4"):
                parameter *= 1.5 / len(parameter) ** 0.5
        for name, buffer in model.named_buffers():
            if name.endswith(("correction_bias", "expert_bias", "layer_scalar")):
                buffer.add_(torch.randn_like(buffer), alpha=0.1)
        if model_type in ("qwen3_5_moe_text", "qwen3_next"):
            # Their gates amplify rounding, which a louder embedding brings down to the others'.
            model.model.embed_tokens.weight *= 8
    return model


_converted = {}


def low_bit_model(model_type="llama", seed=0, options=None, **overrides):
    """Each is converted once. Every caller gets its own copy, and the conversion's warnings."""
    key = repr((model_type, seed, options, overrides, os.environ.get("LOWBIT_BACKEND")))
    if key not in _converted:
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            model = float_model(model_type, seed, **overrides)
            model = lowbit_llm.optimize_model(model, tokenizer=byte_tokenizer(), **options or {})
        _converted[key] = model, said
    model, said = _converted[key]
    for each in said:
        warnings.warn(each.message, stacklevel=2)
    return copy.deepcopy(model)


@functools.cache
def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<pad>", "<s>", "</s>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="</s>", chat_template=TEMPLATE
    )


def tokenizer_with(template, special="", added=""):
    """A new one, since all tests share `byte_tokenizer()`."""
    tokenizer = byte_tokenizer.__wrapped__()
    tokenizer.add_tokens(special.split(), special_tokens=True), tokenizer.add_tokens(added.split())
    tokenizer.chat_template = template
    return tokenizer


def random_ids(*shape, seed=0):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def logits_in_chunks(model, ids, sizes, mask=None, cache=None):
    """Feeds ids [batch, tokens] in pieces of these sizes."""
    parts, end = [], 0
    for chunk in ids.split(list(sizes), dim=1):
        end += chunk.shape[1]
        seen = None if mask is None else mask[:, :end]
        output = model(chunk, attention_mask=seen, past_key_values=cache, use_cache=True)
        parts.append(output.logits)
        cache = output.past_key_values
    return torch.cat(parts, dim=1)


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def mean_kl(expected, actual):
    expected, actual = expected.log_softmax(-1), actual.log_softmax(-1)
    return (expected.exp() * (expected - actual)).sum(-1).mean().item()


def plant_in_ops(monkeypatch, kind, change):
    """From now on, layers are fused with `change(op)` in place of each op of this kind."""

    def faulty(layer_ops, site, honest=plan.Segment):
        return honest([change(op) if isinstance(op, kind) else op for op in layer_ops], site)

    monkeypatch.setattr(plan, "Segment", faulty)


def with_other_pairs(op):
    return dataclasses.replace(op, pairing=Pairing(1 - op.pairing))


def with_window_changed(op, by):
    store = op.attention.store
    store = store._replace(spec=dataclasses.replace(store.spec, window=store.spec.window + by))
    return dataclasses.replace(op, attention=dataclasses.replace(op.attention, store=store))


def last_call_was_fused(model):
    return [layer.last_call_reason is None for layer in lowbit_llm.explain(model).layers]


QUESTIONS = [
    "你好",
    "世界第一高峰？",
    "And the second? 👋",
    "请用一句话总结。",
    "  spaces,\ttabs\nand lines ",
    "👩‍👩‍👧 是什么意思？",
    "Write 3.14159 in words.",
    "龘 こんにちは",
    "What did I ask first?",
    "谢谢！🙏",
]


def converse(model, tokenizer, questions, with_cache, **options):
    """Everything that stream_chat shows over these turns, and each turn's cache."""
    torch.manual_seed(1)
    history, shown, caches = [], [], []
    for question in questions:
        cache = caches[-1] if with_cache and caches else None
        steps = list(
            model.stream_chat(
                tokenizer,
                question,
                history,
                past_key_values=cache,
                return_past_key_values=True,
                **options,
            )
        )
        shown.append([step[0] for step in steps])
        history = steps[-1][1]
        caches.append(steps[-1][2])
    return shown, caches
