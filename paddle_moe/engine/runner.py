"""Turns the scheduler's chunks into a plan, and runs the model on it."""

from collections.abc import Mapping
from functools import cache

import numpy as np

from paddle_moe import ops
from paddle_moe.decoder.plan import CacheKind, StepPlan
from paddle_moe.decoder.stack import Decoder
from paddle_moe.engine.block_manager import BlockManager
from paddle_moe.engine.kv_cache import KvCache, blocks_for
from paddle_moe.engine.sequence import Chunk
from paddle_moe.ops.device import Device
from paddle_moe.ops.native import paddle
from paddle_moe.ops.recording import Recording


class _PlanBuffers:
    """A plan's host arrays and its tensors, whose addresses stay the same when it is refilled."""

    def __init__(
        self,
        device: Device,
        managers: Mapping[CacheKind, BlockManager],
        tokens: int,
        sequences: int,
        table_width: int,
        logit_rows: list[int] | None = None,
    ) -> None:
        self._device, self._managers = device, managers
        table_shapes = [(sequences, table_width)] * len(managers)
        shapes = [(tokens,), (tokens,), (sequences + 1,), (sequences,), *table_shapes]
        self._arrays = [np.zeros(shape, np.int32) for shape in shapes]
        self._tensors = [device.tensor(array) for array in self._arrays]
        token_ids, positions, query_starts, lengths, *tables = self._tensors
        rows = None if logit_rows is None else device.tensor(np.array(logit_rows, np.int32))
        block_tables = dict(zip(managers, tables, strict=True))
        self.plan = StepPlan(token_ids, positions, query_starts, lengths, block_tables, rows)
        self.recording: Recording | None = None

    def fill(self, chunks: list[Chunk]) -> None:
        token_ids, positions, query_starts, lengths, *tables = self._arrays
        all_tokens: list[int] = []
        all_positions: list[int] = []
        for index, (sequence, start, end, drafts) in enumerate(chunks):
            all_tokens += sequence.tokens[start:end]
            all_tokens += drafts
            all_positions += range(start, end + len(drafts))
            query_starts[index + 1] = len(all_tokens)
            lengths[index] = end + len(drafts)
        token_ids[:], positions[:] = all_tokens, all_positions
        # Entries before a sliding window may name any block, as the kernels do not read them.
        for table, manager in zip(tables, self._managers.values(), strict=True):
            for index, chunk in enumerate(chunks):
                first, blocks = manager.block_table(chunk.sequence)
                table[index, first : first + len(blocks)] = blocks
        for tensor, array in zip(self._tensors, self._arrays, strict=True):
            self._device.refresh(tensor, array)


class Runner:
    """A decode step is recorded once for its batch size, and replayed without Python after that."""

    def __init__(self, decoder: Decoder, kv: KvCache, max_length: int, use_graphs: bool) -> None:
        self._decoder, self._caches, self._use_graphs = decoder, kv.layers, use_graphs
        self._device, self._managers = device, managers = decoder.precision.device, kv.managers
        width = blocks_for(max_length)
        # A recording holds the kernels of one instruction set, so that is part of the key.
        self._decode_buffers = cache(
            lambda tokens, sequences, isa: _PlanBuffers(device, managers, tokens, sequences, width)
        )
        self._latest: Recording | None = None

    def run(self, chunks: list[Chunk], logit_rows: list[int]) -> paddle.Tensor:
        """The logits of the given rows of the step. The next step overwrites them."""
        return self._decoder.gather_logits(self._logits_shard(chunks, logit_rows))

    def _logits_shard(self, chunks: list[Chunk], logit_rows: list[int]) -> paddle.Tensor:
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
        managers = self._managers.values()
        tables = (manager.block_table(chunk.sequence) for manager in managers for chunk in chunks)
        width = max(first + len(blocks) for first, blocks in tables)
        rows: list[int] | None = None if len(logit_rows) == tokens else logit_rows
        if rows == [] and self._device.is_gpu:
            rows = [0]  # Paddle may put a tensor that has no elements on the wrong device
        buffers = _PlanBuffers(self._device, self._managers, tokens, len(chunks), width, rows)
        buffers.fill(chunks)
        counts = [chunk.rows for chunk in chunks]
        parts = self._decoder.latent_parts(counts, [chunk.start + chunk.rows for chunk in chunks])
        return self._decoder(buffers.plan._replace(latent_parts=parts), self._caches)
