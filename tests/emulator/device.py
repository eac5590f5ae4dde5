"""The emulator as a device of Paddle's, with two cards whose memory the host cannot touch.

Paddle finds plug-ins as it is imported, so a whole test run has the device or does not:
`PADDLE_MOE_TEST_DEVICE=sm_90 pytest -m device`. Child processes inherit it.
"""

import ctypes
import os
from contextlib import contextmanager

from native_build.graph import build_library
from native_build.library import find_paddle
from native_build.units import host_units
from tests.emulator import build as emulator

TARGET = os.environ.get("PADDLE_MOE_TEST_DEVICE")


def install():
    """Builds the plug-in for the Paddle that is installed. Call it before importing Paddle."""
    paddle, version = find_paddle()
    kernels = emulator.library(TARGET)
    flags = [*emulator.TARGETS[TARGET], f"-I{emulator.HERE}"]
    flags += ["-DPADDLE_WITH_CUSTOM_DEVICE", "-DPADDLE_WITH_CUSTOM_KERNEL", "-O1"]
    flags += ["-isystem", str(paddle / "include"), "-isystem", str(paddle / "include/third_party")]
    libraries = [str(kernels), f"-L{paddle / 'libs'}", "-lphi_core"]
    units = host_units("plugin/*.cc", "plugin", flags, emulator.HERE)
    folder = kernels.parent / f"paddle-{version}"
    with emulator.locked(folder):
        # csrc/paddle/device.cc finds the kernels through this name.
        build_library(folder, units, [*libraries, "-Wl,-soname,libpaddle_moe_emulator.so"])
    os.environ["PADDLE_MOE_NCCL_LIBRARY"] = str(kernels)  # which holds nccl.cc's stand-in
    # Paddle would log the plug-in's loading, and would cache the small cards' memory.
    os.environ.update(
        CUSTOM_DEVICE_ROOT=str(folder), GLOG_minloglevel="1", FLAGS_free_idle_chunk="1"
    )


class Counts(ctypes.Structure):
    """What this process asked of the cards. Most of Paddle's own ops run on the CPU, so they count
    as read-backs of their inputs and uploads of their outputs."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "read_backs",  # copies to the host
            "blocking_uploads",  # copies to a card that wait for its stream
            "async_uploads",
            "synchronizations",  # waits for a stream, of which a blocking copy makes at least one
            "launches",  # kernels launched one by one, outside any graph
            "graph_launches",
            "busy_blocks",  # blocks that reach a barrier, which those without work do not
        )
    )

    def as_dict(self):
        return {name: getattr(self, name) for name, _ in self._fields_}


@contextmanager
def counting(target=TARGET):
    """Gives a `Counts`, which is filled in when the block ends."""
    totals = Counts.in_dll(ctypes.CDLL(emulator.library(target)), "emulated_counts")
    before, counts = totals.as_dict(), Counts()
    yield counts
    for name, total in totals.as_dict().items():
        setattr(counts, name, total - before[name])
