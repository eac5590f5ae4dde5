"""Turns the scheduler's chunks into a plan, and runs the model on it."""

from functools import lru_cache

import numpy as np

from paddle_moe import ops
from paddle_moe.engine.kv_cache import KvCache
from paddle_moe.engine.scheduler import Chunk
from paddle_moe.layers.decoder import Decoder
from paddle_moe.layers.plan import StepPlan
from paddle_moe.ops.memory import from_numpy
from paddle_moe.ops.native import paddle
from paddle_moe.ops.recording import Recording

# Each recording keeps its step's buffers, the logits among them.
_KEPT_RECORDINGS = 4


class _PlanBuffers:
    """The arrays of a plan, which its tensors share."""

    def __init__(
        self, tokens: int, sequences: int, table_width: int, logit_rows: list[int] | None
    ) -> None:
        self._token_ids, self._positions = np.zeros(tokens, np.int32), np.zeros(tokens, np.int32)
        self._query_starts, self._lengths = (
            np.zeros(sequences + 1, np.int32),
            np.zeros(sequences, np.int32),
        )
        self._block_tables = np.zeros((sequences, table_width), np.int32)
        self.plan = StepPlan(
            token_ids=from_numpy(self._token_ids),
            positions=from_numpy(self._positions),
            query_starts=from_numpy(self._query_starts),
            lengths=from_numpy(self._lengths),
            block_tables=from_numpy(self._block_tables),
            logit_rows=None if logit_rows is None else from_numpy(np.array(logit_rows, np.int32)),
        )
        self.recording: Recording | None = None

    def fill(self, chunks: list[Chunk]) -> None:
        token_ids: list[int] = []
        positions: list[int] = []
        for index, (sequence, start, end) in enumerate(chunks):
            token_ids += sequence.tokens[start:end]
            positions += range(start, end)
            self._query_starts[index + 1] = len(token_ids)
            self._lengths[index] = end
            self._block_tables[index, : len(sequence.blocks)] = sequence.blocks
        self._token_ids[:] = token_ids
        self._positions[:] = positions


class Runner:
    """A decode step is recorded once for its batch size, and replayed without Python after that."""

    def __init__(self, decoder: Decoder, cache: KvCache, max_length: int) -> None:
        self._decoder, self._caches = decoder, cache.layers
        width = -(-max_length // ops.CACHE_BLOCK_TOKENS)
        self._decode_buffers = lru_cache(_KEPT_RECORDINGS)(
            lambda size, isa: _PlanBuffers(size, size, width, None)
        )

    def run(self, chunks: list[Chunk], logit_rows: list[int]) -> paddle.Tensor:
        """The logits of the given rows of the step, valid until the next one."""
        tokens = sum(end - start for _, start, end in chunks)
        if tokens == len(chunks) == len(logit_rows):
            buffers = self._decode_buffers(tokens, ops.get_isa())
            buffers.fill(chunks)
            if buffers.recording:
                return buffers.recording.replay()
            buffers.recording = Recording(lambda: self._decoder(buffers.plan, self._caches))
            return buffers.recording.output
        width = max(len(chunk.sequence.blocks) for chunk in chunks)
        buffers = _PlanBuffers(
            tokens, len(chunks), width, None if len(logit_rows) == tokens else logit_rows
        )
        buffers.fill(chunks)
        return self._decoder(buffers.plan, self._caches)
