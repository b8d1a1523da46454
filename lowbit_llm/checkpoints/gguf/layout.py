"""How an architecture's file differs from Llama's: its settings, and its tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .metadata import Metadata

Settings = dict[str, Any]
Tensors = dict[str, Any]  # a stack of matrices is a list
OMITTED = object()  # in place of a common setting that a config does not have
MLP_PARTS = ("gate", "up", "down")

# A name stands for a weight and its bias, or for one tensor if the file calls it just that.
_TOP_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_BLOCK_NAMES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    "attn_output": "self_attn.o_proj",
    "attn_sinks.weight": "self_attn.sinks",
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in MLP_PARTS},
    **{f"ffn_{x}_shexp": f"mlp.shared_experts.{x}_proj" for x in MLP_PARTS},
    **{f"ffn_{x}_exps.weight": f"mlp.experts.{x}_proj" for x in ("gate_up", "up", "down")},
    **{f"ffn_{x}_exps.bias": f"mlp.experts.{x}_proj_bias" for x in ("gate_up", "down")},
    "ffn_gate_inp": "mlp.gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "nextn.shared_head_norm": "shared_head.norm",
}


class Block(dict[str, Any]):
    """The tensors of one `blk.N.`, or those outside the blocks, under the file's names.

    A step changes them in place, or moves them to `found` under transformers' names.
    """

    def __init__(self, index: int | None, metadata: Metadata, config: Any) -> None:
        self.index, self.metadata, self.config, self.found = index, metadata, config, Tensors()


Step = Callable[[Block], None]


@dataclass(frozen=True)
class Layout:
    model_type: str
    # The config's fields, where they are not the common ones of config.py.
    settings: Settings = field(default_factory=dict)
    # What undoes the converter's work on each block, in order. Afterwards experts are stacked, and
    # attn_qkv is split unless it has a name.
    steps: Sequence[Step] = ()
    # From the names in a block to those in a decoder layer, where they are not the usual ones.
    names: Mapping[str, str] = field(default_factory=dict)
    # Modules that are called otherwise in all of the usual names, as {"mlp": "feed_forward"}.
    modules: Mapping[str, str] = field(default_factory=dict)
    top_steps: Sequence[Step] = ()
    top_names: Mapping[str, str] = field(default_factory=dict)
    layers: str = "model.layers"
    # Norms that multiply by 1 + weight, of which the file holds that sum: a pattern of their names
    # in a layer or at the top, as transformers has them.
    offset_norms: str = ""
    # Tensors that make no difference, or that a step maps itself: a pattern of their whole names.
    unused: str = ""
    # The fields of a config that has the one above as its `text_config`, if the model has such.
    wrapper: Settings | None = None

    def block_table(self) -> dict[str, str]:
        return self._moved(_BLOCK_NAMES) | dict(self.names)

    def top_table(self) -> dict[str, str]:
        return self._moved(_TOP_NAMES) | dict(self.top_names)

    def _moved(self, names: dict[str, str]) -> dict[str, str]:
        return {
            old: ".".join(self.modules.get(part, part) for part in new.split("."))
            for old, new in names.items()
        }


Architecture = Callable[[Metadata], Layout]
