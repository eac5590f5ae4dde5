"""`paddle-moe doctor`: what is installed, and whether every op is right on this device."""

import platform
from collections.abc import Iterator
from functools import partial

import numpy as np

from paddle_moe import __version__, ops
from paddle_moe.cli.doctor_collectives import check_collectives
from paddle_moe.cli.doctor_speed import report_speed
from paddle_moe.engine.options import Options
from paddle_moe.ops.device import Device, means_gpu
from paddle_moe.ops.native import library, paddle
from paddle_moe.ops.paddle_target import PaddleTarget
from paddle_moe.ops.recording import Recording
from paddle_moe.ops.reference.cases import all_cases
from paddle_moe.ops.tuning.choice import forget_verdicts
from paddle_moe.parallel.launch.executor import create_executor
from paddle_moe.parallel.layout import choose_layout

# The references take seconds, but many ranks may share a core.
_DEVICE_SECONDS = 600


def _check_replay(device: Device) -> None:
    """Checks what a decode step relies on besides the kernels: packing, uploads and graphs."""
    table, ids = np.arange(64, dtype=np.float32).reshape(8, 8), np.zeros(2, np.int32)
    packed, on_device = ops.pack(device.tensor(table)), device.tensor(ids)
    recording = Recording(lambda: ops.linear(ops.embedding(on_device, packed), packed))
    for ids[:] in ([7, 1], [2, 5]):
        device.refresh(on_device, ids)
        if not np.array_equal(recording.replay().numpy(), table[ids] @ table.T):
            raise AssertionError("a replayed step is wrong; try --use_graphs false")


def _paddle_build() -> str:
    if paddle.is_compiled_with_rocm():  # first, as that build also says yes to CUDA
        return "DCU or ROCm"
    return f"CUDA {paddle.version.cuda()}" if paddle.is_compiled_with_cuda() else "CPU"


def _check_device(name: str | None) -> tuple[str, int, list[str]]:
    """Returns the device's description, the number of checks, and a message for each failure."""
    device = Device.named(name)
    description = f"{device}; {device.free_memory() / 1e9:.1f} GB free"
    cases = {str(case): partial(case.run, PaddleTarget(device)) for case in all_cases()}
    cases["replay"] = partial(_check_replay, device)
    failures = []
    for case, check in cases.items():
        try:
            check()
        except (AssertionError, ValueError) as error:
            failures.append(f"{case}: {error}")
    return description, len(cases), failures


def _report_devices(results: list[tuple[str, int, list[str]]]) -> Iterator[str]:
    for rank, (description, _, failures) in enumerate(results):
        yield f"{'Device' if len(results) == 1 else f'Rank {rank}':12}{description}"
        yield from (f"FAILED      {failure}" for failure in failures)
    checks = sum(count for _, count, _ in results)
    if failed := sum(len(failures) for _, _, failures in results):
        where = "this device" if len(results) == 1 else "these devices"
        raise RuntimeError(f"{failed} of {checks} checks failed on {where}")
    yield f"Ops         all {checks} checks match their references"


def examine(options: Options) -> Iterator[str]:
    """Yields the lines of the report. Raises if an op or a collective gives a wrong result."""
    yield f"Python      {platform.python_version()} on {platform.machine()}"
    yield f"Paddle      {paddle.__version__}, built for {_paddle_build()}"
    back_ends = ", ".join([*ops.available_isas(), *([] if library.NO_GPU_KERNELS else ["gpu"])])
    yield f"paddle_moe  {__version__}, with kernels for {back_ends}"
    if means_gpu(options.device):
        forget_verdicts()
    layout = choose_layout(options.rank_count, *options.degrees)
    if layout.size == 1:
        yield from _report_devices([_check_device(options.device)])
        if (device := Device.named(options.device)).is_gpu:
            yield from report_speed(device)
        return
    executor = create_executor(layout.size, options.device)
    yield from _report_devices(
        executor.call(_check_device, options.device, timeout=_DEVICE_SECONDS)
    )
    yield from check_collectives(executor, layout, options.device)
