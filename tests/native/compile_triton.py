"""Compiles the Triton kernels for NVIDIA's GPUs, which needs none of them.

usage: compile_triton.py [--all] [CAPABILITY ...]. Without --all, it takes only one form of each
kernel. For each, it prints the bytes of shared memory and the matrix instructions.
"""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

sys.path.insert(0, str(Path(__file__).parents[1]))

from triton_samples import RELEASED, SAMPLES  # noqa: E402

from lowbit_llm.devices import triton_backend  # noqa: E402
from lowbit_llm.executors.triton import launches, self_check  # noqa: E402
from lowbit_llm.formats.panels import random_weight  # noqa: E402
from lowbit_llm.formats.table import STORED_FORMATS  # noqa: E402

EVERY_FORM, seen = "--all" in sys.argv, set()


def use_driver(capability):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )


def compile_only(kernel, grid, *arguments, **options):
    capability = triton.runtime.driver.active.get_current_device()
    if (capability, kernel) in seen and not EVERY_FORM:
        return
    compiled = kernel.warmup(*arguments, **options, grid=grid, enable_fp_fusion=False)
    if (capability, compiled.hash) not in seen:
        instructions = sorted(set(re.findall(r"\w*mma\w*\.sync\S*", compiled.asm["ptx"])))
        print(capability, kernel.__name__, compiled.metadata.shared, *instructions, flush=True)
    seen.update({(capability, kernel), (capability, compiled.hash)})


triton_backend.launch = launches.launch = compile_only
for capability in [int(each) for each in sys.argv[1:] if each.isdigit()] or [80, 89, 90]:
    use_driver(capability)
    for make in (RELEASED | SAMPLES if EVERY_FORM else SAMPLES).values():
        self_check.Trial(make(), torch.device("cpu")).results(by_kernels=True)
    for format in STORED_FORMATS.values() if EVERY_FORM else ():
        weight, backend = random_weight(format, 32, 256, True), triton_backend.Triton()
        backend.linear(weight, torch.zeros(1, 256)), backend.linear(weight, torch.zeros(64, 256))
        backend.rows(weight, torch.zeros(1, dtype=torch.long))
