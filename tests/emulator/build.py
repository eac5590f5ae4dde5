"""Builds csrc/gpu for the emulator: `python -m tests.emulator.build TARGET` prints the library."""

import fcntl
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from native_build.gpu import platform_flags
from native_build.graph import build_library
from native_build.units import ROOT, SOURCES, host_units, sanitizer_flags

HERE = Path(__file__).parent


def _card(lanes, shared_kib, architecture, *features):
    sizes = {"LANES": lanes, "SHARED_KIB": shared_kib, "ARCHITECTURE": architecture}
    return [f"-DEMULATED_{k}={v}" for k, v in sizes.items()] + [f"-DPM_HAS_{f}" for f in features]


TARGETS = {
    "sm_90": _card(32, 227, 90, "MMA_SYNC", "ASYNC_COPIES"),
    "gfx928": _card(64, 64, 0, "MMAC"),
    "sm_86": _card(32, 99, 86, "MMA_SYNC", "ASYNC_COPIES"),
    "gfx90a": _card(64, 64, 0, "MFMA"),
    "gfx906": _card(64, 64, 0),
    "sm_75": _card(32, 64, 75),
}
# The other targets run only in `make test-full`.
QUICK_TARGETS = ["sm_90", "gfx928"]


def build(target, folder, sources=SOURCES):
    # The kernels compile several times as fast without loop unrolling.
    flags = ["-O2", "-fno-strict-aliasing", "-DPM_UNROLL=", *TARGETS[target]]
    kernel_flags = [
        *flags,
        *platform_flags("platform.h"),
        "-iquote",
        str(sources),
        f"-I{HERE}",
        "-xc++",
    ]
    units = host_units("gpu/*.cu", "gpu", kernel_flags, sources)
    units += host_units("*.cc", "emulator", flags, HERE) + host_units("common/*.cc", "common", [])
    return build_library(folder, units, [])


@contextmanager
def locked(folder):
    """Tests run in several processes, of which one at a time may build in a folder."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@cache
def library(target):
    folder = ROOT / "build" / ("emulator-sanitized" if sanitizer_flags() else "emulator") / target
    with locked(folder):
        return build(target, folder)


if __name__ == "__main__":
    for name in sys.argv[1:] or TARGETS:
        print(library(name))
