"""Which rank holds what. Integers only."""

from dataclasses import dataclass
from itertools import pairwise

# The kernels' panels, and the blocks of the quantised formats, are this many channels wide.
CHANNEL_BLOCK = 64
_LAYOUTS_NAMED = 3


def split(count: int, parts: int, unit: int = 1) -> list[range]:
    """Runs that differ by at most a unit. A unit that would leave a part empty is not kept to."""
    if count < unit * parts:
        unit = 1
    units = -(-count // unit)
    edges = [min(count, unit * -(-units * part // parts)) for part in range(parts + 1)]
    return [range(*pair) for pair in pairwise(edges)]


def split_heads(heads: int, kv_heads: int, parts: int) -> list[tuple[range, range]]:
    """Each part's query heads and KV heads. KV heads that are fewer than the parts are repeated."""
    ratio = heads // kv_heads
    if kv_heads >= parts:
        return [(range(kv.start * ratio, kv.stop * ratio), kv) for kv in split(kv_heads, parts)]
    return [
        (range(kv * ratio + own.start, kv * ratio + own.stop), range(kv, kv + 1))
        for kv, holders in enumerate(split(parts, kv_heads))
        for own in split(ratio, len(holders))
    ]


@dataclass(frozen=True)
class Layout:
    """`data` replicas of `tensor` neighbouring ranks each. Over the same ranks, the experts are
    divided `expert` ways, and each is sharded over `expert_shards` neighbours."""

    tensor: int = 1
    data: int = 1
    expert: int = 1

    @property
    def size(self) -> int:
        return self.tensor * self.data

    @property
    def expert_shards(self) -> int:
        return self.size // self.expert

    def tensor_groups(self) -> list[range]:
        return split(self.size, self.data)

    def data_groups(self) -> list[range]:
        """The ranks that have the same place in each replica."""
        return [range(place, self.size, self.tensor) for place in range(self.tensor)]

    def experts(self, rank: int, count: int) -> range:
        return split(count, self.expert)[rank // self.expert_shards]

    def expert_channels(self, rank: int, width: int) -> range:
        return split(width, self.expert_shards, CHANNEL_BLOCK)[rank % self.expert_shards]

    def __str__(self) -> str:
        return (
            f"tensor_parallel_degree={self.tensor} data_parallel_degree={self.data} "
            f"expert_parallel_degree={self.expert}"
        )


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(number, 0, -1) if number % divisor == 0]


def rank_count(tensor: int | None, data: int | None, expert: int | None, launched: int) -> int:
    """The ranks that the degrees ask for, given how many a launcher has started."""
    if launched > 1 and (tensor, data) != (1, 1):
        return launched
    return (tensor or 1) * (data or 1) if tensor or data else expert or 1


def choose_layout(
    size: int, tensor: int | None, data: int | None, expert: int | None, heads: int | None = None
) -> Layout:
    """Fills in the degrees that are not given, or refuses, naming layouts that work."""
    tensor = tensor or max(size // (data or 1), 1)
    layout = Layout(tensor, data or max(size // tensor, 1), expert or size)
    if layout.size != size:
        reason = f"it takes {layout.size} ranks, and the launcher has started {size}"
    elif size % layout.expert:
        reason = f"expert_parallel_degree must divide the {size} ranks"
    elif heads and tensor > heads:
        reason = f"each tensor-parallel rank needs one of the model's {heads} attention heads"
    else:
        return layout
    possible = [
        Layout(ranks, size // ranks, ways)
        for ranks in _divisors(size)
        if ranks <= (heads or size)
        for ways in _divisors(size)
    ]
    possible.sort(key=lambda other: (other.tensor != tensor) + (other.expert != layout.expert))
    raise ValueError(
        f"{layout} cannot work: {reason}. "
        f"These can: {'; '.join(map(str, possible[:_LAYOUTS_NAMED]))}"
    )
