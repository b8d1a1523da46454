"""GLM-4-0414: GLM with norms on the outputs of attention and the MLP."""

from functools import partial

from ...kernels.structs import Pairing
from ..blocks.layers import Norms, serial_layer
from ..family import Family

_NORMS = Norms(after_mixer="post_self_attn_layernorm", after_mlp="post_mlp_layernorm")

FAMILY = Family("GLM-4-0414, GLM-Z1", partial(serial_layer, norms=_NORMS, pairing=Pairing.ADJACENT))
