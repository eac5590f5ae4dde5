"""Sizes and allocates the KV cache and the recurrent state, with a manager for each kind."""

import itertools
import math
from collections import Counter
from typing import cast

import numpy as np

from paddle_moe import host, ops
from paddle_moe.decoder.plan import MIN_STATE_SLOTS, RECURRENT, CacheKind, CacheSpec
from paddle_moe.decoder.stack import Decoder
from paddle_moe.engine.block_manager import BlockManager
from paddle_moe.engine.block_pool import BlockPool
from paddle_moe.engine.options import Options
from paddle_moe.engine.requests import MAX_LOGITS_CHUNK
from paddle_moe.engine.scheduler import Manager
from paddle_moe.engine.sequence import Chunk
from paddle_moe.engine.speculation import MAX_ROWS_WITH_DRAFTS
from paddle_moe.engine.state_manager import StateManager
from paddle_moe.formats import KV_CACHE_TYPES, cache_row_width

BLOCK_SIZE = ops.CACHE_BLOCK_TOKENS
# On CPU, the prefix cache keeps at most this much that no request is using.
_IDLE_BYTES = 1 << 30
# The same for snapshots of recurrent state. That is two for each of 32 chats with Qwen3.5-35B.
_IDLE_SNAPSHOT_BYTES = 4 << 30
_MIN_SNAPSHOTS, _MAX_SNAPSHOTS = 4, 1024
# The cache's share of a GPU's free memory. The rest is for fragmentation and for CUDA graphs.
_GPU_MEMORY_FRACTION = 0.9
# What one GPU op takes beside its activations, mostly to dequantise a matrix for the vendor's GEMM.
_MAX_WORKSPACE_BYTES = 650 << 20
# A default cache holds at least this many tokens, or the whole context if that is shorter.
_MIN_TOKENS = 4096
# On CPU, the free memory is checked again whenever the cache has grown by this much.
_GROWTH_BYTES = 64 << 20


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def _activation_bytes(decoder: Decoder, options: Options, max_length: int, step_tokens: int) -> int:
    """An upper bound on a step's buffers, as if every activation were float32."""
    # A mixer and a feed-forward each have buffers, which the next layer reuses.
    widest = max(each.module.floats_per_token for each in decoder.sublayers)
    widest_mixer = max(mixer.floats_per_token for mixer in decoder.mixers)
    width = 5 * decoder.spec.hidden_size + widest_mixer + widest
    # Recorded steps keep up to four rows of logits for each sequence, and sampling takes three.
    # Tensor-parallel ranks also keep their shards, before and after these are gathered.
    layout, batch = decoder.ranks.layout, options.max_batch_size
    logit_rows = (7 if layout.tensor == 1 else 13) * batch
    logit_rows += MAX_LOGITS_CHUNK * (2 if decoder.spec.logit_cap else 1)
    # In a recorded step, the experts get the tokens of all replicas.
    gathered = 4 * layout.data * batch * widest if decoder.exchanges_tokens else 0
    expanded = decoder.expansion_floats(max_length, batch)
    hidden_size, vocab_size = decoder.spec.hidden_size, decoder.spec.vocab_size
    workspace = min(4 * hidden_size * max(vocab_size, widest), _MAX_WORKSPACE_BYTES)
    return 4 * (step_tokens * width + expanded + gathered + logit_rows * vocab_size) + workspace


def _blocks_in_use(kind: CacheKind, options: Options, max_length: int, step_tokens: int) -> int:
    """The maximum number of blocks that a full batch can hold."""
    unlimited = options.max_batch_size * blocks_for(max_length)
    if not kind.sliding_window:
        return unlimited
    windows = options.max_batch_size * (blocks_for(kind.sliding_window) + 1)
    return min(unlimited, windows + blocks_for(step_tokens))


def _share_budget(
    budget: int, block_bytes: Counter[CacheKind], useful: dict[CacheKind, int]
) -> dict[CacheKind, int]:
    """Gives each kind the same number of blocks. What one kind cannot use goes to the others."""
    blocks, remaining_bytes = {}, block_bytes.total()
    for kind in sorted(useful, key=useful.__getitem__):
        blocks[kind] = min(useful[kind], budget // remaining_bytes)
        budget -= blocks[kind] * block_bytes[kind]
        remaining_bytes -= block_bytes[kind]
    return blocks


def _state_slots(decoder: Decoder, options: Options, budget: int) -> tuple[int, int]:
    """The number of slots for recurrent state, and how many of them may be idle snapshots."""
    batch, on_gpu = options.max_batch_size, decoder.precision.device.is_gpu
    snapshots = 2 * batch if on_gpu else _IDLE_SNAPSHOT_BYTES // decoder.state_bytes
    snapshots = min(max(snapshots, _MIN_SNAPSHOTS), _MAX_SNAPSHOTS) * options.prefix_cache
    # A step reads the states of the last step's accepted drafts while it writes its own drafts'.
    drafts = 2 * MAX_ROWS_WITH_DRAFTS if options.speculate_method else 0
    slots = max(min(batch + snapshots + drafts, budget // decoder.state_bytes), MIN_STATE_SLOTS)
    return slots, slots if on_gpu else snapshots // decoder.ranks.local_world_size


def _pool_sizes(
    decoder: Decoder,
    options: Options,
    block_bytes: Counter[CacheKind],
    free: int,
    max_length: int,
    step_tokens: int,
) -> dict[CacheKind, tuple[int, int]]:
    """Each kind's number of blocks, and how many of them may be idle."""
    on_gpu, budget, sizes = decoder.precision.device.is_gpu, free // 2, {}
    if on_gpu:
        spare = free - _activation_bytes(decoder, options, max_length, step_tokens)
        budget = int(spare * _GPU_MEMORY_FRACTION)
    paged_bytes = block_bytes.copy()
    if paged_bytes.pop(RECURRENT, 0):
        slots, _ = sizes[RECURRENT] = _state_slots(decoder, options, budget // 2)
        budget -= slots * decoder.state_bytes
    idle = _IDLE_BYTES // max(paged_bytes.total(), 1)
    useful = {
        kind: idle + _blocks_in_use(kind, options, max_length, step_tokens) for kind in paged_bytes
    }
    for kind, share in _share_budget(budget, paged_bytes, useful).items():
        blocks = max(share, blocks_for(min(max_length, _MIN_TOKENS)))
        if options.kv_cache_tokens:
            blocks = blocks_for(options.kv_cache_tokens)
        sizes[kind] = blocks, blocks if on_gpu else idle // decoder.ranks.local_world_size
    return sizes


def _block_tensors(
    cache: CacheSpec, options: Options
) -> list[tuple[CacheKind, tuple[int, ...], str]]:
    """The kind, shape and dtype of one block, or one slot, in each of a layer's tensors."""
    if cache.kind.recurrent:
        return [(cache.kind, shape, "float32") for shape in cache.shapes]
    default = "float32" if options.dtype == "float32" else "float16"
    dtypes = KV_CACHE_TYPES[options.kv_cache_dtype or default]
    return [
        (cache.kind, (heads, BLOCK_SIZE, cache_row_width(head_dim, dtype)), dtype)
        for (heads, head_dim), dtype in zip(cache.shapes, dtypes, strict=False)
    ]


class KvCache:
    """On CPU the cache is reserved address space, which takes memory only as it is written."""

    def __init__(
        self, decoder: Decoder, options: Options, max_length: int, step_tokens: int
    ) -> None:
        device, ranks = decoder.precision.device, decoder.ranks
        self._ranks, self._step_tokens = ranks, step_tokens
        layers = [_block_tensors(mixer.cache, options) for mixer in decoder.mixers]
        self._block_bytes: Counter[CacheKind] = Counter()
        for kind, shape, dtype in itertools.chain(*layers):
            self._block_bytes[kind] += math.prod(shape) * np.dtype(dtype).itemsize

        free = ranks.free_memory(device)
        sizes = _pool_sizes(decoder, options, self._block_bytes, free, max_length, step_tokens)
        # The ranks of a replica must schedule alike, and any replica must take any request.
        everyones = ranks.all_gather_object([sizes[kind] for kind in self._block_bytes])
        agreed = np.min(everyones, axis=0).T.tolist()
        self._blocks, self._idle_limits = (
            dict(zip(self._block_bytes, each, strict=True)) for each in agreed
        )

        paged = {kind: count for kind, count in self._blocks.items() if not kind.recurrent}
        self.padding_blocks = paged if decoder.exchanges_tokens else {}
        """For each kind, a block after those of the pool, for the tokens that only pad a step."""
        allocated = {kind: n + (kind in self.padding_blocks) for kind, n in self._blocks.items()}
        self.nbytes = sum(allocated[kind] * size for kind, size in self._block_bytes.items())
        what = f"a KV cache of {max(paged.values(), default=0) * BLOCK_SIZE} tokens"
        if RECURRENT in self._blocks:
            what += f" with {self._blocks[RECURRENT]} recurrent states"
        advice = "; a lower total_max_length or kv_cache_tokens needs less"
        host.require_memory(self.nbytes, free, what, advice)
        self._checked_bytes = self.nbytes if device.is_gpu else 0
        self.layers = [
            [device.zeros((allocated[kind], *shape), dtype) for kind, shape, dtype in layer]
            for layer in layers
        ]
        self.managers: dict[CacheKind, Manager] = {}
        self.reset()

    def reset(self) -> None:
        """Forgets every sequence and cached prefix. `managers` stays the same dictionary."""
        for kind, count in self._blocks.items():
            pool = BlockPool(count, self._idle_limits[kind])
            self.managers[kind] = (
                StateManager(pool, BLOCK_SIZE)
                if kind.recurrent
                else BlockManager(pool, BLOCK_SIZE, kind.sliding_window, self._step_tokens)
            )

    @property
    def paged(self) -> dict[CacheKind, BlockManager]:
        return {kind: m for kind, m in self.managers.items() if isinstance(m, BlockManager)}

    @property
    def states(self) -> StateManager | None:
        return cast(StateManager | None, self.managers.get(RECURRENT))

    def usage(self) -> tuple[int, int]:
        """The blocks that sequences hold, and all the blocks, summed over the kinds."""
        total = sum(self._blocks.values())
        return total - sum(manager.pool.available for manager in self.managers.values()), total

    def prepare(self, chunks: list[Chunk]) -> None:
        """Must be called once a step's chunks have their drafts, and before it runs."""
        if states := self.states:
            for chunk in chunks:
                states.prepare(chunk)
        self._check_growth()

    def _check_growth(self) -> None:
        """Raises MemoryError if another model or process has taken the memory that new blocks need.

        Writing to them would get this process killed.
        """
        used = sum(self.managers[k].pool.touched * size for k, size in self._block_bytes.items())
        if used <= self._checked_bytes:
            return
        checked, free = min(used + _GROWTH_BYTES, self.nbytes), host.available_memory()
        if free < checked - self._checked_bytes + 4 * _GROWTH_BYTES:
            checked = used
            # Cached prefixes are evicted from now on before the cache grows. Tensor-parallel ranks
            # must keep the same prefixes, and would not all get here in the same step.
            if self._ranks.tensor.size == 1:
                self._idle_limits = dict.fromkeys(self._blocks, 0)
                for manager in self.managers.values():
                    manager.pool.idle_limit = 0
        host.require_memory(checked - self._checked_bytes, free, "the KV cache's growth")
        self._checked_bytes = checked
