"""The transport of `paddle.distributed`: NCCL on NVIDIA, RCCL on DCU and gloo on CPU."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, combinations
from typing import Any

from paddle_moe.ops.native import paddle
from paddle_moe.parallel.network import LOOPBACK, confine_to_loopback, free_port
from paddle_moe.parallel.transport import Communicator, Supervisor

distributed = paddle.distributed
# Our gloo groups are numbered from here, above the ids of Paddle's own groups.
_FIRST_GLOO_GROUP = 1 << 20


class _NcclCommunicator:
    """Runs collectives on the compute stream, so that the host never waits for them."""

    def __init__(self, group: Any) -> None:
        self._options = {"group": group, "use_calc_stream": True}

    def bind_all_reduce(self, x: paddle.Tensor) -> Callable[[], object]:
        return partial(distributed.stream.all_reduce, x, **self._options)

    def all_gather(self, x: paddle.Tensor, out: paddle.Tensor) -> None:
        distributed.stream.all_gather(out, x, **self._options)

    def all_to_all(
        self, rows: paddle.Tensor, sent: Sequence[int], out: paddle.Tensor, received: Sequence[int]
    ) -> None:
        distributed.stream.alltoall_single(out, rows, list(received), list(sent), **self._options)


class _GlooCommunicator:
    def __init__(self, group: Any, pairs: dict[int, Any]) -> None:
        """`pairs` maps each other rank's index to the two-rank process group shared with it."""
        self._group, self._pairs = group, pairs

    def bind_all_reduce(self, x: paddle.Tensor) -> Callable[[], object]:
        return partial(self._group.all_reduce, x, paddle.base.core.ReduceOp.SUM, True)

    def all_gather(self, x: paddle.Tensor, out: paddle.Tensor) -> None:
        self._group.all_gather_into_tensor(out, x, True)

    def all_to_all(
        self, rows: paddle.Tensor, sent: Sequence[int], out: paddle.Tensor, received: Sequence[int]
    ) -> None:
        """Paddle's gloo has no all-to-all, so the ranks send and receive in pairs. Each pair needs
        its own process group, as a group tags all its sends and receives from one counter."""
        size, own = self._group.size(), self._group.rank()
        send_at, receive_at = ([0, *accumulate(counts)] for counts in (sent, received))
        for round_ in range(size):
            other = (round_ - own) % size
            outgoing = rows[send_at[other] : send_at[other + 1]] if sent[other] else None
            incoming = out[receive_at[other] : receive_at[other + 1]] if received[other] else None
            if other == own:
                if outgoing is not None:
                    out[receive_at[own] : receive_at[own + 1]] = outgoing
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
        self._on_gpu = distributed.get_backend().lower() != "gloo"
        self._gloo_groups: dict[tuple[int, ...], Any] = {}
        self.name, self.place = "gloo", paddle.CPUPlace()
        if self._on_gpu:
            self.name = "RCCL" if paddle.is_compiled_with_rocm() else "NCCL"
            self.place = paddle.CUDAPlace(distributed.ParallelEnv().device_id)

    def all_gather_object(self, value: Any) -> list[Any]:
        values: list[Any] = []
        distributed.all_gather_object(values, value)
        return values

    def new_communicator(self, groups: Sequence[range], supervisor: Supervisor) -> Communicator:
        index, own = next((i, tuple(group)) for i, group in enumerate(groups) if self.rank in group)
        if self._on_gpu:
            process_groups = [distributed.new_group(list(group)) for group in groups]
            return _NcclCommunicator(process_groups[index])
        wanted = [ranks for group in groups for ranks in (tuple(group), *combinations(group, 2))]
        missing = [ranks for ranks in dict.fromkeys(wanted) if ranks not in self._gloo_groups]
        self._open_gloo(missing, supervisor)
        pairs = {
            index: self._gloo_groups[min(other, self.rank), max(other, self.rank)]
            for index, other in enumerate(own)
            if other != self.rank
        }
        return _GlooCommunicator(self._gloo_groups[own], pairs)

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
