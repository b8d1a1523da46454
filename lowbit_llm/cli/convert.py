"""Convert a model to low bits and save it."""

import argparse

from ..report import explain
from .loading import add_model_arguments, load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("output", help="the folder to save to")
    parser.add_argument(
        "--keep-float",
        action="append",
        metavar="NAME",
        help="leave modules whose names contain this in float; may be repeated",
    )


def run(arguments: argparse.Namespace) -> None:
    model = load_model(arguments, modules_to_not_convert=arguments.keep_float)
    model.save_low_bit(arguments.output)
    print(f"Saved {explain(model).nbytes / 1e6:,.1f} MB to {arguments.output}")
