"""llvm-mca's estimate for the int4 tile's loop, on CPUs that are not at hand.

usage: python benchmarks/inner_loops.py. It needs g++, aarch64-linux-gnu-g++ and llvm-mca.
"""

import os
import re
import subprocess
from pathlib import Path

from peers import output_of

UNITS = Path(__file__).parents[1] / "lowbit_llm/kernels/csrc/units"
MCA = os.environ.get("LLVM_MCA", "llvm-mca")
# The instruction set and a CPU. Then the tile's rows, and for one token and for many: the
# instruction that marks the loop. Last, the tokens in one turn of the loop for many.
LOOPS = [
    ("neon", "cortex-a72", 8, "sadalp", "sadalp", 4),
    ("neon_dotprod", "neoverse-n1", 8, "sdot", "sdot", 4),
    ("neon_dotprod", "neoverse-v1", 8, "sdot", "sdot", 4),
    ("neon_i8mm", "neoverse-v1", 8, "sdot", "smmla", 8),
    ("avx_vnni", "alderlake", 16, "vpdpbusd", "vpdpbusd", 6),
]
_INSTANCE = """
#define LOWBIT_ISA {isa}
#include "{units}/unpacked_tiles.cpp"
const bool kTunedForAmd = false;
using Many = ManyTokens<Layout<4, true, 1>::Unpacked>;
auto many = &Many::multiply;
auto one = &multiply_tile<Layout<4, true, 1>, 1>;
[[gnu::used]] void* kept[] = {{&many, &one}};
"""


def assembly_of(isa: str) -> str:
    compiler = "aarch64-linux-gnu-g++" if isa.startswith("neon") else "g++"
    flags = "-std=c++17 -O2 -ffp-contract=off -fno-math-errno -w -Wno-psabi -S -o - -x c++ -"
    # With nothing exported, only the two tiles are compiled.
    flags += " -fwhole-program"
    source = _INSTANCE.format(isa=isa, units=UNITS)
    command = [compiler, *flags.split()]
    return subprocess.run(command, input=source, check=True, capture_output=True, text=True).stdout


def loop_of(assembly: str, function: str, mark: str) -> str:
    """From the label that the shortest backward jump over the marked instructions goes to."""
    lines = re.search(rf"^\w*{function}[\w.]*:\n(.*?)\.cfi_endproc", assembly, re.S | re.M)[1]
    lines = [line for line in lines.splitlines() if line.strip()]
    marked = [index for index, line in enumerate(lines) if mark in line]
    labels = {line[:-1]: index for index, line in enumerate(lines) if line.endswith(":")}
    loops = [
        lines[labels[target] : end + 1]
        for end, line in enumerate(lines)
        if (target := line.split()[-1].rpartition(",")[2]) in labels
        and labels[target] < marked[-1] < end
    ]
    return "\n".join(
        line for line in min(loops, key=len) if not line.strip().startswith((".", "#"))
    )


def cycles(loop: str, isa: str, cpu: str) -> float:
    triple = "aarch64" if isa.startswith("neon") else "x86_64"
    command = [MCA, f"-mtriple={triple}", f"-mcpu={cpu}", "-iterations=100"]
    report = subprocess.run(command, input=loop, check=True, capture_output=True, text=True).stdout
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / 100


def main() -> None:
    print(re.findall(r"LLVM version \S+", output_of(MCA, "--version"))[0])
    for isa, cpu, rows, mark_of_one, mark_of_many, tokens in LOOPS:
        assembly = assembly_of(isa)
        one = loop_of(assembly, r"13multiply_tile\w*LayoutILi4", mark_of_one)
        tile = rf"13multiply_tile\w*LayoutILi8\w*Li{tokens}EEEv"
        many = loop_of(assembly, tile, mark_of_many)
        print(
            f"| `{isa}` | {cpu} | {rows * 34 / cycles(one, isa, cpu):.1f} "
            f"| {tokens * rows * 64 / cycles(many, isa, cpu):.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
