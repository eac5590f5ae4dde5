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
    "sm_90": _card(32, 227, 90, "MMA_SYNC", "ASYNC_COPIES", "CUTLASS", "WGMMA"),
    "gfx928": _card(64, 64, 0, "MMAC"),
    "sm_86": _card(32, 99, 86, "MMA_SYNC", "ASYNC_COPIES"),
    "gfx90a": _card(64, 64, 0, "MFMA"),
    "gfx906": _card(64, 64, 0),
    "sm_75": _card(32, 64, 75),
}
# The other targets run only in `make test-full`.
QUICK_TARGETS = ["sm_90", "gfx928"]


def _units(target, sources=SOURCES):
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
    units += host_units("*.cc", "emulator", flags, HERE)
    return units + host_units("common/*.cc", "common", [])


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
        return build_library(folder, _units(target), [])


def changed_library(target, folder, sources, stems):
    """Compiles only the kernel files in `stems` from `sources`, and reuses the other objects."""
    units, objects = _units(target, sources), library(target).parent
    reused = [str(objects / unit.output) for unit in units if unit.source.stem not in stems]
    return build_library(folder, [unit for unit in units if unit.source.stem in stems], reused)


if __name__ == "__main__":
    for name in sys.argv[1:] or TARGETS:
        print(library(name))
