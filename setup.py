"""Builds for the Paddle that is installed: CPU alone, or with CUDA or HIP as well."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

sys.path.insert(0, str(Path(__file__).parent))
from native_build.library import build
from native_build.units import BuildError

NATIVE = Extension("paddle_moe._native", sources=[])


class BuildNative(build_ext):
    def run(self) -> None:
        try:
            build(Path(self.get_ext_fullpath(NATIVE.name)))
        except BuildError as error:
            raise CompileError(str(error)) from None


setup(ext_modules=[NATIVE], cmdclass={"build_ext": BuildNative})
