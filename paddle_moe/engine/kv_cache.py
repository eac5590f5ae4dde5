"""The memory behind the block pool."""

import math

import numpy as np

from paddle_moe import host, ops
from paddle_moe.config import CheckpointError
from paddle_moe.decoder.spec import DecoderSpec
from paddle_moe.decoder.stack import Decoder
from paddle_moe.engine.block_pool import BlockPool
from paddle_moe.engine.options import Options
from paddle_moe.engine.requests import SCORED_TOKENS_PER_STEP
from paddle_moe.formats import KV_CACHE_TYPES, cache_row_width

# What the prefix cache may keep, on CPU, of requests that have ended.
_IDLE_BYTES = 1 << 30
# Of what a step leaves of a GPU's memory; the rest is for the allocator's waste and for graphs.
_GPU_SHARE = 0.9
# A default cache holds at least this many tokens, or the whole context if that is shorter.
_LEAST_TOKENS = 4096
# On CPU, the free memory is looked at again whenever the cache has grown by this much.
_GROWTH_BYTES = 64 << 20


def _step_bytes(spec: DecoderSpec, options: Options, tokens: int) -> int:
    """A bound on a step's buffers, as if every activation were float32."""
    attention = 2 * (spec.heads + spec.kv_heads) * (spec.key_width + spec.value_width)
    if spec.latent:
        attention += 4 * spec.heads * spec.latent.width
    mlp = spec.mlp_width
    if experts := spec.experts:
        routed = experts.routing.top_k * (experts.width + spec.hidden)
        mlp = max(mlp, routed + experts.shared_width + 2 * spec.hidden)
    # Recorded steps keep up to four rows of logits for each sequence, and sampling takes three.
    logit_rows = 7 * options.max_batch_size + SCORED_TOKENS_PER_STEP
    return 4 * (tokens * (5 * spec.hidden + attention + mlp) + logit_rows * spec.vocabulary)


def cache_types(spec: DecoderSpec, options: Options) -> tuple[str, str]:
    """Of the keys and of the values."""
    name = options.kv_cache_dtype or ("float32" if options.dtype == "float32" else "float16")
    if spec.latent and name == "fp8_hybrid":
        raise CheckpointError(
            "kv_cache_dtype fp8_hybrid needs keys apart from values; with MLA use int8"
        )
    return KV_CACHE_TYPES[name]


class KvCache:
    """Every layer's keys and values. On CPU the room takes memory only as it is written."""

    def __init__(
        self, decoder: Decoder, options: Options, max_length: int, step_tokens: int
    ) -> None:
        spec, device, ranks = decoder.spec, decoder.precision.device, decoder.ranks
        tokens = ops.CACHE_BLOCK_TOKENS
        parts = [
            ((heads, tokens, cache_row_width(width, dtype)), dtype)
            for (heads, width), dtype in zip(
                decoder.layers[0].attention.cache_heads, cache_types(spec, options), strict=False
            )
        ]
        block_bytes = spec.layers * sum(
            math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in parts
        )
        free = ranks.free_memory(device)
        if options.kv_cache_tokens:
            self.blocks = -(-options.kv_cache_tokens // tokens)
        else:
            budget = (
                int((free - _step_bytes(spec, options, step_tokens)) * _GPU_SHARE)
                if device.is_gpu
                else free // 2
            )
            useful = options.max_batch_size * -(-max_length // tokens) + _IDLE_BYTES // block_bytes
            least = -(-min(max_length, _LEAST_TOKENS) // tokens)
            self.blocks = max(least, min(useful, budget // block_bytes))
        idle_bytes = _IDLE_BYTES // ranks.local_world_size
        idle_blocks = self.blocks if device.is_gpu else idle_bytes // block_bytes
        # The ranks of a replica must schedule alike, and any replica must take any request.
        self.blocks = min(ranks.all_gather_object(self.blocks))
        self.idle_blocks = min(ranks.all_gather_object(idle_blocks))
        self.nbytes: int = self.blocks * block_bytes
        advice = "; a lower total_max_length or kv_cache_tokens needs less"
        host.require_memory(
            self.nbytes, free, f"a KV cache of {self.blocks * tokens} tokens", advice
        )
        self._block_bytes, self._ranks = block_bytes, ranks
        self._checked_blocks = self.blocks if device.is_gpu else 0
        self.layers = [
            [device.zeros((self.blocks, *shape), dtype) for shape, dtype in parts]
            for _ in range(spec.layers)
        ]

    def check_growth(self, pool: BlockPool) -> None:
        """On CPU, another model or process may since have taken the memory that this cache counted
        on. Writing to it then would get the process killed."""
        if pool.touched <= self._checked_blocks:
            return
        end = min(pool.touched + _GROWTH_BYTES // self._block_bytes, self.blocks)
        free = host.available_memory()
        if free < (end - self._checked_blocks) * self._block_bytes + 4 * _GROWTH_BYTES:
            end = pool.touched
            # The ranks of a replica must keep the same prefixes, and would not measure alike.
            if self._ranks.tensor.size == 1:
                self.idle_blocks = pool.idle_limit = 0  # old prefixes give way before it grows
        needed = (end - self._checked_blocks) * self._block_bytes
        host.require_memory(needed, free, "the KV cache's growth")
        self._checked_blocks = end
