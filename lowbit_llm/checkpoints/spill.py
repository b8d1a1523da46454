"""Keeps packed weights in temporary files, so that a conversion holds one at a time in memory."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import torch
from torch import nn

from ..kernels.memory import evict, mark_paged

_LEAST_FILE_BYTES = 16 << 20

# Their mappings are shared, so evicting one loses nothing, even after a write to it.
_spilled = weakref.WeakSet[torch.UntypedStorage]()


class Spill:
    """The files have no names, so each goes when its last tensor does."""

    def __init__(self, folder: str | os.PathLike[str], is_paged: bool = False) -> None:
        """`is_paged`: the model does not fit in memory."""
        self._folder, self._is_paged = folder, is_paged
        self._mappings = weakref.WeakSet[mmap.mmap]()
        self._file: IO[bytes] | None = None
        self._end = self._total = 0

    def keep(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same int8 values, as a view of a file. What was kept earlier leaves memory."""
        try:
            if self._file is None or self._end + tensor.nbytes > len(self._mapping):
                self._file = self._open(max(tensor.nbytes, self._total // 8, _LEAST_FILE_BYTES))
            # A write to the mapping would kill the process when the disk is full.
            self._file.seek(self._end)
            self._file.write(tensor.detach().numpy().data)
            self._file.flush()
            if self._is_paged:  # only pages that are on the disk can make room
                os.fsync(self._file.fileno())
        except OSError as error:
            raise OSError(
                f"Could not keep the converted weights in {self._folder}: {error}. Free some "
                "space there, or choose another folder (offload_folder=)."
            ) from error
        kept = torch.frombuffer(
            self._mapping, dtype=torch.int8, count=tensor.nbytes, offset=self._end
        ).view(tensor.shape)
        self._end += tensor.nbytes + -tensor.nbytes % mmap.PAGESIZE
        self._total += tensor.nbytes
        for mapping in self._mappings:
            evict(torch.frombuffer(mapping, dtype=torch.int8))
        _spilled.add(kept.untyped_storage())
        if self._is_paged:
            mark_paged(kept)
        return kept

    def close(self) -> None:
        """The tensors stay valid."""
        if self._file is not None:
            self._file.close()
            self._file = None
            vars(self).pop("_mapping", None)

    def _open(self, size: int) -> IO[bytes]:
        """Each mapping holds a file descriptor, so the files grow with the model."""
        self.close()
        os.makedirs(self._folder, exist_ok=True)
        file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        file.truncate(size)
        self._mapping, self._end = mmap.mmap(file.fileno(), size), 0
        self._mappings.add(self._mapping)
        return file


def spilled_parameters(model: nn.Module) -> list[nn.Parameter]:
    return [each for each in model.parameters() if each.untyped_storage() in _spilled]


@contextmanager
def evicting_once_saved(model: nn.Module) -> Iterator[None]:
    """transformers drops a state dict shard by shard. Spilled tensors then leave memory."""

    def watch(module: nn.Module, state: dict[str, Any], *_: Any) -> None:
        for tensor in state.values():
            if isinstance(tensor, torch.Tensor) and tensor.untyped_storage() in _spilled:
                weakref.finalize(tensor, evict, tensor.detach())

    with model.register_state_dict_post_hook(watch):
        yield
