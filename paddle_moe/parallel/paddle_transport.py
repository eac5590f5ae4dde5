"""The transport of `paddle.distributed`, of which only gloo carries tensors."""

from collections.abc import Sequence
from itertools import accumulate, combinations
from typing import Any

import numpy as np

from paddle_moe.ops.memory import from_numpy
from paddle_moe.ops.native import paddle
from paddle_moe.parallel.network import LOOPBACK, confine_to_loopback, free_port
from paddle_moe.parallel.transport import Link, Supervisor

distributed = paddle.distributed
# Our gloo groups are numbered from here, above the ids of Paddle's own groups.
_FIRST_GLOO_GROUP = 1 << 20


class _GlooLink:
    def __init__(self, group: Any, pairs: dict[int, Any]) -> None:
        """`pairs` maps each other rank's index to the two-rank process group shared with it."""
        self._group, self._pairs = group, pairs

    def all_reduce(self, floats: np.ndarray) -> None:
        self._group.all_reduce(from_numpy(floats), paddle.base.core.ReduceOp.SUM, True)

    def all_gather(self, data: np.ndarray, out: np.ndarray) -> None:
        self._group.all_gather_into_tensor(from_numpy(out), from_numpy(data), True)

    def all_to_all(
        self, data: np.ndarray, sent: Sequence[int], out: np.ndarray, received: Sequence[int]
    ) -> None:
        """Paddle's gloo has no all-to-all, so the ranks send and receive in pairs. Each pair needs
        its own process group, as a group tags all its sends and receives from one counter."""
        size, own = self._group.size(), self._group.rank()
        send_at, receive_at = ([0, *accumulate(counts)] for counts in (sent, received))
        for round_ in range(size):
            other = (round_ - own) % size
            outgoing = data[send_at[other] : send_at[other + 1]]
            incoming = out[receive_at[other] : receive_at[other + 1]]
            if other == own:
                incoming[:] = outgoing
                continue
            steps = [(self._pairs[other].send, outgoing), (self._pairs[other].recv, incoming)]
            for transfer, part in steps if own < other else reversed(steps):
                if part.size:
                    transfer(from_numpy(part), int(own < other), True)


class PaddleTransport:
    name = "gloo"

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._gloo_groups: dict[tuple[int, ...], Any] = {}

    def all_gather_object(self, value: Any) -> list[Any]:
        # Ranks that we spawn never get here, and so do without Paddle's own communicator.
        if not distributed.is_initialized():
            distributed.init_parallel_env()
        values: list[Any] = []
        distributed.all_gather_object(values, value)
        return values

    def new_link(self, groups: Sequence[range], supervisor: Supervisor) -> Link:
        own = next(tuple(group) for group in groups if self.rank in group)
        wanted = [ranks for group in groups for ranks in (tuple(group), *combinations(group, 2))]
        missing = [ranks for ranks in dict.fromkeys(wanted) if ranks not in self._gloo_groups]
        self._open_gloo(missing, supervisor)
        pairs = {
            index: self._gloo_groups[min(other, self.rank), max(other, self.rank)]
            for index, other in enumerate(own)
            if other != self.rank
        }
        return _GlooLink(self._gloo_groups[own], pairs)

    def _open_gloo(self, groups: list[tuple[int, ...]], supervisor: Supervisor) -> None:
        """Gives each group its own TCPStore, on its first rank. With `new_group`, all gloo groups
        use the same keys of one store, so a rank could read an earlier group's address."""
        core, hosted = paddle.base.core, {}
        host = distributed.ParallelEnv().current_endpoint.rpartition(":")[0]
        for ranks in groups:
            if ranks[0] == self.rank:
                port = free_port()
                hosted[ranks] = port, core.TCPStore(host, port, True, 0)
                if host == LOOPBACK:
                    confine_to_loopback(port)
        addresses = supervisor.all_gather_object(
            {ranks: (host, port) for ranks, (port, _) in hosted.items()}
        )
        for ranks in groups:
            number, self._gloo_groups[ranks] = _FIRST_GLOO_GROUP + len(self._gloo_groups), None
            if self.rank in ranks:
                address = addresses[ranks[0]][ranks]
                store = hosted[ranks][1] if ranks in hosted else core.TCPStore(*address, False, 0)
                self._gloo_groups[ranks] = core.ProcessGroupGloo.create(
                    store, ranks.index(self.rank), len(ranks), number
                )

    def close(self) -> None:
        pass
