"""Chooses a device's back end for a format by running each operation once, against the CPU."""

import importlib
import os
import warnings
from dataclasses import dataclass
from functools import cache

import torch

from ..formats import FORMATS, Format, PackedWeight
from ..formats.panels import random_weight
from .backend import Backend, Native

NATIVE = Native()

_CLASSES = {
    "triton": ("triton_backend", "Triton"),
    "ipex": ("ipex", "Ipex"),
    "torch": ("torch_ops", "TorchOps"),
    "cpu": ("backend", "ThroughCpu"),
}
# The CPU rounds its inputs to int8, and a back end may not.
_TOLERANCE = 0.03

_warned: set[tuple[torch.device, str]] = set()


@dataclass(frozen=True)
class Finding:
    backend: Backend
    failures: tuple[str, ...]  # of the back ends that would have been better


def _probe(backend: Backend, device: torch.device, format: Format) -> None:
    ours = random_weight(format, 48, 136)
    theirs = PackedWeight.parse(ours.data.to(device))
    inputs = torch.randn(40, 136, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    ids, chosen = torch.tensor([47, 0, 17]), torch.tensor([2, 0, 1])
    products, moved = NATIVE.linear(ours, inputs), inputs.to(device)
    checks = {
        "one token": (lambda: backend.linear(theirs, moved[:1]), products[:1]),
        "many tokens": (lambda: backend.linear(theirs, moved), products),
        "embedding": (lambda: backend.rows(theirs, ids.to(device)), NATIVE.rows(ours, ids)),
        "gradient": (
            lambda: backend.input_gradient(theirs, moved[:, :48]),
            NATIVE.input_gradient(ours, inputs[:, :48]),
        ),
        "experts": (
            lambda: backend.chosen_linear(theirs, 16, moved[:3], chosen.to(device)),
            products[:3].view(3, 3, 16)[range(3), chosen],
        ),
    }
    for name, (run, expected) in checks.items():
        try:
            result = run()
            error = 0.0 if result is None else (result.cpu() - expected).norm() / expected.norm()
        except Exception as failure:
            raise RuntimeError(f"{name}: {failure!r:.200}") from None
        if not error < _TOLERANCE:
            raise RuntimeError(f"{name}: wrong values")


@cache
def _find(device: torch.device, format: Format, wanted: str) -> Finding:
    fallbacks = ["native"] if device.type == "cpu" else ["torch", "cpu"]
    failures: list[str] = []
    for name in dict.fromkeys([wanted, *fallbacks]):
        if name == "native":
            return Finding(NATIVE, tuple(failures))
        try:
            module, kind = _CLASSES[name]
            backend = getattr(importlib.import_module(f".{module}", __package__), kind)()
            with torch.no_grad(), torch.device("cpu"):
                _probe(backend, device, format)
            return Finding(backend, tuple(failures))
        except Exception as error:
            failures.append(f"{name} failed its probe ({error})")
    raise RuntimeError(f"{device} cannot hold low-bit weights: {'; '.join(failures)}.")


@cache
def _preferred(device: torch.device) -> str:
    """Triton, wherever it has a driver. On "cuda", its absence is worth a warning."""
    if device.type in ("cpu", "cuda"):
        return "native" if device.type == "cpu" else "triton"
    try:
        driver = importlib.import_module("triton.runtime").driver.active
        return "triton" if driver.get_active_torch_device().type == device.type else "torch"
    except Exception:  # it is not installed, or none of its drivers finds a device
        return "torch"


def find_backend(device: torch.device, format: Format) -> Finding:
    """LOWBIT_BACKEND names the one to try first."""
    wanted = os.environ.get("LOWBIT_BACKEND") or _preferred(device)
    known = [*_CLASSES, *["native"] * (device.type == "cpu")]
    if wanted not in known:
        raise ValueError(f"LOWBIT_BACKEND={wanted} is not one of {', '.join(known)}.")
    return _find(device, format, wanted)


def backend_of(weight: PackedWeight, require: bool = False) -> Backend:
    """Says so, once per device, if that is not the first choice. With `require`, it raises."""
    if (known := weight.derived.get(Backend)) is not None and not require:
        return known  # type: ignore[no-any-return]
    if weight.whole is not None:
        return backend_of(weight.whole, require)
    device = weight.data.device
    finding = find_backend(device, weight.format)
    if finding.failures:
        message = f"On {device}, for {weight.format.name}, {'; '.join(finding.failures)}."
        if require:
            raise RuntimeError(f'{message} Without "require", a slower back end takes over.')
        if (device, finding.backend.name) not in _warned:
            _warned.add((device, finding.backend.name))
            warnings.warn(f"{message} The {finding.backend.name} back end runs.", stacklevel=2)
    weight.derived[Backend] = finding.backend
    return finding.backend


def can_run_ops(device: torch.device) -> bool:
    return device.type != "meta" and find_backend(device, FORMATS["int4"]).backend.runs_ops


def executor_on(device: torch.device, backends: set[str]) -> str:
    """For ops whose packed weights have these back ends. ValueError if the device can run none."""
    if not backends and device.type != "cpu":
        if not can_run_ops(device):
            raise ValueError(f"it is on {device}, where no ops can run")
        backends = {find_backend(device, FORMATS["int4"]).backend.name}
    return next((name for name in ("triton", "torch") if name in backends), "native")


def present_devices() -> list[torch.device]:
    accelerator = torch.accelerator.current_accelerator()
    count = torch.accelerator.device_count() if accelerator else 0
    return [torch.device("cpu"), *(torch.device(accelerator.type, i) for i in range(count))]  # type: ignore[union-attr]
