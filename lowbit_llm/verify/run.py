"""verify(): asks both questions of one model."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from ..checkpoints.folder import check_source
from ..checkpoints.foreign import stored_quantization
from ..formats import find_format
from ..generation.runtime import origin_of
from ..loading.auto import AutoModelForCausalLM
from ..nn.packed_module import is_low_bit
from ..quantize.divergence import SAMPLE_TEXT
from ..quantize.texts import Texts, read_texts, to_windows
from .cost import Original
from .implementation import check_implementation
from .reference import load_original
from .verdict import Verdict

_WINDOW_TOKENS = 512
_FEWEST_TOKENS, _DEFAULT_TOKENS = 64, 2048


def _float_source(model: Any) -> str | None:
    """The checkpoint that the model was converted from, if it was in this process."""
    origin = origin_of(model)
    if origin.is_lost:
        return None
    try:
        is_float = origin.name and not stored_quantization(origin.name, **origin.hub_options)
    except OSError:  # its checkpoint cannot be read now
        return None
    return origin.name if is_float and model.hf_quantizer.converted_here else None


def verify(
    model: Any,
    tokenizer: Any = None,
    *,
    original: str | os.PathLike[str] | None = None,
    formats: Iterable[str] = (),
    text: Texts | None = None,
    tokens: int = _DEFAULT_TOKENS,
    long_tokens: int = 1280,
    logits_file: str | os.PathLike[str] | None = None,
) -> Verdict:
    """Checks that a low-bit language model runs right, and measures what rounding cost it.

    Args:
        model: A low-bit, decoder-only model.
        tokenizer: By default, the one of its checkpoint.
        original: The float checkpoint. By default, the one that the model was just converted
            from. Without any, only the implementation is checked.
        formats: Other formats to convert the original to, and to measure beside the model.
        text: What to measure the cost on, in any form that `calibration=` takes.
        tokens: How much of the text to use at most.
        long_tokens: The length of the long prompt with its reply, or 0 to skip all checks.
        logits_file: A safetensors file for the token ids and every model's logits.
    """
    if not hasattr(model, "generate") or not is_low_bit(model) or model.config.is_encoder_decoder:
        raise ValueError(
            "verify takes a low-bit, decoder-only model, as from AutoModelForCausalLM."
        )
    if elsewhere := {each.device for each in model.parameters() if not each.is_cpu}:
        raise ValueError(
            f'verify runs on the CPU, and this model is on {elsewhere.pop()}. Use model.to("cpu").'
        )
    if tokens < _FEWEST_TOKENS or (long_tokens and long_tokens < 2 * _FEWEST_TOKENS):
        raise ValueError("tokens must be 64 or more, and long_tokens 128 or more, or 0.")
    origin = origin_of(model)
    tokenizer = origin.tokenizer if tokenizer is None else tokenizer
    if tokenizer is None:
        raise ValueError("This model's checkpoint has no tokenizer. Pass one.")
    formats = [
        find_format(name).name for name in ([formats] if isinstance(formats, str) else formats)
    ]
    source = _float_source(model) if original is None else os.fspath(original)
    if source is None and (formats or text is not None or logits_file or not long_tokens):
        raise ValueError("Measuring the cost needs the float model. Name it as the original.")
    if source is None and tokens != _DEFAULT_TOKENS:
        warnings.warn("tokens is ignored: no cost is measured without the original.", stacklevel=2)
    # Checked in advance, since the work takes minutes.
    if original is not None:
        check_source(original)
    if logits_file and not Path(logits_file).parent.is_dir():
        raise FileNotFoundError(f"There is no folder {Path(logits_file).parent} for the logits.")
    sample = SAMPLE_TEXT.read_text(encoding="utf-8")
    window = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    texts = read_texts([sample] if text is None else text)
    windows = to_windows(texts, tokenizer, min(_WINDOW_TOKENS, window or _WINDOW_TOKENS), tokens)

    verdict, was_training = Verdict(origin.name or type(model).__name__), model.training
    model.eval()
    try:
        if long_tokens:
            verdict.checks, verdict.parting = check_implementation(
                model, tokenizer, sample, long_tokens
            )
        if source is not None:
            options = {"trust_remote_code": origin.trust_remote_code}
            options |= origin.hub_options if original is None else {}
            _measure_costs(
                verdict, model, tokenizer, source, options, formats, windows, logits_file
            )
    finally:
        model.train(was_training)
    return verdict


def _measure_costs(
    verdict: Verdict,
    model: Any,
    tokenizer: Any,
    source: str,
    options: dict[str, Any],
    formats: list[str],
    windows: list[torch.Tensor],
    logits_file: str | os.PathLike[str] | None,
) -> None:
    original = Original(load_original(source, **options), windows, bool(logits_file))
    verdict.tokens = sum(map(len, windows))
    dumped = {"token_ids": windows, "original": original.logits}
    for format in (None, *formats):
        name = format or f"this model ({model.config.quantization_config.format or 'as stored'})"
        candidate = model
        if format is not None:
            candidate = AutoModelForCausalLM.from_pretrained(
                source, load_in_low_bit=format, tokenizer=tokenizer, **options
            )
        cost, logits = original.cost_of(name, candidate)
        verdict.costs.append(cost)
        dumped[format or "model"] = logits
    verdict.original_perplexity, verdict.original_nbytes = original.perplexity, original.nbytes
    if logits_file:
        tensors = {name: torch.cat(parts) for name, parts in dumped.items()}
        save_file(tensors | {"window_lengths": torch.tensor(list(map(len, windows)))}, logits_file)
