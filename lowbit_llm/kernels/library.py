"""Loads the native library and picks the instruction set for each call."""

import ctypes
import itertools
import os
import sys
import warnings
from functools import cache, partial
from pathlib import Path
from typing import Any

# torch comes first so that the library binds to torch's copy of OpenMP.
import torch

from ..private_names import is_profiling
from .memory import with_huge_pages
from .numa import pin_workers
from .structs import SIGNATURES, Status
from .threads import threads_for_next_call

_CACHE_WARNINGS = {
    Status.OUTSIDE_FLOAT16: "This model has keys or values outside the range of the "
    "float16 KV cache, so its results "
    'may be wrong. Load it with kv_cache="int8", which scales each head, or optimize_model=False.',
    Status.KEY_OUTLIERS: "This model has outliers in its keys, beside which "
    'kv_cache="int8" or "int4" loses the other values, '
    "so its results may be wrong. Load it without that option.",
}
_HUGE_BYTES = 4 << 20


class NotFiniteError(ValueError):
    """The quantizer met NaN or infinity."""


def library_path() -> Path:
    """LOWBIT_LIBRARY names another build, such as one with sanitizers."""
    name = "liblowbit" + {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
    return Path(os.environ.get("LOWBIT_LIBRARY") or Path(__file__).with_name(name))


@cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(library_path()))
    except OSError as error:
        raise ImportError(
            f"lowbit_llm's native library did not load ({error}). "
            "Build it with `pip install .` in the checkout, which needs GCC 11 or Clang 14."
        ) from error
    for name in ("lowbit_isa_name", "lowbit_cpu_isa_name", "lowbit_refused_isa"):
        getattr(library, name).restype = ctypes.c_char_p
    for name, arguments in SIGNATURES.items():
        getattr(library, name).argtypes = arguments
    return library


def _names(name_at: Any) -> tuple[str, ...]:
    names = itertools.takewhile(bool, map(name_at, itertools.count()))
    return tuple(name.decode() for name in names)


def cpu_isas() -> tuple[str, ...]:
    """The instruction sets that this CPU runs, fastest first."""
    return _names(_library().lowbit_cpu_isa_name)


def _not_built(isa: str) -> str:
    return (
        f"This build of lowbit_llm has no {isa} kernels. Build them with "
        "`python native_build.py` in the checkout, or install a wheel, which has all."
    )


@cache
def supported_isas() -> tuple[str, ...]:
    """Those of `cpu_isas` that the library was built with."""
    if refused := _library().lowbit_refused_isa():
        warnings.warn(
            f"The operating system refused {refused.decode()}, so prompts are read more slowly. "
            "It needs Linux 5.16 or later, and a sandbox that allows arch_prctl.",
            stacklevel=2,
        )
    built, fastest = _names(_library().lowbit_isa_name), cpu_isas()[0]
    if not built:
        raise ImportError(_not_built(fastest))
    if built[0] != fastest:
        warnings.warn(f"{_not_built(fastest)} The slower {built[0]} kernels run.", stacklevel=2)
    return built


def active_isa() -> str:
    """The fastest supported instruction set, unless LOWBIT_ISA forces another."""
    supported = supported_isas()
    isa = os.environ.get("LOWBIT_ISA") or supported[0]
    if isa not in supported:
        if isa in cpu_isas():
            raise ValueError(f"LOWBIT_ISA={isa} cannot be applied. {_not_built(isa)}")
        raise ValueError(
            f"LOWBIT_ISA={isa} is not available on this CPU. "
            f"Unset it, or choose one of: {', '.join(supported)}."
        )
    return isa


def call(name: str, *arguments: Any) -> None:
    """Runs a kernel on torch's threads. Other Python threads run meanwhile."""
    isa = supported_isas().index(active_isa())
    run, threads = getattr(_library(), name), threads_for_next_call()
    pin_workers(threads, partial(_library().lowbit_pin_workers, isa, threads))
    if is_profiling():
        with torch.profiler.record_function(name.replace("lowbit_", "lowbit_llm::")):
            status = run(isa, threads, *arguments)
    else:
        status = run(isa, threads, *arguments)
    if not status:
        return
    if status == Status.OUT_OF_MEMORY:
        raise MemoryError(f"{name} ran out of working memory. Free some, or use a smaller batch.")
    if status == Status.NOT_FINITE:
        raise NotFiniteError
    for flag, message in _CACHE_WARNINGS.items():
        if status & flag:
            warnings.warn(message, stacklevel=1)


def has_own_memory(tensor: torch.Tensor) -> bool:
    """Not so for a subclass that computes its values on demand, whatever its `data_ptr` says."""
    return not tensor._python_dispatch and (tensor.data_ptr() != 0 or tensor.numel() == 0)  # type: ignore[attr-defined]


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The values of a CPU tensor, side by side in memory."""
    if not has_own_memory(tensor):
        tensor = tensor.clone()
        if not has_own_memory(tensor):
            raise TypeError(
                f"Low-bit layers need tensors with values, not a {type(tensor).__name__}."
            )
    return tensor.contiguous()


def float_pointer(tensor: torch.Tensor, *shape: int) -> int:
    """The address of a dense float32 CPU tensor, which must have exactly this shape."""
    if (
        tensor.shape != shape
        or tensor.dtype != torch.float32
        or not tensor.is_cpu
        or not tensor.is_contiguous()
        or not has_own_memory(tensor)
    ):
        raise ValueError(
            f"expected a contiguous float32 CPU tensor of shape {shape}, "
            f"got {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
        )
    return tensor.data_ptr()


def empty_floats(*shape: int) -> torch.Tensor:
    """An output buffer, whatever torch's default dtype and device are."""
    output = torch.empty(shape, dtype=torch.float32, device="cpu")
    return with_huge_pages(output) if output.nbytes >= _HUGE_BYTES else output
