"""GLM: the rotary embedding turns adjacent pairs, in part of each head."""

from ..family import Family

FAMILY = Family(
    gate_up=("mlp.gate_up_proj",), activation="mlp.activation_fn", rotary_interleaved=True
)
