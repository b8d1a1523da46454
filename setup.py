"""Builds the native library: a plain shared object that links neither Python nor libtorch."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

SOURCES = Path("lowbit_llm/kernels/csrc")

# Each instruction set chooses its own target in its source. Contraction would change the bits.
COMPILE_FLAGS = [
    "-std=c++17",
    "-O2",
    "-g0",
    "-fopenmp",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-wrapv",
    "-fvisibility=hidden",
    "-Wno-psabi",
]


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, extension: Extension) -> None:
        def compile_source(source: str) -> str:
            return self.compiler.compile([source], self.build_temp, extra_postargs=COMPILE_FLAGS)[0]

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_source, extension.sources))
        self.compiler.link_shared_object(
            objects,
            self.get_ext_fullpath(extension.name),
            extra_postargs=["-fopenmp"],
            target_lang="c++",
        )


class WheelForEveryPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[
        Extension("lowbit_llm.kernels.liblowbit", sorted(map(str, SOURCES.rglob("*.cpp"))))
    ],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForEveryPython},
)
