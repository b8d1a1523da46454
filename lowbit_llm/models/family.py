"""What a family file can state about its decoder layers. The defaults describe Llama."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn


def no_window(attention: nn.Module) -> int | None:
    return None


def window_of_config(attention: nn.Module) -> int | None:
    return getattr(attention.config, "sliding_window", None)


def window_of_layer(attention: nn.Module) -> int | None:
    return vars(attention)["sliding_window"]  # type: ignore[no-any-return]


def always(module: nn.Module) -> bool:
    return True


@dataclass(frozen=True)
class Family:
    """Strings are paths within a decoder layer. Functions take the layer's `self_attn`."""

    # Each tuple's outputs concatenate to queries, keys, values, or to gate, up.
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_output: str = "self_attn.o_proj"
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    activation: str = "mlp.act_fn"

    # For layers that have experts in place of that MLP. The router takes the top of a softmax, and
    # `renormalizes` is asked of it; None means that the family has no such layers.
    router: str = "mlp.gate"
    experts: str = "mlp.experts"
    renormalizes: Callable[[nn.Module], bool] | None = None

    # RMS norms. The output norms apply before the residual is added.
    attention_norm: str = "input_layernorm"
    query_norm: str | None = None
    key_norm: str | None = None
    attention_output_norm: str | None = None
    mlp_norm: str = "post_attention_layernorm"
    mlp_output_norm: str | None = None
    norm_weight_offset: float = 0.0

    rotary_interleaved: bool = False
    rotary_per_layer_type: bool = False
    uses_rotary: Callable[[nn.Module], bool] = always
    window: Callable[[nn.Module], int | None] = no_window

    # Names of config fields.
    attention_soft_cap: str | None = None
    logit_soft_cap: str | None = None
    dropouts: tuple[str, ...] = ("attention_dropout",)

    @property
    def projections(self) -> tuple[str, ...]:
        return *self.qkv, self.attention_output, *self.gate_up, self.down
