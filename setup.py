"""Builds the native library: a plain shared object that links neither Python nor libtorch."""

import os
import sys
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
        # A wheel may go to any machine. A checkout runs where it is built.
        targets = os.environ.get("LOWBIT_BUILD_TARGETS", "host" if self.editable_mode else "all")
        library = Path(self.get_ext_fullpath(extension.name))
        native_build.build_for_this_platform(library, targets)


class WheelForEveryPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("lowbit_llm.kernels.liblowbit", sources=[])],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForEveryPython},
)
