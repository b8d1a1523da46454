"""gpt-oss: attention sinks, short windows, and experts with biases and a clamped SwiGLU."""

from ..blocks.layers import windowed_layer
from ..family import Family

FAMILY = Family("gpt-oss-20b, gpt-oss-120b", windowed_layer, rotary_repeats="never")
