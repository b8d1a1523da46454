"""`info`: the machine, and what became of a model."""

import argparse

import torch
import transformers

from .. import __version__
from ..devices.probe import find_backend, present_devices
from ..formats import FORMATS
from ..kernels.library import active_isa, supported_isas
from ..kernels.threads import thread_count
from ..loading.explain import explain
from ..models import family_names
from .loading import load_model


def run(arguments: argparse.Namespace) -> None:
    if arguments.model is None and (arguments.format or arguments.trust_remote_code):
        raise ValueError("--format and --trust-remote-code apply to a model. Name one.")
    print(
        f"lowbit_llm {__version__}, torch {torch.__version__}, "
        f"transformers {transformers.__version__}\n"
        f"Instruction set: {active_isa()} (available: {', '.join(supported_isas())})\n"
        f"Threads: {thread_count()}\n"
        f"Formats: {', '.join(FORMATS)}\n"
        f"Fused families: {', '.join(family_names())}"
    )
    for device in present_devices():
        finding = find_backend(device, FORMATS["int4"])
        kind = torch.get_device_module(device)
        name = f" ({kind.get_device_name(device)})" if hasattr(kind, "get_device_name") else ""
        print(
            f"Device {device}{name}: {finding.backend.name} back end", *finding.failures, sep="; "
        )
    if arguments.model is not None:
        print(f"\n{explain(load_model(arguments))}")
