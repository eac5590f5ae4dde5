"""A rank's place in a layout."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from paddle_moe.ops.device import Device
from paddle_moe.parallel import world
from paddle_moe.parallel.group import Group
from paddle_moe.parallel.launch.launcher import launcher
from paddle_moe.parallel.layout import Layout, choose_layout, rank_count
from paddle_moe.parallel.shared import SharedByCopies


@dataclass(frozen=True)
class Ranks(SharedByCopies):
    """By default, one rank alone."""

    layout: Layout = field(default_factory=Layout)
    rank: int = 0
    tensor: Group = field(default_factory=Group)
    """The ranks of this one's replica. They have the same tokens."""
    data: Group = field(default_factory=Group)
    """One rank of each replica. Tokens travel among these."""
    share: Callable[[Any], list[Any]] = lambda value: [value]
    """Gives every rank's value."""
    on_host: int = 1

    @classmethod
    def first_of(cls, layout: Layout) -> "Ranks":
        """Rank 0 with no connection to the others, for working out sizes."""
        return cls(layout, 0, Group(layout.tensor_groups()[0]), Group(layout.data_groups()[0]))

    def free_memory(self, device: Device) -> int:
        """This rank's part. All ranks look at the same time, before any has taken its own."""
        self.share(None)
        free = device.free_memory() // (1 if device.is_gpu else self.on_host)
        self.share(None)
        return free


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
    launched = launcher()[1]
    size = rank_count(*degrees, launched)
    layout = choose_layout(size, *degrees)
    if size == 1:
        return Ranks()
    if launched == 1:
        raise ValueError(
            f"{layout} needs {size} ranks: start the program with `mpiexec -n {size}` "
            "or `python -m paddle.distributed.launch`"
        )
    everyone = world.enter()
    here = Device.named(device)
    return Ranks(
        layout,
        everyone.member.rank,
        everyone.group(layout.tensor_groups(), here),
        everyone.group(layout.data_groups(), here),
        everyone.member.share,
        everyone.ranks_on_host,
    )
