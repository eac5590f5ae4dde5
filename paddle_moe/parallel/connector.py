"""Connects groups of ranks, each through the fastest way that works for all of them."""

import os
import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial

from paddle_moe.ops.device import Device
from paddle_moe.ops.native import library
from paddle_moe.parallel import nccl, relay, shared_memory
from paddle_moe.parallel.group import ConnectedGroup, Group
from paddle_moe.parallel.transport import Communicator, Supervisor, Transport

Groups = tuple[range, ...]


class Connector:
    """A connection lasts as long as the process, and serves all later groups of the same ranks."""

    def __init__(self, transport: Transport, supervisor: Supervisor, host: Hashable) -> None:
        """Only ranks with equal values of `host` may share memory."""
        self._transport, self._supervisor, self._host = transport, supervisor, host
        self._communicators: dict[tuple[Groups, str], Communicator] = {}
        self._card = ""
        self._in_shared_memory = cache(self._connect_shared_memory)

    def group(self, groups: Sequence[range], device: Device) -> Group:
        """Returns this rank's group among `groups`. Every rank must call it with the same ones."""
        groups = tuple(groups)
        own = self._own(groups)
        if len(own) == 1:
            return Group(own)
        if device.is_gpu:
            self._card = self._card or str(device.handle.place)
            if self._card != str(device.handle.place):
                raise ValueError(
                    f"this rank has joined the others on {self._card}, and cannot change its card"
                )
        key = groups, str(device) if device.is_gpu else "cpu"
        if key not in self._communicators:
            self._communicators[key] = self._connect(groups, device)
        communicator = self._communicators[key]
        on_host = self._in_shared_memory(groups) if device.is_gpu else communicator
        share: Callable[[list[int]], list[list[int]]] = (
            partial(library.share_integers, on_host.number)
            if on_host
            else partial(self._share_through_supervisor, own)
        )
        index, counts = own.index(self._transport.rank), self._supervisor.collective_counts
        return ConnectedGroup(own, index, device, communicator, share, counts)

    def _own(self, groups: Groups) -> range:
        return next(group for group in groups if self._transport.rank in group)

    def _connect(self, groups: Groups, device: Device) -> Communicator:
        own, rank, supervisor = self._own(groups), self._transport.rank, self._supervisor
        if device.is_gpu:
            try:
                return nccl.connect(own, rank, device, supervisor)
            except nccl.UnavailableError as error:
                if rank == 0:
                    slower = "tensors pass between the cards through the host, which is much slower"
                    warnings.warn(f"{error}; {slower}", RuntimeWarning, stacklevel=2)
        elif communicator := self._in_shared_memory(groups):
            return communicator
        supervisor.all_gather_object(None)  # a transport would spin or time out on a late rank
        return relay.connect(self._transport, groups, own, device, supervisor)

    def _connect_shared_memory(self, groups: Groups) -> Communicator | None:
        host = None if os.environ.get("PADDLE_MOE_SHARED_MEMORY") == "0" else self._host
        hosts = self._supervisor.all_gather_object(host)
        if None in hosts or any(hosts[rank] != hosts[g[0]] for g in groups for rank in g):
            return None
        return shared_memory.connect(self._own(groups), self._transport.rank, self._supervisor)

    def _share_through_supervisor(self, own: range, values: list[int]) -> list[list[int]]:
        return self._supervisor.all_gather_object(values)[own.start : own.stop : own.step]
