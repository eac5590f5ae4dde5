"""A rank's position in a layout, and its process groups."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from paddle_moe.ops.device import Device
from paddle_moe.parallel.group import Group, NeverCopied
from paddle_moe.parallel.layout import Layout


@dataclass(frozen=True)
class Ranks(NeverCopied):
    """The parallel state of this process. The default is a single rank."""

    layout: Layout = field(default_factory=Layout)
    rank: int = 0
    tensor: Group = field(default_factory=Group)
    """The tensor-parallel group: the ranks of this replica, which all have the same tokens."""
    data: Group = field(default_factory=Group)
    """The data-parallel group: one rank of each replica. Tokens are dispatched within it."""
    all_gather_object: Callable[[Any], list[Any]] = lambda value: [value]
    """Takes this rank's picklable value, and returns the values of all ranks."""
    local_world_size: int = 1
    """The number of ranks on this host."""

    @classmethod
    def unconnected(cls, layout: Layout) -> "Ranks":
        """Returns a rank 0 that cannot communicate, for working out the sizes of shards."""
        return cls(layout, 0, Group(layout.tensor_groups()[0]), Group(layout.data_groups()[0]))

    def free_memory(self, device: Device) -> int:
        """Returns this rank's part of the free memory. Every rank must call it."""
        # The two barriers make every rank measure before any rank allocates.
        self.all_gather_object(None)
        free = device.free_memory() // (1 if device.is_gpu else self.local_world_size)
        self.all_gather_object(None)
        return free
