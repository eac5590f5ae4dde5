"""A rank's place in a layout."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from paddle_moe.ops.device import Device
from paddle_moe.parallel.group import Group
from paddle_moe.parallel.layout import Layout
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
    all_gather_object: Callable[[Any], list[Any]] = lambda value: [value]
    """Gives every rank's value."""
    local_world_size: int = 1

    @classmethod
    def unconnected(cls, layout: Layout) -> "Ranks":
        """Rank 0 with no connection to the others, for working out sizes."""
        return cls(layout, 0, Group(layout.tensor_groups()[0]), Group(layout.data_groups()[0]))

    def free_memory(self, device: Device) -> int:
        """This rank's part. All ranks look at the same time, before any has taken its own."""
        self.all_gather_object(None)
        free = device.free_memory() // (1 if device.is_gpu else self.local_world_size)
        self.all_gather_object(None)
        return free
