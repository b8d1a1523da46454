"""`verify`: prints and saves a verdict."""

import argparse

from ..verify.run import verify
from ..verify.verdict import can_plot
from . import loading
from .terminal import note, write


def run(arguments: argparse.Namespace) -> int:
    if arguments.html and not can_plot():
        note("the page will have no plots. For those, pip install matplotlib")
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
