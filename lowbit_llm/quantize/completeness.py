"""Refuses a checkpoint that does not fit its model, where transformers would only log that."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..checkpoints.leftovers import UnsupportedError, any_of, listed

# Tables that old versions saved and that are now computed, and scales for another program's cache.
_HARMLESS = any_of(r"""
    inv_freq (cos|sin)_cached masked_bias causal_mask (attn|attention)\.bias position_ids
    token_type_ids embed_positions\.(weights|_float_tensor) version _extra_state
    num_batches_tracked \w+_embeddings\._weight embeddings_project\.\w+
    (q|k|v|kv|prob)_(scale|zero_point) _amax
""")
# Parts that a class may go without, since they do not change what it computes for text.
_OTHER_PARTS = any_of(r"""
    pooler seq_relationship mtp\w* \w*(visual|vision|audio|image)\w* \w*projector
    masked_spec_embed mask_token
""")
_CROSS_ATTENTION = any_of(r"crossattention ln_cross_attn")


def _has_part(name: str, parts: re.Pattern[str]) -> bool:
    return any(map(parts.fullmatch, name.split(".")))


def _is_harmless(name: str) -> bool:
    return any(_HARMLESS.fullmatch(".".join(name.split(".")[-count:])) for count in (1, 2))


def _is_own_class(model: Any) -> bool:
    return type(model).__name__ in (model.config.architectures or ())


def _is_zero_bias(name: str, stored: Callable[[], dict[str, torch.Tensor]]) -> bool:
    """AutoGPTQ gives every layer a bias. transformers may have renamed all but its ending."""
    ending = ".".join(name.split(".")[-2:])
    alike = [t for n, t in stored().items() if f".{n}".endswith(f".{ending}")]
    return bool(alike) and not any(tensor.any() for tensor in alike)


def unused_tensors(
    model: Any,
    unexpected: Iterable[str],
    stored: Callable[[], dict[str, torch.Tensor]],
    may_cut_layers: bool,
) -> list[str]:
    """Of the tensors that found no place, those without which the model computes otherwise."""
    modules = dict(model.named_modules(remove_duplicate=False))
    buffers = dict(model.named_buffers(remove_duplicate=False))
    text = model.config.get_text_config()
    mtp_layers = getattr(text, "num_nextn_predict_layers", 0) or getattr(text, "num_mtp_layers", 0)
    prefix, zero_biases = model.base_model_prefix, dict[str, bool]()

    def matters(name: str) -> bool:
        # A name keeps the checkpoint's prefix, which this class may have or lack.
        if model.base_model is model:
            name = name.removeprefix(f"{prefix}.")
        elif name.partition(".")[0] not in modules and f"{prefix}.{name.split('.')[0]}" in modules:
            name = f"{prefix}.{name}"
        parts = name.split(".")
        depth = next(n for n in range(len(parts) - 1, -1, -1) if ".".join(parts[:n]) in modules)
        owner, child = modules[".".join(parts[:depth])], parts[depth]
        ending = ".".join(parts[-2:])
        if name in buffers or _is_harmless(name):
            return False
        if isinstance(owner, torch.nn.ModuleList) and child.isdigit():
            is_layers = len(owner) == getattr(text, "num_hidden_layers", None)
            is_mtp = is_layers and int(child) < len(owner) + (mtp_layers or 0)
            return not (may_cut_layers or is_mtp)
        if _OTHER_PARTS.fullmatch(child):
            return False
        if owner is model.base_model or owner is model:  # perhaps a part of another class
            return owner is model.base_model and _is_own_class(model)
        if parts[-1] == "bias" and ending not in zero_biases:
            zero_biases[ending] = _is_zero_bias(name, stored)
        return not zero_biases.get(ending)

    return list(filter(matters, unexpected))


def absent_tensors(model: Any, missing: Iterable[str]) -> list[str]:
    """Of the tensors that the checkpoint lacks, those that are not a new head or the like."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    body = "" if model.base_model is model else f"{model.base_model_prefix}."
    missing = {name for name in missing if not _is_harmless(name)}
    if not _is_own_class(model):
        missing = {n for n in missing if n.startswith(body) and not _has_part(n, _CROSS_ATTENTION)}
    # A part that is wholly absent is not run, as with the decoder of an encoder's checkpoint.
    present = {name.removeprefix(body).partition(".")[0] for name in parameters.keys() - missing}
    encodes_only = any("Encoder" in name for name in model.config.architectures or ())

    def is_needed(name: str) -> bool:
        part = name.removeprefix(body).partition(".")[0]
        if encodes_only and part == "decoder":
            return False
        return not (
            _OTHER_PARTS.fullmatch(name.rpartition(".")[2])
            or (_OTHER_PARTS.fullmatch(part) and part not in present)
        )

    return list(filter(is_needed, missing))


def unused_error(names: list[str], model: Any, source: str) -> UnsupportedError:
    return UnsupportedError(
        f"Cannot load {listed(names)} from {source}: its config leaves no place for it in "
        f"{type(model).__name__}, which would compute something else. If the config belongs to "
        "these weights, upgrade transformers and lowbit_llm, or load another version of the model."
    )
