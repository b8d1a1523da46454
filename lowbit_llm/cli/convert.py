"""`convert`: saves a model in low bits."""

import argparse
from pathlib import Path

from ..checkpoints.destination import check_destination
from ..checkpoints.pipelines import copy_pipeline
from ..loading.explain import explain
from ..quantize.memory_check import existing_folder
from .loading import load_model
from .sources import resolve


def run(arguments: argparse.Namespace) -> None:
    # Before the conversion, which takes minutes. Only the loaded model tells if it has an adapter.
    check_destination(Path(arguments.output), with_adapter=True)
    # Packed weights wait on the disk that they are saved to, so that memory holds about a layer.
    model = load_model(arguments, offload_folder=str(existing_folder(arguments.output)))
    model.save_low_bit(arguments.output)
    copy_pipeline(resolve(arguments.model), Path(arguments.output))
    report = explain(model)
    print(f"Saved {report.nbytes / 1e6:,.1f} MB to {arguments.output}")
    if report.kl is not None:
        print(f"KL from the float model: {report.kl:.3f}")
