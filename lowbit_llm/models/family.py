"""What a family file states."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .builder import Builder


@dataclass(frozen=True)
class Family:
    """The defaults describe Llama's embedding, norms and head."""

    # Adds the ops of one decoder layer, which it is given with the builder.
    layer: Callable[["Builder", Any], None]
    norm_weight_offset: float = 0.0  # norms multiply by their weight plus this
    embedding_scale: str | None = None  # a buffer of the embedding
    rotary_per_layer_type: bool = False

    # Names of config fields.
    attention_soft_cap: str | None = None
    logit_soft_cap: str | None = None
    dropouts: tuple[str, ...] = ("attention_dropout",)

    # Multimodal model types that, given only text, are this decoder and a plain head.
    wrappers: tuple[str, ...] = ()

    def rotary_kinds(self, config: Any) -> list[str | None]:
        """The layer types that have a rotary table each."""
        return sorted(set(config.layer_types)) if self.rotary_per_layer_type else [None]
