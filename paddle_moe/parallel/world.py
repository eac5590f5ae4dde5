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
from paddle_moe.parallel.launch.channel import RankError, start_thread
from paddle_moe.parallel.launch.hub import Hub
from paddle_moe.parallel.launch.launcher import launcher
from paddle_moe.parallel.launch.member import Member
from paddle_moe.parallel.transport import Link, Transport

_world: "World | None" = None


def _open_transport() -> Transport:
    if launcher()[0] == "mpi":
        from paddle_moe.parallel.mpi_transport import MpiTransport

        return MpiTransport()
    from paddle_moe.parallel.paddle_transport import PaddleTransport

    return PaddleTransport()


def _meet(transport: Transport) -> tuple[Hub | None, Member]:
    """Rank 0 becomes the hub. It listens beyond loopback only if a rank is elsewhere."""
    networks = transport.share(processes.network_id())
    hub = None
    if transport.rank == 0:
        hub = Hub(transport.size, processes.LOOPBACK if len(set(networks)) == 1 else "")
    hosts, port, key = transport.share(hub and (processes.outer_addresses(), hub.port, hub.key))[0]
    if networks[transport.rank] == networks[0]:
        hosts = [processes.LOOPBACK]
    return hub, Member(transport.rank, transport.size, hosts, port, key, launched=True)


class World:
    def __init__(self, member: Member | None = None) -> None:
        """Without a member, it meets the other ranks of its launcher."""
        self.transport = _open_transport()
        self.hub, self.member = (None, member) if member else _meet(self.transport)
        self.is_led = False
        """Whether only rank 0 runs the user's program."""
        self._links: dict[tuple[range, ...], Link] = {}
        self._process = os.getpid()
        atexit.register(self._leave)
        self._share_out_host(divide_threads=member is None)

    def group(self, groups: Sequence[range], device: Device) -> Group:
        """This rank's among `groups`. Every rank must ask."""
        own = next(group for group in groups if self.member.rank in group)
        if len(own) == 1:
            return Group(own)
        key = tuple(groups)
        if key not in self._links:
            self.member.share(None)  # a transport would spin, or time out, for a late rank
            self._links[key] = self.transport.link(groups, self.member)
        return LinkedGroup(own, self.member, self._links[key], self.transport.place, device.place)

    def follow_rank_zero(self) -> bool:
        """Has rank 0 alone go on with the program: true there, and false once it has ended."""
        self.is_led = True
        if not self.hub:
            self.member.serve()
            return False
        atexit.register(self._dismiss, start_thread(self._serve_beside_program))
        return True

    def _serve_beside_program(self) -> None:
        with suppress(RankError):  # the program gets it from its call
            self.member.serve()

    def _dismiss(self, server: threading.Thread) -> None:
        if self.hub and os.getpid() == self._process:
            self.hub.dismiss()
            server.join()

    def _share_out_host(self, divide_threads: bool) -> None:
        machine, cores = processes.machine_id(), processes.cores_by_place()
        everyone = self.member.share((machine, cores, ops.get_isa()))
        processes.unlink_shared_memory(os.getpid())  # every rank has opened it by now
        here = [rank for rank, other in enumerate(everyone) if other[0] == machine]
        self.ranks_on_host = len(here)
        if self.transport.name == "MPI" and gpu_count():
            paddle.set_device(f"gpu:{here.index(self.member.rank) % gpu_count()}")

        # Ranks that sample the same token must round alike.
        used = {isa for _, _, isa in everyone}
        ops.set_isa(next(isa for isa in ops.available_isas() if isa in used))

        rivals = [rank for rank in here if everyone[rank][1] == cores]
        if divide_threads and "PADDLE_MOE_NUM_THREADS" not in os.environ:
            ops.set_num_threads(max(ops.get_num_threads() // len(rivals), 1))
        threads = ops.get_num_threads()
        if threads == len(cores) // len(rivals):  # bound only if the ranks fill the cores
            first = rivals.index(self.member.rank) * threads
            os.sched_setaffinity(0, cores[first : first + threads])
            ops.set_num_threads(threads)  # new threads, which inherit that

    def _leave(self) -> None:
        if os.getpid() == self._process:
            self.member.leave(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
            if (
                self.hub
            ):  # MPI's ending holds the GIL until the others have heard that all have left
                self.hub.finish_sending()
            self.transport.close()


def enter(member: Member | None = None) -> World:
    """The ranks that this process is among, which it meets at the first call."""
    global _world
    _world = _world or World(member)
    return _world
