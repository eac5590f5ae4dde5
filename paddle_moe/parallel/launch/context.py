"""The process-wide state of one rank among several, and `join`, which builds its groups."""

import atexit
import os
import sys
import threading
from contextlib import suppress

from paddle_moe import ops
from paddle_moe.ops.device import Device, gpu_count, select_gpu
from paddle_moe.ops.tuning.choice import keep_common_variants
from paddle_moe.parallel.connector import Connector
from paddle_moe.parallel.launch import machine
from paddle_moe.parallel.launch.channel import start_thread
from paddle_moe.parallel.launch.coordinator import Coordinator
from paddle_moe.parallel.launch.errors import RankError
from paddle_moe.parallel.launch.launcher import launcher_name, launcher_rank, launcher_world_size
from paddle_moe.parallel.launch.worker import Worker
from paddle_moe.parallel.layout import choose_layout, rank_count
from paddle_moe.parallel.network import LOOPBACK, external_addresses
from paddle_moe.parallel.ranks import Ranks
from paddle_moe.parallel.transport import Transport

_context: "DistributedContext | None" = None


def _open_transport() -> Transport:
    if launcher_name() == "mpi":
        from paddle_moe.parallel.mpi_transport import MpiTransport

        return MpiTransport()
    from paddle_moe.parallel.paddle_transport import PaddleTransport

    return PaddleTransport(launcher_rank(), launcher_world_size())


def _rendezvous(transport: Transport) -> tuple[Coordinator | None, Worker]:
    """Starts the coordinator on rank 0, on loopback if possible, and connects every rank to it."""
    networks = transport.all_gather_object(machine.network_id())
    coordinator = address = None
    if transport.rank == 0:
        coordinator = Coordinator(transport.size, LOOPBACK if len(set(networks)) == 1 else "")
        address = external_addresses(), coordinator.port, coordinator.key
    hosts, port, key = transport.all_gather_object(address)[0]
    if networks[transport.rank] == networks[0]:
        hosts = [LOOPBACK]
    return coordinator, Worker(transport.rank, transport.size, hosts, port, key, spawned=False)


class DistributedContext:
    def __init__(self, worker: Worker | None = None) -> None:
        """A spawned rank passes its connected `worker`. A launcher's ranks connect here."""
        self.transport = _open_transport()
        self.coordinator, self.worker = (None, worker) if worker else _rendezvous(self.transport)
        self.driven_by_rank_zero = False
        """Whether only rank 0 runs the user's program, and the other ranks serve its calls."""
        self.group = Connector(self.transport, self.worker, machine.network_id()).group
        self._pid = os.getpid()
        atexit.register(self._leave)
        self._divide_host(divide_threads=worker is None)

    def let_rank_zero_drive(self) -> bool:
        """Returns True on rank 0. Other ranks serve its calls until it exits, then return False."""
        self.driven_by_rank_zero = True
        if not self.coordinator:
            self.worker.serve()
            return False
        atexit.register(self._stop_workers, start_thread(self._serve_in_background))
        return True

    def _serve_in_background(self) -> None:
        with suppress(RankError):  # the main thread gets the same error from its own call
            self.worker.serve()

    def _stop_workers(self, server: threading.Thread) -> None:
        if self.coordinator and os.getpid() == self._pid:
            self.coordinator.stop_workers()
            server.join()

    def _divide_host(self, divide_threads: bool) -> None:
        """Picks this rank's card and cores, and an instruction set that all ranks have."""
        host, cores = machine.machine_id(), machine.cores_by_topology()
        gathered = self.worker.all_gather_object((host, cores, ops.get_isa()))
        hosts, cores_by_rank, isas = zip(*gathered, strict=True)
        machine.unlink_shared_memory(os.getpid())  # every rank has mapped the files by now
        local_ranks = [rank for rank, other in enumerate(hosts) if other == host]
        self.local_world_size = len(local_ranks)
        if self.transport.name == "MPI" and gpu_count():
            select_gpu(local_ranks.index(self.worker.rank) % gpu_count())

        # The ranks of a replica must sample the same tokens, so their kernels must round alike.
        ops.set_isa(next(isa for isa in ops.available_isas() if isa in isas))

        on_same_cores = [rank for rank in local_ranks if cores_by_rank[rank] == cores]
        if divide_threads and "PADDLE_MOE_NUM_THREADS" not in os.environ:
            ops.set_num_threads(max(ops.get_num_threads() // len(on_same_cores), 1))
        threads = ops.get_num_threads()
        if threads == len(cores) // len(on_same_cores):  # pin only if the ranks fill the cores
            first = on_same_cores.index(self.worker.rank) * threads
            os.sched_setaffinity(0, cores[first : first + threads])
            ops.set_num_threads(threads)  # restarts the threads, so that they inherit the affinity

    def _leave(self) -> None:
        if os.getpid() == self._pid:
            self.worker.leave(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
            if self.coordinator:
                # MPI_Finalize holds the GIL while it waits for the ranks that need these messages.
                self.coordinator.finish_sending()
            self.transport.close()


def get_context(worker: Worker | None = None) -> DistributedContext:
    """Returns this process's context. The first call connects to the other ranks."""
    global _context
    _context = _context or DistributedContext(worker)
    return _context


def join(
    tensor_parallel_degree: int | None = None,
    data_parallel_degree: int | None = None,
    expert_parallel_degree: int | None = None,
    device: str | None = None,
) -> Ranks:
    """Joins the ranks that a launcher has started. All must call it with the same arguments.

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
    own_device = Device.named(device)
    if own_device.is_gpu:
        keep_common_variants(own_device, context.worker.all_gather_object)
    return Ranks(
        layout,
        context.worker.rank,
        context.group(layout.tensor_groups(), own_device),
        context.group(layout.data_groups(), own_device),
        context.worker.all_gather_object,
        context.local_world_size,
    )
