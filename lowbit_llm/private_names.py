"""The private names of transformers and torch that this package relies on.

Those that every nn.Module has, such as `_parameters`, are used in place.
"""

import warnings
from collections.abc import Callable
from functools import wraps
from pkgutil import resolve_name
from typing import Any, TypeVar

import torch
from torch.nn.modules import module as torch_module
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
from transformers import GenerationMixin, PreTrainedModel

Method = TypeVar("Method", bound=Callable[..., Any])

# The methods that we override, and what is lost if a release of transformers renames one.
_OVERRIDDEN = {
    (GenerationMixin, "_sample"): "generate runs transformers' slower loop, without drafts",
    (GenerationMixin, "_assisted_decoding"): "draft models run in transformers' slower loop",
    (GenerationMixin, "_get_logits_processor"): "NaN logits are not always refused",
    (GenerationMixin, "_get_stopping_criteria"): "ranks may disagree about max_time",
    (GenerationMixin, "_prepare_generation_config"): "a checkpoint's use_cache=False holds",
    (GenerationMixin, "_prepare_cache_for_generation"): "unfused layers use transformers' cache",
    (PreTrainedModel, "_adjust_missing_and_unexpected_keys"): "unused tensors are not refused",
}


def overrides_generation(method: Method) -> Method:
    """Keeps the stock signature, which transformers reads."""
    stock = getattr(GenerationMixin, method.__name__, None)
    return method if stock is None else wraps(stock)(method)  # type: ignore[return-value]


def warn_of_renamed_methods() -> None:
    for (owner, name), loss in _OVERRIDDEN.items():
        if not hasattr(owner, name):
            warnings.warn(
                f"This release of transformers has no {owner.__name__}.{name}, so {loss}. "
                "Upgrade lowbit_llm, or install an earlier transformers.",
                stacklevel=2,
            )


def on_loading_report(model: Any, check: Callable[[Any], None]) -> None:
    """transformers shows a quantizer no loading report, so this meets it on its way, once."""

    def adjust_and_check(report: Any, *args: Any, **kwargs: Any) -> None:
        del model._adjust_missing_and_unexpected_keys
        model._adjust_missing_and_unexpected_keys(report, *args, **kwargs)
        check(report)

    if hasattr(model, "_adjust_missing_and_unexpected_keys"):
        model._adjust_missing_and_unexpected_keys = adjust_and_check


def forget_weight_conversions(model: Any) -> None:
    """A save then keeps the model's own names, instead of reverting to the checkpoint's."""
    model._weight_conversions = []


def has_loaded_adapter(model: Any) -> bool:
    """Whether it has one from transformers' `load_adapter`."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def set_loaded_adapter(model: Any, is_loaded: bool) -> None:
    model._hf_peft_config_loaded = is_loaded


def has_own_cache_class(model: Any) -> bool:
    return not model._supports_default_dynamic_cache()


def unsplit_module_names(model: Any) -> list[str]:
    """The classes that a device map must keep on one device."""
    return list(model._no_split_modules or ())


def dropped_mask_length(generation_config: Any) -> int | None:
    """`generate` drops a mask that is all ones, and notes how long it was."""
    return getattr(generation_config, "_mask_length", None)


def pad_token(generation_config: Any) -> Any:
    return generation_config._pad_token_tensor


def preprocessors_of(pipeline_class: Any) -> list[str]:
    """The arguments of `pipeline` that this class needs, or may use."""
    kind = resolve_name(pipeline_class) if isinstance(pipeline_class, str) else pipeline_class
    names = "tokenizer", "processor", "image_processor", "video_processor", "feature_extractor"
    return [name for name in names if getattr(kind, f"_load_{name}", False) is not False]


def global_forward_hooks() -> list[Any]:
    return [
        *torch_module._global_forward_hooks.values(),
        *torch_module._global_forward_pre_hooks.values(),
    ]


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled
