"""The constants, enums, structs and functions of the C interface, read from its headers.

`kGroupSize` becomes GROUP_SIZE, and `ScaleType::kHalf` ScaleType.HALF. Structs keep their names.
"""

import ctypes
import re
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any

_HEADERS = [Path(__file__).parent / "csrc" / name for name in ("format.h", "ops.h", "api.h")]
_TEXT = re.sub(r"//.*", "", "".join(header.read_text("utf-8") for header in _HEADERS))

_types: dict[str, Any] = {
    "int": ctypes.c_int,
    "int8_t": ctypes.c_int8,
    "int32_t": ctypes.c_int32,
    "int64_t": ctypes.c_int64,
    "float": ctypes.c_float,
}


def _python_name(constant: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", constant.removeprefix("k")).upper()


def _declared(declaration: str) -> Iterator[tuple[str, Any]]:
    """The names and types in a declaration such as `const float *cos, *sin`."""
    base, declarators = re.findall(r"(\w+)(.*)", re.sub(r"\bconst\b", "", declaration), re.S)[0]
    for stars, name, length in re.findall(r"([*\s]*)(\w+)(?:\[(\w+)\])?", declarators):
        kind = _types.get(base)
        if "*" in stars:
            is_struct = kind is not None and issubclass(kind, ctypes.Structure)
            kind = ctypes.POINTER(_types[base]) if is_struct else ctypes.c_void_p
        assert kind is not None, declaration
        count = length and (int(length) if length.isdigit() else globals()[_python_name(length)])
        yield name, kind * count if count else kind


def _define_all() -> None:
    for name, value in re.findall(r"constexpr int (\w+) = (\d+);", _TEXT):
        globals()[_python_name(name)] = int(value)
    for name, body in re.findall(r"enum (?:class )?(\w+) : int32_t {(.*?)}", _TEXT, re.S):
        members = enumerate(re.findall(r"(k\w+)(?: = (\d+))?", body))
        values = {_python_name(member): int(given or place) for place, (member, given) in members}
        globals()[name], _types[name] = IntEnum(name, values, module=__name__), ctypes.c_int32  # type: ignore[misc]
    for name, body in re.findall(r"struct (\w+) {(.*?);\s*}", _TEXT, re.S):
        fields = [field for declaration in body.split(";") for field in _declared(declaration)]
        globals()[name] = _types[name] = type(name, (ctypes.Structure,), {"_fields_": fields})


_define_all()

# The argument types of each function that returns a Status.
SIGNATURES = {
    name: [kind for argument in arguments.split(",") for _, kind in _declared(argument)]
    for name, arguments in re.findall(r"LOWBIT_API int (\w+)\((.*?)\)", _TEXT, re.S)
}

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
