"""What the other files of this package describe: our work, and PyTorch's ways to do the same."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import torch

T = TypeVar("T")
# It takes the index of a call. Successive calls use different inputs, to miss the L2 cache.
Work = Callable[[int], torch.Tensor]

MAX_CALLS = 16
_BYTES_PAST_L2 = 256 << 20


class Comparison(NamedTuple):
    ours: Work
    baselines: Mapping[str, Work]
    """These must give our result."""
    bytes_read: float
    operations: float = 0
    other_baselines: Mapping[str, Work] = {}
    """These are only timed, as they have their own rounding, layout or random numbers."""
    elementwise: bool = True
    """False if rounding can change a routing, so that only a result's rows can be compared."""


class Workload(NamedTuple):
    model: str
    name: str
    build: Callable[[], Comparison]
    goal: str = ""
    """The name of the target in goals.py that it counts towards."""
    relative_to: str = ""
    """The name of the model's workload that does the same with 16-bit weights."""


def copies(device: str, size: float, make: Callable[[], T]) -> Callable[[int], T]:
    """Makes inputs of `size` bytes until they overflow the L2 cache, and cycles through them."""
    count = min(math.ceil(_BYTES_PAST_L2 / size), MAX_CALLS) if device == "cuda" else 1
    made = [make() for _ in range(count)]
    return lambda call: made[call % count]


def normal(device: str, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device=device)


def arange(device: str, count: int) -> torch.Tensor:
    return torch.arange(count, dtype=torch.int32, device=device)
