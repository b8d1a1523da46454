"""The multiplies alone, streaming a model's weights, against the machine's limits.

usage: python benchmarks/multiplies.py SAVED_MODEL [TOKENS ...]
"""

import sys
import time
import timeit

import torch

import lowbit_llm
from lowbit_llm.formats.panels import random_weight
from lowbit_llm.formats.table import find_format
from lowbit_llm.kernels import limits, matrix
from lowbit_llm.kernels.library import active_isa, call, empty_floats
from lowbit_llm.nn.layers import LowBitLinear

ROUNDS = 10


def against_onednn(tokens: int = 512, columns: int = 2048, rows: int = 8192) -> str:
    """In turns with oneDNN's int8 multiply, whose inputs are rounded and whose weights packed."""
    weight, inputs = random_weight(find_format("int4"), rows, columns), torch.randn(tokens, columns)
    struct, output = weight.to_struct(), empty_floats(tokens, rows)
    codes = torch.randint(255, (tokens, columns), dtype=torch.uint8)
    levels = torch.randint(-127, 127, (rows, columns), dtype=torch.int8)
    packed = torch.ops.onednn.qlinear_prepack(levels, [tokens, columns])
    arguments = codes, 1.0, 0, packed, torch.ones(rows), torch.zeros(rows, dtype=torch.int64), None
    runs = {
        "ours": lambda: call("lowbit_linear", struct, inputs.data_ptr(), tokens, output.data_ptr()),
        "oneDNN": lambda: torch.ops.onednn.qlinear_pointwise(
            *arguments, 1.0, 0, torch.float32, "none", [], ""
        ),
    }
    seconds = [[timeit.timeit(run, number=1) for run in runs.values()] for _ in range(300)]
    tops = 2e-12 * tokens * columns * rows / torch.tensor(seconds)
    return "; ".join(
        f"{name}: ours {ours:.2f} TOPS, oneDNN {peer:.2f} ({ours / peer:.0%})"
        for name, (ours, peer) in {"best": tops.amax(0), "median": tops.median(0).values}.items()
    )


def main() -> None:
    model = lowbit_llm.AutoModelForCausalLM.load_low_bit(sys.argv[1])
    weights = [
        module.parsed() for module in model.model.modules() if isinstance(module, LowBitLinear)
    ]
    size = sum(weight.data.nbytes for weight in weights)
    elements = sum(weight.rows * weight.columns for weight in weights)
    print(f"{active_isa()}, {torch.get_num_threads()} threads")
    if active_isa() == "amx":
        print(against_onednn(), flush=True)
    best = dict.fromkeys(map(int, sys.argv[2:] or (1, 2, 4, 8, 16, 256)), float("inf"))
    bandwidth = peak = 0.0
    # In turns, so that a slow spell of the machine does not fall on one row.
    for _ in range(ROUNDS):
        bandwidth, peak = max(bandwidth, limits.read_bandwidth()), max(peak, limits.multiply_peak())
        for tokens in best:
            inputs = {weight.columns: torch.randn(tokens, weight.columns) for weight in weights}
            for _ in range(4 if tokens <= 16 else 1):
                start = time.perf_counter()
                for weight in weights:
                    matrix.linear(weight.struct, inputs[weight.columns])
                best[tokens] = min(best[tokens], time.perf_counter() - start)
    for tokens, seconds in best.items():
        read, multiplied = size / seconds, tokens * elements / seconds
        print(
            f"{tokens:4} tokens: {seconds * 1e3:7.1f} ms, "
            f"{read / 1e9:4.1f} of {bandwidth / 1e9:.1f} GB/s ({read / bandwidth:.0%}), "
            f"{multiplied / 1e9:3.0f} of {peak / 1e9:.0f} GMAC/s ({multiplied / peak:.0%})"
        )


if __name__ == "__main__":
    main()
