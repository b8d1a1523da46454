"""The models that put a vision tower around a text decoder, and the few facts in which they differ.

Each has `get_image_features`, whose rows take the place of the embeddings of its image tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from ..nn.wrappers import wrapped_model


@dataclass(frozen=True)
class VisionWrapper:
    decoder: str = "language_model"  # its attribute in `model.model`
    # Whether image tokens have a time, a row and a column as their position (M-RoPE).
    has_position_axes: bool = False
    # By the text config: whether the tokens of an image also attend to its later ones.
    is_bidirectional: Callable[[Any], bool] = lambda text: False
    full_layers_see_ahead: bool = True  # or else only sliding layers do so
    token_types: str = "mm_token_type_ids"  # the forward's argument that marks image tokens
    features_are_one_tensor: bool = False  # otherwise there is one for each image
    # By the config: ids that the wrapper replaces before the decoder looks them up.
    replaced_ids: Callable[[Any], dict[int, int]] = lambda config: {}


def _gemma3_ids(config: Any) -> dict[int, int]:
    is_outside = config.image_token_id >= config.text_config.vocab_size
    return {config.image_token_id: 0} if is_outside else {}


def _gemma4_ids(config: Any) -> dict[int, int]:
    media = config.image_token_id, config.video_token_id, config.audio_token_id
    return dict.fromkeys(media, config.text_config.pad_token_id)


_QWEN = VisionWrapper(has_position_axes=True)
_GEMMA4 = VisionWrapper(
    is_bidirectional=lambda text: text.use_bidirectional_attention == "vision",
    replaced_ids=_gemma4_ids,
)
_IDEFICS3 = VisionWrapper(decoder="text_model")

VISION_WRAPPERS = {
    "gemma3": VisionWrapper(
        is_bidirectional=lambda text: True,
        token_types="token_type_ids",
        features_are_one_tensor=True,
        replaced_ids=_gemma3_ids,
    ),
    "gemma4": replace(_GEMMA4, full_layers_see_ahead=False),
    "gemma4_unified": _GEMMA4,
    "idefics3": _IDEFICS3,
    "lfm2_vl": VisionWrapper(),
    "lfm3_vl": VisionWrapper(),
    "mistral3": VisionWrapper(),
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "qwen3_vl": _QWEN,
    "qwen3_vl_moe": _QWEN,
    "qwen4": _QWEN,
    "qwen4_exp": _QWEN,
    "qwen4_moe": _QWEN,
    "smolvlm": _IDEFICS3,
}


def vision_wrapper_of(model: Any) -> VisionWrapper | None:
    """None also for the class that holds only the text model of such a checkpoint."""
    wrapper = VISION_WRAPPERS.get(getattr(getattr(model, "config", None), "model_type", ""))
    inner = wrapper and getattr(wrapped_model(model), "model", None)
    return wrapper if wrapper and hasattr(inner, wrapper.decoder) else None


def sees_images(model: Any) -> bool:
    """A wrapper may have been built without its tower."""
    return vision_wrapper_of(model) is not None and model.config.vision_config is not None


def encoder_modules(model: Any) -> set[nn.Module]:
    """The towers and projectors: all that such a model has beside its decoder and its head."""
    if (wrapper := vision_wrapper_of(model)) is None:
        return set()
    children = wrapped_model(model).model.named_children()
    return {each for name, child in children if name != wrapper.decoder for each in child.modules()}
