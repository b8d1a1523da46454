"""ERNIE 4.5: the rotary embedding turns adjacent pairs."""

from functools import partial

from ...kernels.structs import Pairing
from ..blocks.layers import serial_layer
from ..family import Family

FAMILY = Family("ERNIE 4.5 0.3B", partial(serial_layer, pairing=Pairing.ADJACENT))
