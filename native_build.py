"""Compiles the native library, for setup.py and for the tests that build it for other platforms."""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent
SOURCES = sorted((ROOT / "lowbit_llm/kernels/csrc").rglob("*.cpp"))

# Each instruction set chooses its own target in its source. Contraction would change the bits.
FLAGS = [
    "-std=c++17",
    "-O2",
    "-g0",
    "-fPIC",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fvisibility=hidden",
    "-Wno-psabi",
]


def suffix(platform: str) -> str:
    return {"win32": ".dll", "darwin": ".dylib"}.get(platform, ".so")


def zig(target: str) -> list[str]:
    """Clang from PyPI's ziglang, with the C++ library of any target linked in."""
    return [sys.executable, "-m", "ziglang", "c++", "-target", target]


def own_compiler(platform: str, platform_tag: str) -> list[str]:
    if platform == "win32":
        # MSVC has no vector extensions, and MinGW's GCC misaligns vectors on the stack.
        return zig(f"{'aarch64' if 'arm64' in platform_tag else 'x86_64'}-windows-gnu")
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    return [*compiler, "-fopenmp"] if platform == "linux" else compiler


def build(
    compiler: list[str],
    library: Path,
    extra_flags: Sequence[str] = (),
    sources: Sequence[Path] = SOURCES,
) -> None:
    command = [*compiler, *FLAGS, *extra_flags]
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:

        def compile_source(source: Path) -> str:
            output = os.path.join(folder, f"{source.parent.name}-{source.stem}.o")
            subprocess.run([*command, "-c", str(source), "-o", output], check=True)
            return output

        objects = list(pool.map(compile_source, sources))
        subprocess.run([*command, "-shared", *objects, "-o", str(library)], check=True)
