"""Compiles the Triton kernels for NVIDIA's sm_90, which needs no GPU.

usage: compile_triton.py [FORMAT ...]. It prints the matrix instructions of the result.
"""

import re
import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from lowbit_llm.devices import triton_kernels as kernels
from lowbit_llm.devices.triton_backend import layout_of
from lowbit_llm.formats.table import STORED_FORMATS

POINTERS = {"panels": "*u8", "integers": "*i8", "order": "*i32", "ids": "*i64", "chosen": "*i64"}
POINTERS |= dict.fromkeys(["inputs", "input_scale", "scales", "output"], "*fp32")
SIZES = {"N": 32, "GROUPS": 8, "TOKENS": 128, "ROWS": 64}

for name in sys.argv[1:] or ["int4"]:
    for kind in ("round_inputs", "multiply_one", "multiply_many", "decode_rows"):
        kernel, values = getattr(kernels, kind), SIZES | {"L": layout_of(STORED_FORMATS[name])}
        constants = {key: values[key] for key in kernel.arg_names if key in values}
        signature = {
            key: "constexpr" if key in constants else POINTERS.get(key, "i32")
            for key in kernel.arg_names
        }
        source = ASTSource(kernel, signature, constants)
        compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 8})
        print(name, kind, *set(re.findall(r"\w*mma\w*\.sync\S*", compiled.asm["ptx"])))
