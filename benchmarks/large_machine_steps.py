"""The steps of large_machine.py that need transformers. Each yields its figures as they come."""

import copy
import json
import platform
import re
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import random_gguf
import streams
import torch
from peers import run_llama, run_llama_batched
from race import ROWS
from random_model import SHAPES, model_in_memory
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING

import lowbit_llm
from lowbit_llm.generation.timing import Clock, streamed_bytes
from lowbit_llm.kernels import numa
from lowbit_llm.kernels.library import supported_isas
from lowbit_llm.kernels.limits import read_bandwidth
from lowbit_llm.kernels.op_costs import op_costs
from lowbit_llm.kernels.threads import usable_cores

Step = Iterator[dict[str, Any]]
STREAMS, ROUNDS, GPU_BUDGET = 16, 3, 8 * 10**9
TINY = {
    "vocab_size": 9216,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "num_experts": 16,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}


def with_depth(config: Any, layers: int) -> Any:
    config = copy.deepcopy(config)
    config.num_hidden_layers = layers
    if hasattr(config, "layer_types"):
        config.layer_types = config.layer_types[:layers]
    return config


def config_of(shape: str, tiny: bool) -> Any:
    config = with_depth(SHAPES[shape], 8) if tiny else SHAPES[shape]
    config.update({name: size for name, size in TINY.items() if tiny and hasattr(config, name)})
    return config


def token_counts(tiny: bool) -> tuple[int, int, int]:
    """Of the prompt, of the reply, and of each stream's prompt and reply."""
    return (16, 4, 4) if tiny else (ROWS["prefill"][0], ROWS["decode"][1], 64)


def describe_machine() -> Step:
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    torch.set_num_threads(usable_cores())
    yield {
        "CPU": names[0] if names else platform.machine(),
        "cores": usable_cores(),
        "NUMA nodes": len(set(numa.worker_nodes(usable_cores()))) or 1,
        "instruction sets": " ".join(supported_isas()),
        "read GB/s": read_bandwidth() / 1e9,
        "torch": torch.__version__,
    }
    if torch.cuda.is_available():
        yield {"GPU": torch.cuda.get_device_name()}


def compare_families(device: str) -> Step:
    """Tiny models with every kind of state, against the CPU. Rounding moves logits by about 2%."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from tiny import logits_in_chunks, low_bit_model, random_ids, relative_error
    from tiny_families import KINDS

    for family in filter(CONFIG_MAPPING.__contains__, KINDS):
        model, ids, sizes = low_bit_model(family), random_ids(1, 40), [35, 4, 1]
        with torch.inference_mode():
            expected = logits_in_chunks(model, ids, sizes)
        model.to(device)
        with torch.inference_mode():
            found = logits_in_chunks(model, ids.to(device), sizes).cpu()
        yield {f"{family}: relative error": float(relative_error(found, expected))}


def write_ours(shape: str, tiny: bool, folder: Path) -> Step:
    """Converts one period of the layers, and saves copies of it as the others."""
    torch.set_num_threads(usable_cores())
    config = config_of(shape, tiny)
    period = config.layer_types.index("full_attention") + 1 if hasattr(config, "layer_types") else 1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that there is no tokenizer
        model = lowbit_llm.optimize_model(model_in_memory(with_depth(config, period)))
        model.save_low_bit(folder, max_shard_size="1000GB")
    first = (folder / "model.safetensors").rename(folder / "model-00000.safetensors")
    tensors = load_file(first)
    files = dict.fromkeys(tensors, first.name)
    for start in range(period, config.num_hidden_layers, period):
        copies = {
            name.replace(f"layers.{layer}.", f"layers.{start + layer}."): tensor
            for layer in range(period)
            for name, tensor in tensors.items()
            if f"layers.{layer}." in name
        }
        save_file(copies, file := folder / f"model-{start:05}.safetensors", {"format": "pt"})
        files |= dict.fromkeys(copies, file.name)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    saved = json.loads((folder / "config.json").read_text())
    depth = {n: getattr(config, n) for n in ("num_hidden_layers", "layer_types") if n in saved}
    (folder / "config.json").write_text(json.dumps(saved | depth))
    yield {"GB": sum(file.stat().st_size for file in folder.iterdir()) / 1e9}


def write_gguf(shape: str, tiny: bool, file: Path) -> Step:
    file.parent.mkdir(parents=True, exist_ok=True)
    random_gguf.write_gguf(config_of(shape, tiny), file)
    yield {"GB": file.stat().st_size / 1e9}


def time_generate(model: Any, rows: int, prompt: int, new: int, **options: Any) -> dict[str, float]:
    """It samples, since a random model's greedy text repeats one token, and so the same experts."""
    ids = torch.randint(model.config.vocab_size, (rows, prompt)).to(model.device)
    options |= {"do_sample": hasattr(model.config, "num_experts"), "eos_token_id": None}
    options |= {"temperature": 100.0, "top_k": 0} if options["do_sample"] else {}
    clock, start = Clock(), time.perf_counter()
    model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, streamer=clock, **options
    )
    return {
        "prefill": rows * prompt / (clock.times[1] - start),
        "decode": rows * (len(clock.times) - 2) / (clock.times[-1] - clock.times[1]),
    }


def _best_of_rounds(model: Any, tiny: bool, rounds: int, **options: Any) -> Step:
    """The first round also compiles and warms up."""
    prompt, new, _ = token_counts(tiny)
    for kind, sizes in (("decode", (1, new)), ("prefill", (prompt, 2))):
        yield {kind: max(time_generate(model, 1, *sizes, **options)[kind] for _ in range(rounds))}


def _profile(model: Any, on_cpu: bool, prompt: int, new: int) -> str:
    """Each kind of op's share of the time. On a GPU, each kernel's."""
    if on_cpu:
        start = time.perf_counter_ns()
        with op_costs() as costs:
            time_generate(model, 1, prompt, new, lookahead=0)
        times = {kind: cost.nanoseconds for kind, cost in costs.items()}
        times["Python"] = time.perf_counter_ns() - start - sum(times.values())
    else:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            time_generate(model, 1, prompt, new, lookahead=0)
        times = {e.key[:40]: e.self_device_time_total for e in profile.key_averages()}
    largest = sorted(times, key=times.get, reverse=True)[:12]
    return ", ".join(f"{name} {times[name] / sum(times.values()):.1%}" for name in largest)


def race_ours(folder: Path, place: str, tiny: bool) -> Step:
    """`place` is a device, or "hybrid" for a part of the GPU and the CPU."""
    torch.set_num_threads(usable_cores())
    hybrid = {"device_map": "auto", "max_memory": {0: f"{GPU_BUDGET // 10**9}GB"}}
    model = lowbit_llm.AutoModelForCausalLM.load_low_bit(
        folder, **hybrid if place == "hybrid" else {}
    )
    model = model if place == "hybrid" else model.to(place)
    prompt, new, per_stream = token_counts(tiny)
    yield from _best_of_rounds(model, tiny, ROUNDS, lookahead=0)
    yield {"GB read per token": streamed_bytes(model) / 1e9}
    yield {"16 streams": max(streams.ours(model, STREAMS, per_stream) for _ in range(2))}
    if place != "cpu":
        yield {"peak GB of the GPU": torch.cuda.max_memory_allocated() / 1e9}
    yield {"decode by op": _profile(model, place == "cpu", 1, new)}
    yield {"prefill by op": _profile(model, place == "cpu", prompt, 2)}


def race_bfloat16(shape: str, place: str, tiny: bool) -> Step:
    torch.set_num_threads(usable_cores())
    model = model_in_memory(config_of(shape, tiny), place)
    per_stream, is_slow = token_counts(tiny)[2], place == "cpu"
    yield from _best_of_rounds(model, tiny, 1 if is_slow else ROUNDS)
    yield {"16 streams": time_generate(model, STREAMS, per_stream, per_stream // 2)["decode"]}


def _layers_with_experts_on_cpu(config: Any) -> int:
    """So that llama.cpp's weights leave a tenth of the budget for its cache and buffers."""
    sizes = {name: size for name, _, _, size in random_gguf.tensors(config) if "embd" not in name}
    per_layer = sum(size for name, size in sizes.items() if re.match(r"blk\.0\..*_exps", name))
    return max(0, -int((0.9 * GPU_BUDGET - sum(sizes.values())) // per_layer))


def race_llama(tools: Path, file: Path, shape: str, place: str, tiny: bool) -> Step:
    """On the CPU, the better of --repack 1 and 0."""
    placement = "-ngl 0 -dev none" if place == "cpu" else "-ngl 99"
    if place == "hybrid":
        placement += f" -ncmoe {_layers_with_experts_on_cpu(config_of(shape, tiny))}"
    yield {"options": placement}
    (prompt, new, per_stream), best = token_counts(tiny), dict[str, float]()
    for repack in (1, 0) if place == "cpu" else (1,):
        where = tools, file, usable_cores(), repack
        for kind in ("decode", "prefill", "16 streams"):
            if kind == "16 streams":
                speed = run_llama_batched(*where, per_stream, per_stream, STREAMS, placement)[
                    "decode"
                ]
            else:
                speed = run_llama(
                    *where, *(1, new) if kind == "decode" else (prompt, 2), placement
                )[kind]
            best[kind] = max(speed, best.get(kind, 0))
            yield {kind: best[kind]}
