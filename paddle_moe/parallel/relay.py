"""Carries the native library's collectives over MPI or gloo, if nothing faster joins the ranks."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from paddle_moe.ops.device import Device
from paddle_moe.ops.native import library
from paddle_moe.parallel.transport import Communicator, Link, Supervisor, Transport


def _transfer(
    link: Link,
    kind: str,
    dtype: str,
    given: memoryview,
    result: memoryview,
    sent: list[int],
    received: list[int],
    *,
    size: int,
) -> None:
    """Sums are made in float32, as MPI has no 16-bit sum and gloo's is wrong."""
    data, out = np.frombuffer(given, np.uint8), np.frombuffer(result, np.uint8)
    if kind == "all_to_all":
        link.all_to_all(data, sent, out, received)
    elif kind == "all_gather":
        missing = len(out) // size - len(data)
        link.all_gather(np.pad(data, (0, missing)) if missing else data, out)
    elif kind == "all_reduce":
        sums = data.view(dtype).astype(np.float32)
        link.all_reduce(sums)
        out.view(dtype)[:] = sums
    else:
        terms, counts = np.empty_like(data), [len(out)] * size
        link.all_to_all(data, counts, terms, counts)
        out.view(dtype)[:] = terms.view(dtype).reshape(size, -1).sum(0, np.float32)


def connect(
    transport: Transport,
    groups: Sequence[range],
    own: range,
    device: Device,
    supervisor: Supervisor,
) -> Communicator:
    """Every rank must call it with the same `groups`."""
    link = transport.new_link(groups, supervisor)
    transfer = partial(supervisor.run_collective, own, partial(_transfer, link, size=len(own)))
    number = library.connect_relay(device.handle, transfer, own.index(transport.rank), len(own))
    return Communicator(number, transport.name + ", through the host" * device.is_gpu)
