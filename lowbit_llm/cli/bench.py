"""`bench`: times prefill and decode through generate, on random tokens."""

import argparse
import json

from ..generation.timing import streamed_bytes, time_generate
from ..kernels.limits import read_bandwidth
from ..loading.explain import explain
from . import loading


def run(arguments: argparse.Namespace) -> None:
    model = loading.load_model(arguments)
    if not model.can_generate() or model.main_input_name != "input_ids":
        raise ValueError(f"{arguments.model} is a {type(model).__name__}, not a text generator.")
    window = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if window and arguments.prompt_tokens + arguments.new_tokens > window:
        raise ValueError(
            f"This model takes {window} tokens. Lower --prompt-tokens or --new-tokens."
        )
    time_generate(model, min(arguments.prompt_tokens, 192), 2)
    rounds = [
        time_generate(model, arguments.prompt_tokens, arguments.new_tokens)
        for _ in range(arguments.rounds)
    ]
    prefill, decode = (max(each[key] for each in rounds) for key in ("prefill", "decode"))
    read, report = decode * (streamed_bytes(model) + rounds[0]["cache_bytes"]), explain(model)
    gpus = [device for device, _ in report.devices if device != "cpu"]
    limit = None if gpus else read_bandwidth()
    if arguments.json:
        figures = {
            "prefill": prefill,
            "decode": decode,
            "bytes_per_second": read,
            "bandwidth": limit,
        }
        print(json.dumps({**figures, "isa": report.instruction_set, "threads": report.threads}))
        return
    share = f" ({read / limit:.0%} of this machine's {limit / 1e9:.1f} GB/s)" if limit else ""
    print(
        f"{', '.join([*gpus, report.instruction_set])}, {report.threads} threads, "
        f"best of {arguments.rounds}\n"
        f"prefill of {arguments.prompt_tokens}: {prefill:.1f} tokens/s\n"
        f"decode after it: {decode:.1f} tokens/s, reading {read / 1e9:.1f} GB/s{share}"
    )
    if report.expert_cache:
        print(f"expert cache: {report.expert_cache}")
