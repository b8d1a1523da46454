"""The metadata and tensors of a GGUF file, or of all its splits."""

import mmap
import os
import re
import struct
import sys
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFReader, GGUFValueType, ReaderTensor

from ..files import is_out_of_memory
from ..leftovers import Recorded, UnsupportedError, unsupported

_SPLIT_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_MOST_ENTRIES, _MOST_ARRAY_ITEMS = 100_000, 4_000_000
_LENGTH = struct.Struct("<Q")
_VERSIONS = (2, 3)
# Larger numbers of versions and types are damage, since these are given out one by one.
_PLAUSIBLE_NUMBERS = range(1, 1024)
_NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE


def _private_mapping(path: str) -> mmap.mmap:
    """Writes stay in memory. Linux would set room aside for them all, and so refuse a file that is
    larger than memory, as one with an n-gram table may well be."""
    with open(path, "rb") as file:
        if sys.platform == "linux":
            return mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _require_known(number: int, known: Container[int], what: str) -> None:
    if number not in known:
        raise (UnsupportedError if number in _PLAUSIBLE_NUMBERS else ValueError)(f"{what} {number}")


def _value_type(number: int) -> GGUFValueType:
    _require_known(int(number), list(GGUFValueType), "its metadata has GGUF value type")
    return GGUFValueType(number)


class _CheckedReader(GGUFReader):
    """The stock reader trusts counts, and makes an array object of every token."""

    def __init__(self, path: str) -> None:
        self.arrays: dict[int, list[Any]] = {}  # by the offset of their field's value
        with open(path, "rb") as file:
            magic, version = struct.unpack("<4sI", file.read(8))
        if magic != b"GGUF":
            raise ValueError("it does not begin as one")
        if version in (each << 24 for each in _VERSIONS):
            raise UnsupportedError("it is big-endian")
        _require_known(version, _VERSIONS, "it has GGUF version")
        self.mapping = _private_mapping(path)
        super().__init__(path, "r")

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if int(offset) + np.dtype(dtype).itemsize * int(count) > len(self.data) or count < 0:
            raise ValueError(f"it ends at byte {len(self.data)}, before its contents do")
        return np.frombuffer(self.mapping, dtype, int(count), int(offset))

    def _build_fields(self, offs: int, count: int) -> int:
        if max(self._get(8, np.uint64, 2)) > _MOST_ENTRIES:
            raise ValueError(f"it claims over {_MOST_ENTRIES} tensors or metadata entries")
        return super()._build_fields(offs, count)

    def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
        for field in fields:
            kind = int(field.parts[4][0])  # after the name and the shape, each with its length
            _require_known(kind, GGML_QUANT_SIZES, f"its tensor {field.name:.200} has GGUF type")
        super()._build_tensors(start_offs, fields)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if _value_type(raw_type) != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = _value_type(self._get(orig_offs, np.uint32)[0])
        count, at = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if count > _MOST_ARRAY_ITEMS or kind == GGUFValueType.ARRAY:
            raise ValueError(f"it has a nested array, or one of over {_MOST_ARRAY_ITEMS} items")
        if kind == GGUFValueType.STRING:
            items, data = [], memoryview(self.data)  # type: ignore[arg-type]
            for _ in range(count):
                start = at + _LENGTH.size
                at = start + _LENGTH.unpack_from(data, at)[0]
                if at > len(data):
                    raise ValueError("a string runs past its end")
                items.append(str(data[start:at], "utf-8", "replace"))
        else:
            values = self._get(at, self.gguf_scalar_to_np[kind], count)
            items, at = values.tolist(), at + values.nbytes
        self.arrays[orig_offs] = items
        return at - orig_offs, [np.array([orig_offs])], [0], [GGUFValueType.ARRAY]

    def metadata(self) -> dict[str, Any]:
        return {
            name: self.arrays[field.parts[-1][0]]
            if field.types[0] == GGUFValueType.ARRAY
            else field.contents()
            for name, field in self.fields.items()
        }


class GGUFFile:
    def __init__(
        self, path: str, metadata: dict[str, Any], tensors: dict[str, ReaderTensor]
    ) -> None:
        self.path, self.metadata, self.tensors = path, Recorded(metadata), tensors

    def error(self, cause: Exception) -> Exception:
        """What to raise for an error that came up in reading this file."""
        if is_out_of_memory(cause):
            return cause
        is_whole = isinstance(cause, UnsupportedError)
        return unsupported(self.path, cause) if is_whole else self.damaged(cause)

    def damaged(self, problem: object) -> ValueError:
        return ValueError(
            f"{self.path} is damaged or is not a GGUF file that can be read: {problem}. "
            "Download it again."
        )


def _read_one(path: str) -> GGUFFile:
    file = GGUFFile(path, {}, {})
    try:
        with np.errstate(over="raise"):
            reader = _CheckedReader(path)
        file.metadata = Recorded(reader.metadata())
    except (ValueError, KeyError, IndexError, TypeError, ArithmeticError, struct.error) as error:
        raise file.error(error) from None
    end = reader.data_offset
    for tensor in sorted(reader.tensors, key=lambda tensor: tensor.data_offset):
        if tensor.data_offset < end or tensor.data_offset % reader.alignment or not tensor.n_bytes:
            raise file.damaged(f"{tensor.name} is empty or overlaps what comes before it")
        end, file.tensors[tensor.name] = tensor.data_offset + tensor.n_bytes, tensor
    return file


def local_file(path: str) -> str | None:
    return path if os.path.isfile(path) else None


def read_gguf(name: str, locate: Callable[[str], str | None]) -> GGUFFile:
    """`locate` gives the local path of a file name. Any split stands for the whole set."""
    names = [name]
    if split := _SPLIT_NAME.fullmatch(name):
        names = [
            f"{split[1]}-{n:05}-of-{split[3]}.gguf" for n in range(1, max(1, int(split[3])) + 1)
        ]
    files = []
    for each in names:
        if (path := locate(each)) is None:
            raise FileNotFoundError(
                f"{each} is missing. Put all {len(names)} files of the model in one folder."
                if split
                else f"There is no file {each}."
            )
        files.append(_read_one(path))
    whole = files[0]
    if (count := whole.metadata.get("split.count") or 1) != len(files):
        raise ValueError(
            f"{whole.path} is one of {count} splits. Give them all their original names, "
            "such as model-00001-of-00002.gguf."
        )
    for number, file in enumerate(files[1:], 1):
        if file.metadata.get("split.no") != number or file.tensors.keys() & whole.tensors.keys():
            raise file.damaged(f"it is not split {number + 1} of {Path(whole.path).name}")
        whole.tensors |= file.tensors
    if whole.metadata.get("split.tensors.count", len(whole.tensors)) != len(whole.tensors):
        raise whole.damaged("its splits do not hold as many tensors as it says")
    return whole
