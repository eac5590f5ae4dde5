"""The memory behind the block pool."""

import weakref

import numpy as np

from paddle_moe import host, ops
from paddle_moe.engine.options import Options
from paddle_moe.layers.plan import LayerCache
from paddle_moe.layers.spec import DecoderSpec
from paddle_moe.ops.memory import reserve

# What the prefix cache may keep of requests that have ended.
_IDLE_BYTES = 1 << 30
_caches: "weakref.WeakSet[KvCache]" = weakref.WeakSet()


class KvCache:
    """Every layer's keys and values. The room is reserved, and takes memory as it is written."""

    def __init__(self, spec: DecoderSpec, options: Options, max_length: int) -> None:
        dtype = options.kv_cache_dtype or ("float32" if options.dtype == "float32" else "float16")
        tokens = ops.CACHE_BLOCK_TOKENS
        channels = spec.layers * spec.kv_heads * (spec.key_width + spec.value_width)
        block_bytes = tokens * channels * np.dtype(dtype).itemsize
        self.idle_blocks = _IDLE_BYTES // block_bytes
        if options.kv_cache_tokens:
            self.blocks = -(-options.kv_cache_tokens // tokens)
        else:
            # Room that other models have reserved still counts as available to the system.
            free = host.available_memory() - sum(cache.nbytes for cache in _caches)
            useful = options.max_batch_size * -(-max_length // tokens) + self.idle_blocks
            self.blocks = max(1, min(useful, free // 2 // block_bytes))
        host.require_memory(
            self.blocks * block_bytes, f"a KV cache of {self.blocks * tokens} tokens"
        )
        self.nbytes: int = self.blocks * block_bytes
        _caches.add(self)
        shape = (self.blocks, spec.kv_heads, tokens)
        self.layers = [
            LayerCache(
                reserve((*shape, spec.key_width), dtype), reserve((*shape, spec.value_width), dtype)
            )
            for _ in range(spec.layers)
        ]
