"""GLM: the rotary embedding turns adjacent pairs, in part of each head."""

from functools import partial

from ...kernels.structs import Pairing
from ..blocks.layers import serial_layer
from ..family import Family

FAMILY = Family("GLM-4-9B, GLM-Edge", partial(serial_layer, pairing=Pairing.ADJACENT))
