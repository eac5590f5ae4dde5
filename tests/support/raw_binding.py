"""Builds the binding that runs the ops without Paddle."""

import fcntl
from functools import cache

from native_build.graph import build_library
from native_build.units import ROOT, host_units
from tools.gpu_check import binding_units


@cache
def raw_binding():
    folder = ROOT / "build/raw-binding"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:  # tests run in several processes
        fcntl.flock(lock, fcntl.LOCK_EX)
        return build_library(folder, binding_units() + host_units("common/*.cc", "common", []), [])
