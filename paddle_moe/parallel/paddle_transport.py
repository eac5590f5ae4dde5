"""`paddle.distributed`: NCCL on NVIDIA, RCCL on DCU and gloo on CPU."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, combinations
from typing import Any

from paddle_moe.ops.native import paddle
from paddle_moe.parallel.launch.processes import LOOPBACK, confine_to_loopback, free_port
from paddle_moe.parallel.launch.worker import Worker

distributed = paddle.distributed


# Above the numbers that Paddle gives to its own groups.
_FIRST_GLOO_GROUP = 1 << 20


class _CardLink:
    """The collectives run on the stream of the kernels, so nothing waits on the host."""

    def __init__(self, group: Any) -> None:
        self._options = {"group": group, "use_calc_stream": True}

    def summing(self, x: paddle.Tensor) -> Callable[[], object]:
        return partial(distributed.stream.all_reduce, x, **self._options)

    def all_gather(self, x: paddle.Tensor, out: paddle.Tensor) -> None:
        distributed.stream.all_gather(out, x, **self._options)

    def all_to_all(
        self, rows: paddle.Tensor, sent: Sequence[int], out: paddle.Tensor, received: Sequence[int]
    ) -> None:
        distributed.stream.alltoall_single(out, rows, list(received), list(sent), **self._options)


class _GlooLink:
    def __init__(self, whole: Any, pairs: dict[int, Any]) -> None:
        """Process groups: that of all the ranks, and one with each other rank, by its index."""
        self._whole, self._pairs = whole, pairs

    def summing(self, x: paddle.Tensor) -> Callable[[], object]:
        return partial(self._whole.all_reduce, x, paddle.base.core.ReduceOp.SUM, True)

    def all_gather(self, x: paddle.Tensor, out: paddle.Tensor) -> None:
        self._whole.all_gather_into_tensor(out, x, True)

    def all_to_all(
        self, rows: paddle.Tensor, sent: Sequence[int], out: paddle.Tensor, received: Sequence[int]
    ) -> None:
        """gloo has none, so ranks meet in pairs. Each pair has a group, as a group numbers its
        sends and receives together."""
        size, own = self._whole.size(), self._whole.rank()
        starts, places = ([0, *accumulate(counts)] for counts in (sent, received))
        for turn in range(size):
            other = (turn - own) % size
            outgoing = rows[starts[other] : starts[other + 1]] if sent[other] else None
            incoming = out[places[other] : places[other + 1]] if received[other] else None
            if other == own:
                if outgoing is not None:
                    out[places[own] : places[own + 1]] = outgoing
                continue
            steps = [(self._pairs[other].send, outgoing), (self._pairs[other].recv, incoming)]
            for transfer, part in steps if own < other else reversed(steps):
                if part is not None:
                    transfer(part, int(own < other), True)


class PaddleTransport:
    def __init__(self) -> None:
        if not distributed.is_initialized():
            distributed.init_parallel_env()
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self._on_cards = distributed.get_backend().lower() != "gloo"
        self._gloo_groups: dict[tuple[int, ...], Any] = {}
        self.name, self.place = "gloo", paddle.CPUPlace()
        if self._on_cards:
            self.name = "RCCL" if paddle.is_compiled_with_rocm() else "NCCL"
            self.place = paddle.CUDAPlace(distributed.ParallelEnv().device_id)

    def all_gather_object(self, value: Any) -> list[Any]:
        values: list[Any] = []
        distributed.all_gather_object(values, value)
        return values

    def link(self, groups: Sequence[range], worker: Worker) -> _CardLink | _GlooLink:
        index, own = next((i, tuple(group)) for i, group in enumerate(groups) if self.rank in group)
        if self._on_cards:
            return _CardLink([distributed.new_group(list(group)) for group in groups][index])
        wanted = [ranks for group in groups for ranks in (tuple(group), *combinations(group, 2))]
        self._open_gloo([r for r in dict.fromkeys(wanted) if r not in self._gloo_groups], worker)
        pairs = {
            index: self._gloo_groups[min(other, self.rank), max(other, self.rank)]
            for index, other in enumerate(own)
            if other != self.rank
        }
        return _GlooLink(self._gloo_groups[own], pairs)

    def _open_gloo(self, groups: list[tuple[int, ...]], worker: Worker) -> None:
        """Each gets a store of its own, on its first rank. `new_group` has all gloo groups meet
        under the same keys of one store, where a rank can read an earlier group's address."""
        core, hosted = paddle.base.core, {}
        host = distributed.ParallelEnv().current_endpoint.rpartition(":")[0]
        for ranks in groups:
            if ranks[0] == self.rank:
                port = free_port()
                hosted[ranks] = port, core.TCPStore(host, port, True, 0)
                if host == LOOPBACK:
                    confine_to_loopback(port)
        addresses = worker.all_gather_object(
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
