"""Turns the scheduler's chunks into a plan, and runs the model on it."""

from functools import cache

import numpy as np

from paddle_moe import ops
from paddle_moe.decoder.plan import StepPlan
from paddle_moe.decoder.stack import Decoder
from paddle_moe.engine.kv_cache import KvCache
from paddle_moe.engine.sequence import Chunk
from paddle_moe.ops.device import Device
from paddle_moe.ops.native import paddle
from paddle_moe.ops.recording import Recording


class _PlanBuffers:
    """A plan's arrays, and its tensors, whose addresses stay the same when it is filled again."""

    def __init__(
        self,
        device: Device,
        tokens: int,
        sequences: int,
        table_width: int,
        logit_rows: list[int] | None,
    ) -> None:
        self._device = device
        shapes = [(tokens,), (tokens,), (sequences + 1,), (sequences,), (sequences, table_width)]
        self._arrays = [np.zeros(shape, np.int32) for shape in shapes]
        rows = None if logit_rows is None else device.tensor(np.array(logit_rows, np.int32))
        self.plan = StepPlan._make([*map(device.tensor, self._arrays), rows])
        self.recording: Recording | None = None

    def fill(self, chunks: list[Chunk]) -> None:
        token_ids, positions, query_starts, lengths, block_tables = self._arrays
        all_tokens: list[int] = []
        all_positions: list[int] = []
        for index, (sequence, start, end, drafts) in enumerate(chunks):
            all_tokens += sequence.tokens[start:end]
            all_tokens += drafts
            all_positions += range(start, end + len(drafts))
            query_starts[index + 1] = len(all_tokens)
            lengths[index] = end + len(drafts)
            block_tables[index, : len(sequence.blocks)] = sequence.blocks
        token_ids[:], positions[:] = all_tokens, all_positions
        for tensor, array in zip(self.plan, self._arrays, strict=False):
            self._device.refresh(tensor, array)


class Runner:
    """A decode step is recorded once for its batch size, and replayed without Python after that."""

    def __init__(self, decoder: Decoder, kv: KvCache, max_length: int, use_graphs: bool) -> None:
        self._decoder, self._caches, self._use_graphs = decoder, kv.layers, use_graphs
        self._device = device = decoder.precision.device
        width = -(-max_length // ops.CACHE_BLOCK_TOKENS)
        self._decode_buffers = cache(
            lambda tokens, sequences, isa: _PlanBuffers(device, tokens, sequences, width, None)
        )
        self._latest: Recording | None = None

    def run(self, chunks: list[Chunk], logit_rows: list[int]) -> paddle.Tensor:
        """The logits of the given rows of the step, valid until the next one."""
        return self._decoder.gather_logits(self._own_logits(chunks, logit_rows))

    def _own_logits(self, chunks: list[Chunk], logit_rows: list[int]) -> paddle.Tensor:
        tokens = sum(chunk.rows for chunk in chunks)
        if tokens == len(logit_rows) and all(chunk.end - chunk.start == 1 for chunk in chunks):
            buffers = self._decode_buffers(tokens, len(chunks), ops.get_isa())
            buffers.fill(chunks)
            if buffers.recording:
                return buffers.recording.replay()
            self._latest = buffers.recording = Recording(
                lambda: self._decoder(buffers.plan, self._caches),
                use_graph=self._use_graphs,
                sharing=self._latest,
            )
            return buffers.recording.output
        width = max(len(chunk.sequence.blocks) for chunk in chunks)
        rows: list[int] | None = None if len(logit_rows) == tokens else logit_rows
        if rows == [] and self._device.is_gpu:
            rows = [0]  # Paddle may not keep the place of a tensor that has no elements
        buffers = _PlanBuffers(self._device, tokens, len(chunks), width, rows)
        buffers.fill(chunks)
        return self._decoder(buffers.plan, self._caches)
