"""What each format's bytes mean. docs/formats.md is the specification."""

from .packed import PackedWeight, packed_shape
from .table import FORMATS, STORED_FORMATS, Format, find_format

__all__ = ["FORMATS", "STORED_FORMATS", "Format", "PackedWeight", "find_format", "packed_shape"]
