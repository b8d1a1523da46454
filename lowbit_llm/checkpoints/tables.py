"""Finds the shards of a mapped table among a checkpoint's tensors, and writes them."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from ..nn.mapped_table import TABLE_NAME, Shard, Table, TableSource
from .files import read_tensors
from .leftovers import Recorded, UnsupportedError, listed, unsupported
from .quantized.grouped import Layer, block_size, group_size
from .quantized.settings import Settings

# The module, the number of the shard unless the tensor is the whole table's, and the tensor.
_TENSOR = re.compile(rf"(.*{re.escape(TABLE_NAME)})\.(?:shard_(\d+)\.)?(.+)")
_GGUF_PREFIX = "gguf_"
TABLE_FILE_MARK = "-table-"
# A save holds one file's rows in memory.
_LEAST_FILE_BYTES, _MOST_FILES = 1 << 25, 256


def _read_shard(tensors: Layer, name: str, settings: Settings) -> Shard:
    layer = Recorded(tensors)
    data = layer[name]
    scales = layer.get("weight_scale_inv" if "weight_scale_inv" in layer else "weight_scale")
    if unused := layer.leftovers():
        raise UnsupportedError(f"its shards have {listed(unused)}")
    if name == "weight" and not (data.is_floating_point() or data.dtype == torch.int8):
        raise UnsupportedError(f"it is stored in {data.dtype}")
    if scales is None:
        if name == "weight" and data.element_size() == 1:
            raise ValueError("it lacks its weight_scale")
        return Shard(data)
    scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
    scales = scales.reshape(-1, 1) if scales.dim() < 2 else scales
    return Shard(data, scales, block_size(len(data), len(scales), settings))


def _read_table(layers: dict[int | None, Layer], settings: Settings) -> Table:
    """`layers` holds each shard's tensors by its number, and those of the whole under None."""
    shared = layers.pop(None, {})
    if layers and any(tensor.numel() > 1 for tensor in shared.values()):
        raise UnsupportedError(f"it has {listed(shared)} beside its shards")
    if absent := set(range(len(layers))) - layers.keys():
        raise ValueError(f"it lacks shard {min(absent)}")
    parts = [shared | layers[number] for number in range(len(layers))] or [shared]
    name = next((name for name in parts[0] if name.startswith(_GGUF_PREFIX)), "weight")
    if name not in parts[0]:
        raise UnsupportedError(f"it is stored as {listed(parts[0])}")
    shards = [_read_shard(part, name, settings) for part in parts]
    if name != "weight":
        return Table(shards, name.removeprefix(_GGUF_PREFIX))
    data, scales = shards[0].data, shards[0].scales
    groups = 1 if scales is None else scales.shape[1]
    return Table(shards, group_size=group_size(data.shape[1], groups, settings))


def is_table_tensor(name: str, tensor: torch.Tensor) -> bool:
    """An earlier release packed the table whole, as it does any embedding."""
    is_packed = name.endswith(f"{TABLE_NAME}.weight") and tensor.dtype == torch.int8
    return f"{TABLE_NAME}." in name and not is_packed


def take_tables(
    tensors: dict[str, torch.Tensor], settings: Settings, source: str
) -> dict[str, torch.Tensor]:
    """Removes the tensors that hold tables, and returns a stand-in `weight` for each table."""
    found: dict[str, dict[int | None, Layer]] = defaultdict(lambda: defaultdict(dict))
    tables: dict[str, torch.Tensor] = {}
    for name in [name for name, tensor in tensors.items() if is_table_tensor(name, tensor)]:
        tensor = tensors.pop(name)
        if isinstance(tensor, TableSource):
            tables[name] = tensor
        elif match := _TENSOR.fullmatch(name):
            found[match[1]][int(match[2]) if match[2] else None][match[3]] = tensor
    for module, layers in found.items():
        try:
            tables[f"{module}.weight"] = TableSource.of(_read_table(layers, settings))
        except UnsupportedError as error:
            raise unsupported(f"{module} from {source}", error) from None
        except (ValueError, LookupError, ArithmeticError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(
                f"Cannot read {module} from {source}: {problem}. Download the model again."
            ) from None
    return tables


def _shards_to_write(name: str, table: Table) -> Iterator[dict[str, torch.Tensor]]:
    """With the stored bytes, and scales for each row and for groups that divide it evenly."""
    rows, columns = table.shape
    step = -(-rows // min(_MOST_FILES, -(-table.nbytes // _LEAST_FILE_BYTES)))
    even_groups = table.groups[:: math.gcd(table.group_size, columns)]
    data_name = f"{_GGUF_PREFIX}{table.gguf_type}" if table.gguf_type else "weight"
    with table.read_once(random_reads=False):
        for number, start in enumerate(range(0, rows, step)):
            data, *scales = table.stored(np.arange(start, min(rows, start + step)))
            tensors = {data_name: data}
            if scales:
                tensors["weight_scale"] = scales[0].float()[:, even_groups].contiguous()
            yield {f"{name}.shard_{number}.{key}": tensor for key, tensor in tensors.items()}


def write_tables(tables: dict[str, Table], folder: Path, variant: str | None) -> None:
    """Adds them to the checkpoint in `folder`, in files of their own that its index lists."""
    suffix = f".{variant}" if variant else ""
    index_file = folder / f"model.safetensors.index{suffix}.json"
    if index_file.exists():
        index: dict[str, Any] = json.loads(index_file.read_bytes())
    else:  # transformers would read a lone file and no index
        lone = folder / f"model{suffix}.safetensors"
        first = lone.rename(folder / f"model{suffix}-00001-of-00001.safetensors")
        names = read_tensors([str(first)], "meta")
        index = {"metadata": {}, "weight_map": dict.fromkeys(names, first.name)}
    shards = (shard for name, table in tables.items() for shard in _shards_to_write(name, table))
    for number, tensors in enumerate(shards, 1):
        file = f"model{suffix}{TABLE_FILE_MARK}{number:05}.safetensors"
        save_file(tensors, folder / file, {"format": "pt"})
        index["weight_map"] |= dict.fromkeys(tensors, file)
    index_file.write_text(json.dumps(index, indent=2, sort_keys=True), encoding="utf-8")
