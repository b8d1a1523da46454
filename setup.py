"""Builds the native library: a plain shared object that links neither Python nor libtorch."""

import os
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))
import native_build  # noqa: E402


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + native_build.suffix(sys.platform)

    def build_extension(self, extension: Extension) -> None:
        compiler = native_build.own_compiler(sys.platform, sysconfig.get_platform())
        native_build.build(compiler, Path(self.get_ext_fullpath(extension.name)))


class WheelForEveryPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


sources = [source.relative_to(native_build.ROOT).as_posix() for source in native_build.SOURCES]
setup(
    ext_modules=[Extension("lowbit_llm.kernels.liblowbit", sources)],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForEveryPython},
)
