"""The interface between the mixers and the engine: each layer's cache spec, and a step's plan."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from paddle_moe.ops.native import paddle


class CacheKind(NamedTuple):
    """How long a layer needs a token's state. Layers of one kind share a block table."""

    sliding_window: int | None = None
    recurrent: bool = False


# A recurrent layer has one state for all of a sequence's tokens, in a slot instead of blocks.
RECURRENT = CacheKind(recurrent=True)
NO_SLOT = -1
# One sequence needs a slot of its own, and one for the snapshot that it starts from.
MIN_STATE_SLOTS = 2


class CacheSpec(NamedTuple):
    kind: CacheKind
    shapes: Sequence[tuple[int, ...]]
    """A token's (heads, head_dim) in the key cache, and then in the value cache if there is one.
    In sparse MLA the second is the indexer's keys. A layer that reads another's cache has none.
    For a recurrent layer, they are the shapes of one slot's float32 tensors."""


# A layer's cache: one tensor for each of its `CacheSpec.shapes`.
LayerCache = Sequence[paddle.Tensor]


class StepPart(NamedTuple):
    """Some of a step's sequences. The others keep their places in the plan, with no queries."""

    rows: paddle.Tensor | None
    """Its rows of the step, or None for all."""
    part_rows: paddle.Tensor | None
    """For each row of the step, its row of this part, or a larger number if it has none."""
    query_starts: paddle.Tensor
    expanded_blocks: int
    """The cache blocks that MLA expands for it, or 0 for the absorbed form."""


class StateSlots(NamedTuple):
    read: paddle.Tensor
    """For each sequence, the slot that it starts the step from, or `NO_SLOT` for zeros."""
    write: paddle.Tensor
    """For each token, the slot that gets the state after it, or `NO_SLOT`."""


class Selection:
    """The keys that a step's latest indexer selected, which later layers may reuse."""

    keys: paddle.Tensor


class StepPlan(NamedTuple):
    """One step's sequences, packed end to end. It is made once and read by every layer."""

    token_ids: paddle.Tensor
    positions: paddle.Tensor
    query_starts: paddle.Tensor
    lengths: paddle.Tensor
    """Each sequence's length after this step, cached tokens included."""
    block_tables: Mapping[CacheKind, paddle.Tensor]
    logit_rows: paddle.Tensor | None
    """The rows that get logits, or None for all."""
    latent_parts: Sequence[StepPart] = ()
    """How MLA layers divide a step with a long prefill. Without parts they absorb all of it."""
    real_tokens: paddle.Tensor | None = None
    """How many tokens come before the padding, if all replicas pad this step to one size."""
    state_slots: StateSlots | None = None
    """Given if the model has recurrent layers."""
    selection: Selection | None = None
    """Whoever runs the layers adds an empty one."""
    logit_starts: paddle.Tensor | None = None
    """`query_starts` among the `logit_rows`, which end their sequences. Given with them if the
    last mixers only read caches."""
