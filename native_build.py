"""Builds the native library with ninja, which compiles again only what has changed.

usage: python native_build.py [fastest | host | all]

It builds into the checkout: for this CPU's fastest instruction set, for every one that this CPU
runs (the default), or for every CPU of its architecture.
"""

import os
import shlex
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import ninja

ROOT = Path(__file__).resolve().parent
CSRC = ROOT / "lowbit_llm/kernels/csrc"

X86_ISAS = ("amx", "avx512_vnni", "avx512", "avx_vnni", "avx2", "portable")
ARM_ISAS = ("neon_i8mm", "neon_dotprod", "neon", "portable")
# As LOWBIT_PACKED_TILES_OF says in the instruction set's header.
_PACKED_TILES_OF = {"amx": "avx512_vnni"}
_CPU_PROBE = ("cpu_x86", "cpu_other")
_RUNTIME = ("api", "link", "pool_openmp", "pool_own", "scratch", "team")

# Each instruction set chooses its own target in its header. Contraction would change the bits.
FLAGS = (
    "-std=c++17",
    "-O2",
    "-g0",
    "-fPIC",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fvisibility=hidden",
    "-Wno-psabi",
)

# The object file's name, its source in CSRC, and its macros.
Unit = tuple[str, str, list[str]]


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


def _plain_units(*names: str) -> list[Unit]:
    return [(name, f"{name}.cpp", []) for name in names]


def _kernel_units(isa: str) -> Iterator[Unit]:
    owner = _PACKED_TILES_OF.get(isa, isa)
    for whole in (0, 1):
        macros = [f"-DLOWBIT_ISA={owner}", f"-DLOWBIT_WHOLE_GROUPS={whole}"]
        yield f"{owner}/packed_tiles_{whole}", "units/packed_tiles.cpp", macros
    for name in ("unpacked_tiles", "float_tiles", "kernels"):
        yield f"{isa}/{name}", f"units/{name}.cpp", [f"-DLOWBIT_ISA={isa}"]


@dataclass(frozen=True)
class Build:
    """One compiler with one set of flags. `folder` keeps its object files for the next time."""

    folder: Path
    compiler: Sequence[str]
    extra_flags: Sequence[str] = ()

    def _link(self, output: Path, units: list[Unit], *link_flags: str) -> Path:
        join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
        command = ninja.escape(join([*self.compiler, *FLAGS, *self.extra_flags]))
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "build.ninja").open("w", encoding="utf-8") as file:
            writer = ninja.Writer(file)
            compile_command = f"{command} $macros -MMD -MF $out.d -c $in -o $out"
            writer.rule("compile", compile_command, "Compiling $out", "$out.d", deps="gcc")
            writer.rule("link", f"{command} {' '.join(link_flags)} $in -o $out", "Linking $out")
            objects = {f"{name}.o": (source, macros) for name, source, macros in units}
            for name, (source, macros) in objects.items():
                writer.build(name, "compile", str(CSRC / source), variables={"macros": macros})
            writer.build(str(output.resolve()), "link", list(objects))
        # ninja's default of more jobs than CPUs only suits compilers that wait for the disk.
        program, jobs = os.path.join(ninja.BIN_DIR, "ninja"), f"-j{os.cpu_count() or 1}"
        subprocess.run([program, "--quiet", jobs], cwd=self.folder, check=True)
        return output

    def host_isas(self) -> list[str]:
        """The instruction sets that this CPU runs, fastest first."""
        program = self._link(
            self.folder / "print_isas.exe", _plain_units("print_isas", *_CPU_PROBE)
        )
        return subprocess.check_output([program], text=True).split()

    def library(self, output: Path, isas: Sequence[str]) -> Path:
        kernels = [unit for isa in isas for unit in _kernel_units(isa)]
        return self._link(output, kernels + _plain_units(*_CPU_PROBE, *_RUNTIME), "-shared")


def build_for_this_platform(output: Path, targets: str) -> None:
    platform_tag = sysconfig.get_platform()
    build = Build(ROOT / "build/native", own_compiler(sys.platform, platform_tag))
    if targets == "all":
        is_arm = platform_tag.endswith(("aarch64", "arm64"))
        is_x86 = platform_tag.endswith(("x86_64", "amd64"))
        isas = ARM_ISAS if is_arm else X86_ISAS if is_x86 else build.host_isas()
    elif targets == "host":
        isas = build.host_isas()
    elif targets == "fastest":
        fastest, *others = build.host_isas()
        isas = [fastest, *(isa for isa in others if isa == os.environ.get("LOWBIT_ISA"))]
    else:
        raise SystemExit(f"The targets must be fastest, host or all, not {targets!r}.")
    build.library(output, isas)


if __name__ == "__main__":
    library = CSRC.with_name(f"liblowbit{suffix(sys.platform)}")
    build_for_this_platform(library, sys.argv[1] if sys.argv[1:] else "host")
