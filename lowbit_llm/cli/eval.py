"""`eval`: lm_eval's own command, in a process in which transformers knows our checkpoints."""

import argparse
import importlib.util
import runpy
import sys


def run(arguments: argparse.Namespace) -> None:
    if importlib.util.find_spec("lm_eval") is None:
        raise ImportError("eval needs lm-evaluation-harness: pip install lm-eval")
    sys.argv = ["lm_eval", *arguments.argv[1:]]
    runpy.run_module("lm_eval", run_name="__main__")
