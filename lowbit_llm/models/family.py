"""What a family file states."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch

from ..state.program_state import ProgramState

if TYPE_CHECKING:
    from .builder import Builder, Pending


class Inputs(NamedTuple):
    """What a call gives a decoder."""

    ids: torch.Tensor | None  # [batch, tokens]
    embeddings: torch.Tensor | None  # [batch, tokens, size]; one of the two is given
    options: Mapping[str, Any]  # the other arguments of its forward
    pack: Callable[[torch.Tensor], torch.Tensor]  # [batch, tokens, n] to [real tokens, n]
    sequences: Sequence[tuple[ProgramState, int]]  # each one's state, and its count of new tokens


def plain_norm(b: "Builder", module: Any) -> "Pending":
    return b.norm(b.hidden, module)


def capped(logits: torch.Tensor, cap: float | None) -> torch.Tensor:
    return logits if cap is None else torch.tanh(logits / cap) * cap


@dataclass(frozen=True)
class Family:
    """The defaults describe Llama."""

    known_as: str  # the released models, by the names that users know
    # Adds the ops of one decoder layer, which it is given with the builder.
    layer: Callable[["Builder", Any], None]

    # The names of the decoder's modules.
    embedding: str = "embed_tokens"
    layers: str = "layers"
    final: str = "norm"
    outer_norms: tuple[str, ...] = ()  # any others outside the layers
    ending: Callable[["Builder", Any], "Pending"] = plain_norm  # describes `final`

    norm_weight_offset: float = 0.0  # norms multiply by their weight plus this
    embedding_scale: str | None = None  # a buffer of the embedding
    # A number of the decoder. It multiplies what is looked up, and not a caller's `inputs_embeds`.
    lookup_scale: str | None = None
    # From the decoder and the embeddings to the first layer's input.
    start: Callable[[Any, torch.Tensor], torch.Tensor] | None = None
    # From the decoder and a call to rows [real tokens, n], named as in `Builder.side`.
    side_inputs: Callable[[Any, Inputs], dict[str, torch.Tensor]] | None = None
    # From the whole model's config and the last hidden states to the head's input.
    before_head: Callable[[Any, torch.Tensor], torch.Tensor] | None = None
    # From the whole model's config and the head's output to the logits.
    logits: Callable[[Any, torch.Tensor], torch.Tensor] | None = None

    rotary_per_layer_type: bool = False
    # How the rotary module repeats each angle: in both halves, at once, or not at all.
    rotary_repeats: Literal["halves", "adjacent", "never"] = "halves"
    # From the config and positions to the factor of their queries.
    query_scale: Callable[[Any, torch.Tensor], torch.Tensor] | None = None
    sees_whole_span: bool = False  # as in Attention
    attention_soft_cap: str | None = None  # a field of the config

    layer_gives_pair: bool = False  # a layer's forward returns its output and one more thing
    output_class: str | None = None  # of the decoder, if its modeling file defines one

    model_type: str = ""  # the name of its file, which `find_family` fills in

    def look_up(self, decoder: Any, ids: torch.Tensor | None) -> torch.Tensor:
        rows: torch.Tensor = decoder.get_submodule(self.embedding)(ids)
        return rows * getattr(decoder, self.lookup_scale) if self.lookup_scale else rows

    def rotary_kinds(self, config: Any) -> list[str | None]:
        """The layer types that have a rotary table each."""
        if not self.rotary_per_layer_type:
            return [None]
        return sorted(set(config.layer_types) - {"conv", "linear_attention"})
