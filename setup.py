import sys
from pathlib import Path

from setuptools import setup

sys.path.insert(0, str(Path(__file__).parent))
from native_build import NATIVE, BuildNative

setup(ext_modules=[NATIVE], cmdclass={"build_ext": BuildNative})
