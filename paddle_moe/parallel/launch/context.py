"""This process as one of several ranks."""

import atexit
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress

from paddle_moe import ops
from paddle_moe.ops.device import Device, gpu_count
from paddle_moe.ops.native import paddle
from paddle_moe.parallel.group import Group, LinkedGroup
from paddle_moe.parallel.launch import processes
from paddle_moe.parallel.launch.channel import start_thread
from paddle_moe.parallel.launch.coordinator import Coordinator
from paddle_moe.parallel.launch.errors import RankError
from paddle_moe.parallel.launch.launcher import launcher_name, launcher_world_size
from paddle_moe.parallel.launch.worker import Worker
from paddle_moe.parallel.layout import choose_layout, rank_count
from paddle_moe.parallel.ranks import Ranks
from paddle_moe.parallel.transport import Link, Transport

_context: "DistributedContext | None" = None


def _open_transport() -> Transport:
    if launcher_name() == "mpi":
        from paddle_moe.parallel.mpi_transport import MpiTransport

        return MpiTransport()
    from paddle_moe.parallel.paddle_transport import PaddleTransport

    return PaddleTransport()


def _meet(transport: Transport) -> tuple[Coordinator | None, Worker]:
    """Rank 0 becomes the coordinator. It listens beyond loopback only if a rank is elsewhere."""
    networks = transport.all_gather_object(processes.network_id())
    coordinator = None
    if transport.rank == 0:
        coordinator = Coordinator(
            transport.size, processes.LOOPBACK if len(set(networks)) == 1 else ""
        )
    hosts, port, key = transport.all_gather_object(
        coordinator and (processes.outer_addresses(), coordinator.port, coordinator.key)
    )[0]
    if networks[transport.rank] == networks[0]:
        hosts = [processes.LOOPBACK]
    return coordinator, Worker(transport.rank, transport.size, hosts, port, key, launched=True)


class DistributedContext:
    def __init__(self, worker: Worker | None = None) -> None:
        """Without a worker, it meets the other ranks of its launcher."""
        self.transport = _open_transport()
        self.coordinator, self.worker = (None, worker) if worker else _meet(self.transport)
        self.is_led = False
        """Whether only rank 0 runs the user's program."""
        self._links: dict[tuple[range, ...], Link] = {}
        self._process = os.getpid()
        atexit.register(self._leave)
        self._share_out_host(divide_threads=worker is None)

    def group(self, groups: Sequence[range], device: Device) -> Group:
        """This rank's among `groups`. Every rank must ask."""
        own = next(group for group in groups if self.worker.rank in group)
        if len(own) == 1:
            return Group(own)
        key = tuple(groups)
        if key not in self._links:
            self.worker.all_gather_object(
                None
            )  # a transport would spin, or time out, for a late rank
            self._links[key] = self.transport.link(groups, self.worker)
        return LinkedGroup(own, self.worker, self._links[key], self.transport.place, device.place)

    def follow_rank_zero(self) -> bool:
        """Has rank 0 alone go on with the program: true there, and false once it has ended."""
        self.is_led = True
        if not self.coordinator:
            self.worker.serve()
            return False
        atexit.register(self._dismiss, start_thread(self._serve_beside_program))
        return True

    def _serve_beside_program(self) -> None:
        with suppress(RankError):  # the program gets it from its call
            self.worker.serve()

    def _dismiss(self, server: threading.Thread) -> None:
        if self.coordinator and os.getpid() == self._process:
            self.coordinator.dismiss()
            server.join()

    def _share_out_host(self, divide_threads: bool) -> None:
        machine, cores = processes.machine_id(), processes.cores_by_place()
        everyone = self.worker.all_gather_object((machine, cores, ops.get_isa()))
        processes.unlink_shared_memory(os.getpid())  # every rank has opened it by now
        here = [rank for rank, other in enumerate(everyone) if other[0] == machine]
        self.local_world_size = len(here)
        if self.transport.name == "MPI" and gpu_count():
            paddle.set_device(f"gpu:{here.index(self.worker.rank) % gpu_count()}")

        # Ranks that sample the same token must round alike.
        used = {isa for _, _, isa in everyone}
        ops.set_isa(next(isa for isa in ops.available_isas() if isa in used))

        rivals = [rank for rank in here if everyone[rank][1] == cores]
        if divide_threads and "PADDLE_MOE_NUM_THREADS" not in os.environ:
            ops.set_num_threads(max(ops.get_num_threads() // len(rivals), 1))
        threads = ops.get_num_threads()
        if threads == len(cores) // len(rivals):  # bound only if the ranks fill the cores
            first = rivals.index(self.worker.rank) * threads
            os.sched_setaffinity(0, cores[first : first + threads])
            ops.set_num_threads(threads)  # new threads, which inherit that

    def _leave(self) -> None:
        if os.getpid() == self._process:
            self.worker.leave(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
            if (
                self.coordinator
            ):  # MPI's ending holds the GIL until the others have heard that all have left
                self.coordinator.finish_sending()
            self.transport.close()


def get_context(worker: Worker | None = None) -> DistributedContext:
    """The ranks that this process is among, which it meets at the first call."""
    global _context
    _context = _context or DistributedContext(worker)
    return _context


def join(
    tensor_parallel_degree: int | None = None,
    data_parallel_degree: int | None = None,
    expert_parallel_degree: int | None = None,
    device: str | None = None,
) -> Ranks:
    """Joins the ranks that a launcher has started, all of which must call it alike.

    With no degree given, all of them are tensor-parallel. Without a launcher there is one rank.
    """
    degrees = tensor_parallel_degree, data_parallel_degree, expert_parallel_degree
    for degree in degrees:
        if degree is not None and not (isinstance(degree, int) and degree >= 1):
            raise ValueError(f"a parallel degree must be a positive integer, got {degree!r}")
    launched = launcher_world_size()
    size = rank_count(*degrees, launched)
    layout = choose_layout(size, *degrees)
    if size == 1:
        return Ranks()
    if launched == 1:
        raise ValueError(
            f"{layout} needs {size} ranks: start the program with `mpiexec -n {size}` "
            "or `python -m paddle.distributed.launch`"
        )
    context = get_context()
    here = Device.named(device)
    return Ranks(
        layout,
        context.worker.rank,
        context.group(layout.tensor_groups(), here),
        context.group(layout.data_groups(), here),
        context.worker.all_gather_object,
        context.local_world_size,
    )
