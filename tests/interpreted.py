"""Runs the Triton executor on a GPU if there is one, and otherwise in Triton's interpreter."""

import contextlib

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lowbit_llm.devices import probe

HAS_GPU = torch.cuda.is_available()


@contextlib.contextmanager
def triton_device(patch, checks=False):
    """The interpreter's time goes by programs, so it gets few and large ones.

    Without `checks`, it also skips the probe and the kernels' checks, which have their own tests.
    """
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    from lowbit_llm.devices import triton_backend
    from lowbit_llm.devices.triton_multiplies import Tile
    from lowbit_llm.executors.triton import launches, self_check

    patch.setenv("LOWBIT_BACKEND", "triton")
    patch.setattr(self_check, "_problems", {})
    if not HAS_GPU:
        patch.setattr(triton_backend, "tile_for", lambda *_: (Tile(16, 512, 1, 1, True, 0), 4))
        patch.setattr(triton_backend, "ITEMS", 128)
        patch.setattr(launches, "ITEMS", 128)
        patch.setattr(launches, "LANES", 2)
        _patch_language_once(patch, interpreter)
        _sum_dots_in_double(patch, interpreter)
        patch.setattr(probe, "_probe", lambda *_: None)
        if not checks:
            patch.setattr(self_check, "_find_problem", lambda *_: None)
    with np.errstate(all="ignore"):  # rows to spare hold anything
        yield torch.device("cuda:0" if HAS_GPU else "cpu")
    probe._find.cache_clear()


def _patch_language_once(patch, interpreter):
    """It would do that again for every call of a helper, which is most of its time."""
    patch_language, run, done = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def once(function):
        if (key := id(function.__globals__)) not in done:
            done[key] = patch_language(function)
        return done[key]

    patch.setattr(interpreter, "_patch_lang", once)
    patch.setattr(
        interpreter.GridExecutor, "__call__", lambda *a, **k: done.clear() or run(*a, **k)
    )


def _sum_dots_in_double(patch, interpreter):
    """Tensor cores treat all rows alike. numpy's BLAS rounds a row by its place in the tile."""

    def dot(builder, left, right, start, *_):
        if left.data.dtype == np.float32:  # off the tensor cores: a chain of fused multiply-adds
            total = start.data
            for k in range(left.data.shape[-1]):
                product = left.data[..., k, None].astype(np.float64) * right.data[..., k, None, :]
                total = (product + total).astype(np.float32)
            return interpreter.TensorHandle(total, start.dtype.scalar)
        sums = np.matmul(left.data, right.data, dtype=np.float64).astype(start.data.dtype)
        return interpreter.TensorHandle(sums + start.data, start.dtype.scalar)

    patch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)


class _OnlyAllocations(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation.is_view or "empty" in operation.__name__, f"{operation} in a graph"
        return operation(*args, **(kwargs or {}))


class RecordedGraph:
    """As a CUDA graph, it launches nothing while it captures, and replays the same arguments."""

    captures = replays = 0

    def __init__(self):
        self.launches = []

    def replay(self):
        RecordedGraph.replays += 1
        for kernel, arguments, options in self.launches:
            kernel.run(*arguments, **options)

    @contextlib.contextmanager
    def capturing(self, **options):
        from triton.runtime.interpreter import InterpretedFunction

        RecordedGraph.captures += 1
        with pytest.MonkeyPatch.context() as patch, _OnlyAllocations():
            patch.setattr(
                InterpretedFunction, "run", lambda k, *a, **o: self.launches.append((k, a, o))
            )
            yield

    @classmethod
    def install(cls, patch, device):
        module, cls.captures, cls.replays = torch.get_device_module(device), 0, 0
        names = {"graph": cls.capturing, "graph_pool_handle": object, "Stream": object}
        for name, value in (names | {f"{device.type.upper()}Graph": cls}).items():
            patch.setattr(module, name, value, raising=False)
