"""What the adapters share: finding the tensors that make up one weight, and reading them."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from paddle_moe.checkpoint.stored import StoredTensor, as_matrix, quantized_tensor
from paddle_moe.config import CheckpointError, Config
from paddle_moe.ops.quantized_rows import Encoding, QuantizedRows

FLOATS = ("float16", "bfloat16", "float32")
INTEGER_LEVELS = {4: range(-8, 8), 8: range(-128, 128)}
WHOLE = 1 << 24
"""The side of a group or block that covers any matrix's rows or columns."""

Shape = tuple[int, ...]


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


class Parts:
    """The tensors of one weight. Their names are those of its codes, but for the ending."""

    def __init__(self, tensors: dict[str, StoredTensor], codes: StoredTensor, stem: str) -> None:
        self._tensors, self._stem = tensors, stem
        self.codes = codes
        self.name = f"{stem}weight" if stem.endswith(".") else stem
        self.taken = [codes.name]

    def find(self, ending: str) -> StoredTensor | None:
        return self._tensors.get(self._stem + ending)

    def take(self, ending: str, dtypes: Collection[str], *shapes: Shape) -> StoredTensor:
        """A required tensor. If shapes are given it must have one, and an error names the first."""
        if not (tensor := self.find(ending)):
            raise refuse(self.codes, f"lacks its {self._stem}{ending}")
        expect_dtype(tensor, dtypes)
        if shapes and tensor.shape not in shapes:
            tensor.expect_shape(shapes[0])
        self.ignore(ending)
        return tensor

    def ignore(self, ending: str) -> None:
        self.taken.append(self._stem + ending)

    def codes_shape(self, *dtypes: str, axes: int = 2) -> Shape:
        """The shape of codes that take `axes` axes for a matrix, and one more for a stack."""
        expect_dtype(self.codes, dtypes)
        shape = self.codes.shape
        if len(shape) not in (axes, axes + 1) or 0 in shape:
            raise refuse(self.codes, f"has shape {list(shape)}, which is not that of a matrix")
        return shape

    def joined(
        self,
        shape: Shape,
        encoding: Encoding,
        read_rows: Callable[[range], QuantizedRows],
        read_groups: Callable[[], np.ndarray] | None = None,
    ) -> StoredTensor:
        return quantized_tensor(self.name, self.codes.path, shape, encoding, read_rows, read_groups)


@dataclass(frozen=True)
class Method:
    """How one tool stores quantised weights."""

    typical_encoding: Encoding
    """That of most weights, as far as config.json tells."""
    stem: Callable[[StoredTensor], str | None]
    """If a tensor holds a weight's codes, the start that its name shares with the other parts'."""
    join: Callable[[Parts], StoredTensor]
    only_experts: bool = False
    """Whether the tool leaves all but the routed experts as floats."""
    is_excluded: Callable[[str], bool] | None = None
    """Whether config.json says that a module is floats."""
    listed_encodings: Mapping[str, Encoding] = field(default_factory=dict)
    """The modules for which config.json names an encoding."""

    def expected_encoding(self, spellings: Collection[str]) -> Encoding | None:
        """What config.json tells of a module that has one of these names. None means floats."""
        if self.is_excluded and any(map(self.is_excluded, spellings)):
            return None
        listed = (self.listed_encodings.get(name) for name in spellings)
        return next(filter(None, listed), self.typical_encoding)

    def attach(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Replaces the parts of each quantised weight with one tensor, where its codes were."""
        joined, taken = {}, set()
        for name, tensor in tensors.items():
            if name not in taken and not tensor.encoding and (stem := self.stem(tensor)):
                parts = Parts(tensors, tensor, stem)
                if parts.name != name and parts.name in tensors:
                    raise refuse(tensor, f"and {parts.name} are the same weight")
                joined[name] = self.join(parts)
                taken.update(parts.taken)
        kept = (name for name in tensors if name in joined or name not in taken)
        return {
            (joined[name].name if name in joined else name): joined.get(name, tensors[name])
            for name in kept
        }


def stem_before(ending: str, tensor: StoredTensor) -> str | None:
    return tensor.name.removesuffix(ending) if tensor.name.endswith(ending) else None


def refuse(tensor: StoredTensor, reason: str) -> CheckpointError:
    return CheckpointError(f"{tensor.path}: {tensor.name} {reason}")


def expect_dtype(tensor: StoredTensor, dtypes: Collection[str]) -> None:
    if tensor.dtype not in dtypes:
        raise refuse(tensor, f"is {tensor.dtype}, but must be {' or '.join(dtypes)}")


def read_bits(settings: Config, key: str, supported: Iterable[int] = INTEGER_LEVELS) -> int:
    if (bits := settings.count(key)) not in supported:
        choices = ", ".join(map(str, supported))
        raise settings.refuse(key, f"{bits} is not supported (supported: {choices})")
    return bits


def read_group_size(settings: Config, key: str) -> int:
    return WHOLE if settings.get(key, -1) == -1 else settings.count(key)


def read_block_size(settings: Config, key: str) -> tuple[int, int]:
    block = settings.sequence(key)
    if len(block) != 2 or not all(type(side) is int and 0 < side < WHOLE for side in block):
        raise settings.refuse(key, f"must be two positive integers, got {block}")
    return block[0], block[1]


def read_span(tensor: StoredTensor, rows: range, width: int) -> np.ndarray:
    """Rows of the tensor's elements laid out `width` to a row, whatever its own shape."""
    own_width = as_matrix(tensor.shape)[1]
    first, skipped = divmod(rows.start * width, own_width)
    block = tensor.read_block(
        range(first, ceil_div(rows.stop * width, own_width)), range(own_width)
    )
    return block.ravel()[skipped : skipped + len(rows) * width].reshape(len(rows), width)


def read_whole(tensor: StoredTensor) -> np.ndarray:
    return read_span(tensor, range(1), math.prod(tensor.shape))[0]


def read_in_sections(
    rows: range, size: int, read: Callable[[int, range], np.ndarray]
) -> np.ndarray:
    """Reads rows that are numbered through sections of `size`, such as a stack's matrices. `read`
    takes a section's index and rows of its own."""
    blocks = []
    for index in range(rows.start // size, ceil_div(rows.stop, size)):
        first = index * size
        blocks.append(read(index, range(max(rows.start - first, 0), min(rows.stop - first, size))))
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


def unpack_along_rows(packed: np.ndarray, bits: int) -> np.ndarray:
    """One code in each byte, from rows of bytes or words that hold their codes low bits first."""
    codes = np.ascontiguousarray(packed).view(np.uint8)
    if bits == 8:
        return codes
    pairs = codes.astype(np.uint16)
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def unpack_across_rows(
    read_words: Callable[[range], np.ndarray], rows: range, shifts: Collection[int]
) -> np.ndarray:
    """The codes of `rows`, where a 32-bit word holds one of each of `len(shifts)` rows in turn."""
    count = len(shifts)
    first, skipped = divmod(rows.start, count)
    words = read_words(range(first, ceil_div(rows.stop, count)))
    codes = np.empty((len(words), count, words.shape[1]), np.uint8)
    for place, shift in enumerate(shifts):
        codes[:, place] = words >> shift
    codes &= (1 << 32 // count) - 1
    return codes.reshape(-1, words.shape[1])[skipped : skipped + len(rows)]


def as_levels(codes: np.ndarray, bits: int) -> np.ndarray:
    """The int8 levels of integer codes."""
    return (codes - np.uint8(1 << bits - 1)).view(np.int8)


def take_groups(
    parts: Parts, ending: str, shape: Shape, group: int
) -> Callable[[], np.ndarray] | None:
    """A reader of each column's group, or None if the groups are runs of columns after all."""
    *stack, _, inputs = shape
    index = parts.take(ending, ("int32", "int64"), (inputs,), (*stack, inputs))
    groups, count = read_whole(index).reshape(-1, inputs), ceil_div(inputs, group)
    # compressed-tensors fills an index that it never used with -1.
    if (groups == np.arange(inputs, dtype=np.int32) // group).all() or (groups == -1).all():
        return None
    if groups.min() < 0 or groups.max() >= count:
        raise refuse(index, f"must hold groups from 0 to {count - 1}")
    if (groups != groups[0]).any():
        raise refuse(index, "has an order for each matrix of a stack, which is not supported")
    # It is read again, because the indices of all experts could take a gigabyte.
    return lambda: read_span(index, range(1), inputs)[0]
