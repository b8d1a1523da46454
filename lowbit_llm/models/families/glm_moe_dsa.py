"""GLM-5: DeepSeek-V3.2, in which a layer may reuse an earlier one's choice of keys."""

from functools import partial

from ...kernels.structs import Pairing
from ..family import Family
from . import deepseek_v32

FAMILY = Family(
    "GLM-5, GLM-5.1, GLM-5.2",
    partial(deepseek_v32.layer, index_pairing=Pairing.ADJACENT),
    layer_gives_pair=True,
)
