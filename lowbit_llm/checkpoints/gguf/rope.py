"""transformers' `rope_parameters` from GGUF metadata, with llama.cpp's defaults."""

import math
from typing import Any

from ..leftovers import UnsupportedError
from .metadata import Metadata

# Each divides the frequencies: always, or up to and past the original context length.
_ONE_TABLE, _TWO_TABLES = (
    ("rope_freqs.weight",),
    ("rope_factors_short.weight", "rope_factors_long.weight"),
)
TABLES = (*_ONE_TABLE, *_TWO_TABLES)


def _from_tables(get: Metadata, names: tuple[str, ...], factor: float, original: int) -> Any:
    """LongRoPE with one table is transformers' way to say: divide each frequency by its factor."""
    tables = [[factor * float(v) for v in get.file.tensors[name].data[:1024]] for name in names]
    if not all(0 < value < math.inf for table in tables for value in table):
        raise ValueError("its rotary frequencies are not finite")
    is_long, context = names == _TWO_TABLES, get("context_length")
    rope = {
        "rope_type": "longrope",
        "short_factor": tables[0],
        "long_factor": tables[-1],
        "original_max_position_embeddings": original if is_long else context,
        "factor": context / original if is_long else 1.0,
    }
    scale = get("rope.scaling.attn_factor", None if is_long else 1.0)
    return rope if scale is None else rope | {"attention_factor": scale}


def _yarn(get: Metadata, factor: float, original: int) -> Any:
    rope = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
    for name in ("beta_fast", "beta_slow", "truncate"):
        if (value := get(f"rope.scaling.yarn_{name}", None)) is not None:
            rope[name] = value
    if (scale := get("rope.scaling.attn_factor", 1.0)) != 1:
        rope["attention_factor"] = scale * (1 + 0.1 * math.log(max(factor, 1)))
    return rope


def read_rope(get: Metadata, theta: float = 10000.0) -> dict[str, Any]:
    kind = get("rope.scaling.type", "linear")
    factor = get("rope.scaling.factor", get("rope.scale_linear", 0))  # the latter is its old name
    factor = float(factor) if factor and kind != "none" else 1.0
    original = get("rope.scaling.original_context_length", 0) or get("context_length")
    tables = tuple(name for name in TABLES if name in get.file.tensors)
    if tables in (_ONE_TABLE, _TWO_TABLES) and (
        kind in ("none", "linear", "longrope") or (kind == "yarn" and factor == 1)
    ):
        rope = _from_tables(get, tables, factor, original)
    elif tables or kind not in ("none", "linear", "yarn"):
        beside = f" with {' and '.join(tables)}" if tables else ""
        raise UnsupportedError(f"its {get.architecture}.rope.scaling.type is {kind!r:.40}{beside}")
    elif kind == "yarn":
        rope = _yarn(get, factor, original)
    else:
        rope = {"rope_type": "default"} if factor == 1 else {"rope_type": kind, "factor": factor}
    return {"rope_theta": get("rope.freq_base", theta), **rope}
