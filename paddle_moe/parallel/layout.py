"""Which heads, experts and channels each rank holds. This is arithmetic only, with no tensors."""

from dataclasses import dataclass
from itertools import pairwise

# The kernels' panels, and the blocks of the quantised formats, are this many channels wide.
CHANNEL_BLOCK = 64
_MAX_SUGGESTIONS = 3


def split(count: int, parts: int, unit: int = 1) -> list[range]:
    """Splits range(count) evenly, at multiples of `unit` unless that would leave a part empty."""
    if count < unit * parts:
        unit = 1
    units = -(-count // unit)
    edges = [min(count, unit * -(-units * part // parts)) for part in range(parts + 1)]
    return [range(*pair) for pair in pairwise(edges)]


def split_heads(heads: int, kv_heads: int, parts: int) -> list[tuple[range, range]]:
    """Returns each part's query heads and KV heads. Parts may have to share a KV head."""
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
    """The parallel degrees: `data` replicas of `tensor` adjacent ranks. Over all those ranks the
    experts form `expert` sets, and each expert is sharded over `expert_shards` adjacent ranks."""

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
        """Each group has the ranks of one tensor-parallel index, one from each replica."""
        return [range(index, self.size, self.tensor) for index in range(self.tensor)]

    def experts(self, rank: int, count: int) -> range:
        return split(count, self.expert)[rank // self.expert_shards]

    def expert_channels(self, rank: int, width: int) -> range:
        return split(width, self.expert_shards, CHANNEL_BLOCK)[rank % self.expert_shards]

    def __str__(self) -> str:
        return (
            f"tensor_parallel_degree={self.tensor} data_parallel_degree={self.data} "
            f"expert_parallel_degree={self.expert}"
        )


def divisors(number: int) -> list[int]:
    """Returns the divisors from the largest to the smallest."""
    return [divisor for divisor in range(number, 0, -1) if number % divisor == 0]


def rank_count(tensor: int | None, data: int | None, expert: int | None, launched: int) -> int:
    """Returns how many ranks the degrees ask for, when a launcher has started `launched`."""
    if launched > 1 and (tensor, data) != (1, 1):
        return launched
    return (tensor or 1) * (data or 1) if tensor or data else expert or 1


def choose_layout(
    size: int, tensor: int | None, data: int | None, expert: int | None, heads: int | None = None
) -> Layout:
    """Fills in the degrees that are None. An impossible layout raises, with suggestions."""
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
        for ranks in divisors(size)
        if ranks <= (heads or size)
        for ways in divisors(size)
    ]
    possible.sort(key=lambda other: (other.tensor != tensor) + (other.expert != layout.expert))
    raise ValueError(
        f"{layout} cannot work: {reason}. "
        f"These can: {'; '.join(map(str, possible[:_MAX_SUGGESTIONS]))}"
    )
