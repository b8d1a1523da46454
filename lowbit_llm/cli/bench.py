"""Time prefill and decode through generate, on random tokens."""

import argparse
import json
import time
from typing import Any

import torch

from ..kernels.limits import read_bandwidth
from ..nn.cache import PagedLayer
from ..nn.cache_argument import CACHE_ARGUMENT
from ..report import explain
from . import loading


class _Clock:
    """A streamer: it is given the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None: ...


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_model_arguments(parser)
    loading.add_running_arguments(parser)
    parser.add_argument("--prompt-tokens", type=loading.at_least(1), default=512)
    parser.add_argument("--new-tokens", type=loading.at_least(2), default=64)
    parser.add_argument("--rounds", type=loading.at_least(1), default=3, help="the best counts")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def time_generate(model: Any, prompt_tokens: int, new_tokens: int) -> dict[str, float]:
    """Tokens per second, and the bytes of cache that a decode step reads on average."""
    ids = torch.randint(model.config.get_text_config().vocab_size, (1, prompt_tokens))
    clock, start = _Clock(), time.perf_counter()
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=new_tokens,
        do_sample=False,
        eos_token_id=None,
        streamer=clock,
        return_dict_in_generate=True,
    )
    layers = getattr(output.get(CACHE_ARGUMENT), "layers", [])
    shapes = [
        each.store.shape for each in layers if isinstance(each, PagedLayer) and each.index == 0
    ]
    return {
        "prefill": prompt_tokens / (clock.times[1] - start),
        "decode": (len(clock.times) - 2) / (clock.times[-1] - clock.times[1]),
        "cache_bytes": sum(shape.token_bytes for shape in shapes)
        * (prompt_tokens + new_tokens / 2),
    }


def streamed_bytes(model: Any) -> int:
    """The weights that one token reads: all but an embedding that is not also the head."""
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    stored = table._parameters["weight"]
    is_tied = head is not None and head._parameters["weight"] is stored
    return explain(model).nbytes - (0 if is_tied else int(stored.nbytes))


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
    read, limit = decode * (streamed_bytes(model) + rounds[0]["cache_bytes"]), read_bandwidth()
    report = explain(model)
    if arguments.json:
        figures = {
            "prefill": prefill,
            "decode": decode,
            "bytes_per_second": read,
            "bandwidth": limit,
        }
        print(json.dumps({**figures, "isa": report.instruction_set, "threads": report.threads}))
        return
    print(
        f"{report.instruction_set}, {report.threads} threads, best of {arguments.rounds}\n"
        f"prefill of {arguments.prompt_tokens}: {prefill:.1f} tokens/s\n"
        f"decode after it: {decode:.1f} tokens/s, reading {read / 1e9:.1f} GB/s "
        f"({read / limit:.0%} of this machine's {limit / 1e9:.1f} GB/s)"
    )
