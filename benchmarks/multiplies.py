"""The multiplies alone, streaming a model's weights, against the machine's limits.

usage: python benchmarks/multiplies.py SAVED_MODEL [TOKENS ...]
"""

import sys
import time

import torch

import lowbit_llm
from lowbit_llm.kernels import limits, matrix
from lowbit_llm.kernels.library import active_isa
from lowbit_llm.nn.layers import LowBitLinear


def main() -> None:
    model = lowbit_llm.AutoModelForCausalLM.load_low_bit(sys.argv[1])
    weights = [
        module.parsed() for module in model.model.modules() if isinstance(module, LowBitLinear)
    ]
    size = sum(weight.data.nbytes for weight in weights)
    elements = sum(weight.rows * weight.columns for weight in weights)
    print(f"{active_isa()}, {torch.get_num_threads()} threads")
    for tokens in map(int, sys.argv[2:] or (1, 2, 4, 8, 16, 256)):
        inputs = {weight.columns: torch.randn(tokens, weight.columns) for weight in weights}
        best, bandwidth, peak = float("inf"), 0.0, 0.0
        for _ in range(3):
            bandwidth, peak = (
                max(bandwidth, limits.read_bandwidth()),
                max(peak, limits.multiply_peak()),
            )
            for _ in range(max(1, 10 // tokens)):
                start = time.perf_counter()
                for weight in weights:
                    matrix.linear(weight.struct, inputs[weight.columns])
                best = min(best, time.perf_counter() - start)
        read, multiplied = size / best, tokens * elements / best
        print(
            f"{tokens:4} tokens: {best * 1e3:7.1f} ms, "
            f"{read / 1e9:4.1f} of {bandwidth / 1e9:.1f} GB/s ({read / bandwidth:.0%}), "
            f"{multiplied / 1e9:3.0f} of {peak / 1e9:.0f} GMAC/s ({multiplied / peak:.0%})",
            flush=True,
        )


if __name__ == "__main__":
    main()
