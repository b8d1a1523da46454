"""Keeps transformers from stacking a checkpoint's experts, which would read them all in float."""

import copy
from typing import Any

from transformers.core_model_loading import ConversionOps

from ..nn.sources import ExpertsSource


class _KeepApart(ConversionOps):
    def convert(
        self,
        tensors: dict[str, Any],
        source_patterns: list[str],
        target_patterns: list[str],
        **_: Any,
    ) -> dict[str, Any]:
        pieces = zip(*(tensors[pattern] for pattern in source_patterns), strict=True)
        return {target_patterns[0]: ExpertsSource.of(list(pieces))}


def keep_experts_apart(conversion: Any) -> Any:
    steps = [
        (type(op).__name__, getattr(op, "dim", None))
        for op in getattr(conversion, "operations", ())
    ]
    expected = [("MergeModulelist", 0), ("Concatenate", 1)][: len(conversion.source_patterns)]
    is_weight = conversion.target_patterns[0].rstrip("$").endswith(("up_proj", "down_proj"))
    if steps == expected and is_weight and len(conversion.target_patterns) == 1:
        conversion = copy.copy(conversion)
        conversion.operations = [_KeepApart()]
    return conversion
