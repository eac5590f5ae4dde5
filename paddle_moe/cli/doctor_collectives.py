"""The part of `paddle-moe doctor` that checks and times each collective."""

import time
from collections.abc import Callable, Iterator

import numpy as np

from paddle_moe.ops.device import Device
from paddle_moe.ops.native import paddle
from paddle_moe.parallel.group import Group
from paddle_moe.parallel.launch.context import get_context
from paddle_moe.parallel.launch.errors import RankError, timeout_seconds
from paddle_moe.parallel.launch.executor import Executor
from paddle_moe.parallel.layout import Layout

_WIDTH, _REPEATS = 1024, 10
# A collective, this rank's input to it, and the expected result.
Trial = tuple[Callable[[paddle.Tensor], paddle.Tensor], np.ndarray, np.ndarray]


def _all_reduce(group: Group) -> Trial:
    signs = np.random.default_rng(0).integers(-1, 2, (group.size, 1, _WIDTH))
    return group.all_reduce, signs[group.index], signs.sum(0)


def _all_gather(group: Group) -> Trial:
    whole = np.arange(2 * (_WIDTH + 1)).reshape(2, -1) % 251
    return lambda x: group.gather_columns(x, _WIDTH + 1), whole[:, group.shard(_WIDTH + 1)], whole


def _all_to_all(group: Group) -> Trial:
    """Sends uneven numbers of rows, some zero, each tagged with its sender and receiver."""
    ranks, own = np.arange(group.size), group.index
    counts = (ranks[:, None] + 2 * ranks + 1) % 3
    tags = (ranks[:, None] * group.size + ranks) % 251
    sent, received = counts[own].tolist(), counts[:, own].tolist()
    given, expected = (
        np.repeat(values, repeats)[:, None] + np.zeros(_WIDTH)
        for values, repeats in ((tags[own], sent), (tags[:, own], received))
    )
    return lambda x: group.all_to_all(x, sent, received), given, expected


def _reduce_scatter(group: Group) -> Trial:
    signs = np.random.default_rng(0).integers(-1, 2, (group.size, group.size, _WIDTH))
    return group.reduce_scatter, signs[group.index], signs.sum(0)[group.index, None]


def _transport(size: int, device_name: str | None) -> str:
    return get_context().group([range(size)], Device.named(device_name)).communicator.name


def _run(trial: Callable[[Group], Trial], groups: list[range], device_name: str | None) -> float:
    """Checks a collective in each float type, and returns the mean seconds of a call."""
    device = Device.named(device_name)
    collective, given, expected = trial(get_context().group(groups, device))
    for dtype in ("float16", "bfloat16", "float32"):
        result = collective(device.tensor(given.astype(dtype))).astype("float32").numpy()
        if not np.array_equal(result, expected):
            raise ArithmeticError(f"the result in {dtype} is wrong")
    tensors = [device.tensor(given.astype(np.float32)) for _ in range(_REPEATS)]
    start = time.perf_counter()
    for tensor in tensors:
        collective(tensor)
    device.synchronize()
    return (time.perf_counter() - start) / _REPEATS


def check_collectives(executor: Executor, layout: Layout, device_name: str | None) -> Iterator[str]:
    """Checks each collective among all ranks, then in the tensor- and data-parallel groups."""
    names = executor.call(_transport, layout.size, device_name, timeout=timeout_seconds())
    yield f"Transport   {names[0]}, {layout.size} ranks"
    groupings = {"all ranks": [range(layout.size)]}
    if layout.tensor > 1 and layout.data > 1:
        groupings |= {"each replica": layout.tensor_groups(), "replicas": layout.data_groups()}
    for among, groups in groupings.items():
        for trial in (_all_reduce, _reduce_scatter, _all_gather, _all_to_all):
            name = trial.__name__[1:].replace("_", "-")
            try:
                seconds = executor.call(_run, trial, groups, device_name, timeout=timeout_seconds())
            except RankError as error:
                raise RankError(f"{name} among {among}: {error}") from error
            yield f"{name:11} right among {among}; {max(seconds) * 1e6:.0f} µs for a few KB"
