"""Check that a low-bit model runs right, and measure what rounding cost it."""

import argparse
from pathlib import Path

from ..formats import FORMATS
from ..verify.run import verify
from . import loading
from .terminal import write


def _output_file(text: str) -> Path:
    """Checked in advance, since the work takes minutes."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} must name a file in a folder that exists")
    return path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_model_arguments(parser)
    add = parser.add_argument
    add("--original", metavar="MODEL", help="the float model, if the first is converted already")
    add("--formats", nargs="+", choices=FORMATS, default=(), help="others to measure beside it")
    add("--text", metavar="FILE", type=Path, help="to measure on: text, or JSON Lines of chats")
    add("--tokens", type=loading.at_least(64), default=2048, help="how much text to use at most")
    add("--long-tokens", type=loading.at_least(0), default=1280, help="0 skips all checks")
    add("--json", metavar="FILE", type=_output_file, help="write the results")
    add("--html", metavar="FILE", type=_output_file, help="write a page with plots")
    add("--logits", metavar="FILE", type=_output_file, help="write all logits as safetensors")
    loading.add_conversion_arguments(parser)
    loading.add_fusion_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    verdict = verify(
        *loading.load_generator(arguments),
        original=arguments.original,
        formats=arguments.formats,
        text=arguments.text,
        tokens=arguments.tokens,
        long_tokens=arguments.long_tokens,
        logits_file=arguments.logits,
    )
    write(f"{verdict}\n")
    if arguments.json:
        verdict.save_json(arguments.json)
    if arguments.html:
        verdict.save_html(arguments.html)
    return 0 if verdict.passed else 3
