"""Helium: the rotary embedding turns adjacent pairs."""

from functools import partial

from ...kernels.structs import Pairing
from ..blocks.layers import serial_layer
from ..family import Family

FAMILY = Family("Helium-1 preview", partial(serial_layer, pairing=Pairing.ADJACENT))
