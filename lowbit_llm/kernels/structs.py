"""The structs and constants of csrc/api.h, which documents their fields."""

from ctypes import POINTER, Structure, c_float, c_int8, c_int32, c_int64, c_void_p
from enum import IntEnum

GROUP_SIZE = 64
GROUPS_PER_FACTOR = 4
PANEL_ROWS = 16
PAGE_TOKENS = 64
MAX_HEAD_SIZE = 256
MAX_ADAPTER_RANK = 256


class ScaleType(IntEnum):
    HALF, FLOAT, BYTE, EXPONENT = range(4)


class Minimum(IntEnum):
    NONE, PLAIN, IN_STEPS = range(3)


class Activation(IntEnum):
    SILU, GELU_TANH, CLAMPED_SWISH = range(3)


class Format(Structure):
    _fields_ = [
        ("bits", c_int32),
        ("parts", c_int32),
        ("scale_type", c_int32),
        ("minimum", c_int32),
        ("rotated", c_int32),
        ("level_bound", c_int32),
        ("headroom", c_float),
        ("levels", c_int8 * 16),
    ]


class Adapter(Structure):
    _fields_ = [("down", c_void_p), ("up", c_void_p), ("rank", c_int32), ("scale", c_float)]


class Matrix(Structure):
    _fields_ = [
        ("format", Format),
        ("rows", c_int64),
        ("columns", c_int64),
        ("input_scale", c_void_p),
        ("input_order", c_void_p),
        ("panels", c_void_p),
        ("bias", c_void_p),
        ("adapter", Adapter),
    ]


class Rounding(Structure):
    _fields_ = [
        ("targets", POINTER(c_float)),
        ("target_count", c_int64),
        ("feedback", c_void_p),
        ("feedback_stride", c_int64),
    ]


class Norm(Structure):
    _fields_ = [("weight", c_void_p), ("epsilon", c_float), ("weight_offset", c_float)]


class Attention(Structure):
    _fields_ = [
        ("heads", c_int32),
        ("kv_heads", c_int32),
        ("head_size", c_int32),
        ("window", c_int32),
        ("scale", c_float),
        ("soft_cap", c_float),
        ("int8_cache", c_int32),
        ("cache_layer", c_int32),
    ]


class Sequence(Structure):
    _fields_ = [("pages", POINTER(c_void_p)), ("past", c_int64), ("tokens", c_int64)]


class Experts(Structure):
    _fields_ = [
        ("gate_up", Matrix),
        ("down", Matrix),
        ("count", c_int32),
        ("per_token", c_int32),
        ("hidden_size", c_int32),
        ("activation", c_int32),
    ]


class Router(Structure):
    _fields_ = [("weight", c_void_p), ("renormalize", c_int32)]


class Layer(Structure):
    _fields_ = [
        ("attention_norm", Norm),
        ("query_norm", Norm),
        ("key_norm", Norm),
        ("attention_output_norm", Norm),
        ("mlp_norm", Norm),
        ("mlp_output_norm", Norm),
        ("qkv", Matrix * 3),
        ("attention_output", Matrix),
        ("gate_up", Matrix * 2),
        ("down", Matrix),
        ("qkv_count", c_int32),
        ("gate_up_count", c_int32),
        ("attention", Attention),
        ("rotary_table", c_int32),
        ("rotary_interleaved", c_int32),
        ("activation", c_int32),
        ("router", Router),
        ("experts", Experts),
    ]


class RotaryTable(Structure):
    _fields_ = [("cos", c_void_p), ("sin", c_void_p), ("size", c_int64)]


class Batch(Structure):
    _fields_ = [
        ("hidden", c_void_p),
        ("sequences", POINTER(Sequence)),
        ("sequence_count", c_int64),
        ("rotary", POINTER(RotaryTable)),
        ("finished_tokens", c_int64),
    ]
