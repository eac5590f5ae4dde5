"""Turns the scheduler's chunks into a plan, and runs the model on it."""

from functools import partial
from typing import NamedTuple

import numpy as np

from paddle_moe import ops
from paddle_moe.decoder.plan import NO_SLOT, StateSlots, StepPlan
from paddle_moe.decoder.stack import Decoder
from paddle_moe.engine.kv_cache import KvCache, blocks_for
from paddle_moe.engine.sequence import Chunk
from paddle_moe.engine.state_manager import StateManager
from paddle_moe.ops.device import Device
from paddle_moe.ops.native import paddle
from paddle_moe.ops.recording import Recording
from paddle_moe.parallel.group import Group


class _StepSize(NamedTuple):
    tokens: int
    sequences: int


# What a replica tells the others in place of its size, if its step is not one that is recorded.
_NOT_DECODING = _StepSize(-1, -1)


def _padded_size(sizes: list[_StepSize]) -> _StepSize:
    """The smallest size that each of `sizes` reaches by adding sequences of one token or more."""
    drafts = max(tokens - sequences for tokens, sequences in sizes)
    # A step with fewer drafts than that needs at least one sequence to hold the difference.
    sequences = max(count + (tokens - count < drafts) for tokens, count in sizes)
    return _StepSize(sequences + drafts, sequences)


class _PlanBuffers:
    """A plan's host arrays and its tensors, whose addresses stay the same when it is refilled."""

    def __init__(
        self,
        device: Device,
        kv: KvCache,
        size: _StepSize,
        table_width: int,
        logit_rows: list[int] | None = None,
        padded: bool = False,
    ) -> None:
        self._device, self._kv, (tokens, sequences) = device, kv, size
        table_shapes = [(sequences, table_width)] * len(kv.paged)
        shapes = [(tokens,), (tokens,), (sequences + 1,), (sequences,), *table_shapes]
        self._arrays = [np.zeros(shape, np.int32) for shape in shapes]
        self._tensors = [device.tensor(array) for array in self._arrays]
        token_ids, positions, query_starts, lengths, *tables = self._tensors
        rows = None if logit_rows is None else device.tensor(np.array(logit_rows, np.int32))
        block_tables = dict(zip(kv.paged, tables, strict=True))
        self._real_tokens = np.zeros(1, np.int32)
        real_tokens = device.tensor(self._real_tokens) if padded else None
        self.plan = StepPlan(
            token_ids, positions, query_starts, lengths, block_tables, rows, real_tokens=real_tokens
        )
        if kv.states:
            self._slots = np.zeros(sequences, np.int32), np.zeros(tokens, np.int32)
            self.plan = self.plan._replace(state_slots=StateSlots(*map(device.tensor, self._slots)))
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
        token_ids[: len(all_tokens)], positions[: len(all_tokens)] = all_tokens, all_positions
        # Entries before a sliding window may name any block, as the kernels do not read them.
        for table, manager in zip(tables, self._kv.paged.values(), strict=True):
            for index, chunk in enumerate(chunks):
                first, blocks = manager.block_table(chunk.sequence)
                table[index, first : first + len(blocks)] = blocks
        if states := self._kv.states:
            self._fill_state_slots(chunks, states)
        if self.plan.real_tokens is not None:
            self._pad(len(all_tokens), len(chunks))
            self._device.refresh(self.plan.real_tokens, self._real_tokens)
        for tensor, array in zip(self._tensors, self._arrays, strict=True):
            self._device.refresh(tensor, array)

    def _fill_state_slots(self, chunks: list[Chunk], states: StateManager) -> None:
        (read, write), first_row = self._slots, 0
        read[:] = write[:] = NO_SLOT
        for index, chunk in enumerate(chunks):
            read[index], written = states.state_slots(chunk.sequence)
            for length, slot in written.items():
                write[first_row + length - 1 - chunk.start] = slot
            first_row += chunk.rows
        for tensor, array in zip(self.plan.state_slots or (), self._slots, strict=True):
            self._device.refresh(tensor, array)

    def _pad(self, tokens: int, sequences: int) -> None:
        """Adds sequences of one token, the last with all that are left, in the padding block."""
        token_ids, positions, query_starts, lengths, *tables = self._arrays
        self._real_tokens[0] = tokens
        token_ids[tokens:] = positions[tokens:] = 0
        query_starts[sequences:] = range(tokens, tokens + len(query_starts) - sequences)
        query_starts[-1] = len(token_ids)
        lengths[sequences:] = np.diff(query_starts[sequences:])
        for table, kind in zip(tables, self._kv.paged, strict=True):
            table[sequences:, : blocks_for(lengths[-1])] = self._kv.padding_blocks[kind]


class Runner:
    """A decode step is recorded once for its size, and replayed without Python after that.

    Replicas that exchange tokens pad their decode steps to one size. Their collectives then match,
    and they record, capture and replay in the same steps, as NCCL demands of a graph.
    """

    def __init__(self, decoder: Decoder, kv: KvCache, max_length: int, use_graphs: bool) -> None:
        self._decoder, self._kv, self._table_width = decoder, kv, blocks_for(max_length)
        self._device, ranks = decoder.precision.device, decoder.ranks
        self._groups = [ranks.tensor, ranks.data] if decoder.exchanges_tokens else [ranks.tensor]
        self._use_graphs = use_graphs and all(g.communicator.can_be_captured for g in self._groups)
        # A recording holds the kernels of one instruction set, so that is part of the key.
        self._decode_buffers: dict[tuple[_StepSize, str], _PlanBuffers] = {}
        self._latest: Recording | None = None

    def run(self, chunks: list[Chunk], logit_rows: list[int]) -> paddle.Tensor:
        """The logits of the given rows of the step. The next step overwrites them."""
        own = _StepSize(sum(chunk.rows for chunk in chunks), len(chunks))
        decodes = own.tokens == len(logit_rows) and all(c.end - c.start == 1 for c in chunks)
        if (size := self._agree(own if decodes else _NOT_DECODING)) != _NOT_DECODING:
            logits = self._decode(chunks, size)
            return logits if size == own else logits._slice(0, own.tokens)
        managers = self._kv.paged.values()
        tables = (manager.block_table(chunk.sequence) for manager in managers for chunk in chunks)
        width = max((first + len(blocks) for first, blocks in tables), default=0)
        rows: list[int] | None = None if len(logit_rows) == own.tokens else logit_rows
        if rows == [] and self._device.is_gpu:
            rows = [0]  # Paddle may put a tensor that has no elements on the wrong device
        buffers = _PlanBuffers(self._device, self._kv, own, width, rows)
        buffers.fill(chunks)
        counts = [chunk.rows for chunk in chunks]
        parts = self._decoder.latent_parts(counts, [chunk.start + chunk.rows for chunk in chunks])
        plan = buffers.plan._replace(latent_parts=parts)
        if rows is not None and self._decoder.late_readers:
            starts = np.searchsorted(rows, np.cumsum([0, *counts])).astype(np.int32)
            plan = plan._replace(logit_starts=self._device.tensor(starts))
        return self._logits(plan)

    def run_without_tokens(self) -> None:
        """Takes this replica's part in a step of the others, which need its experts."""
        size = self._agree(_StepSize(0, 0))
        if size == _NOT_DECODING:
            self._decoder.dummy_step()
        elif size.tokens:
            self._decode([], size)

    def _agree(self, own: _StepSize) -> _StepSize:
        if not self._decoder.exchanges_tokens:
            return own
        sizes = list(map(_StepSize._make, self._decoder.ranks.data.share(list(own))))
        return _NOT_DECODING if _NOT_DECODING in sizes else _padded_size(sizes)

    def _decode(self, chunks: list[Chunk], size: _StepSize) -> paddle.Tensor:
        key, padded = (size, ops.get_isa()), self._decoder.exchanges_tokens
        if key not in self._decode_buffers:
            width = max(self._table_width, blocks_for(size.tokens) if padded else 0)
            self._decode_buffers[key] = _PlanBuffers(
                self._device, self._kv, size, width, None, padded
            )
        buffers = self._decode_buffers[key]
        buffers.fill(chunks)
        if buffers.recording:
            return buffers.recording.replay()
        # This runs the step, so NCCL has made its connections before they are needed in a capture.
        self._latest = buffers.recording = Recording(
            lambda: self._logits(buffers.plan),
            use_graph=self._use_graphs,
            sharing=self._latest,
            on_all_ranks=partial(_on_all_ranks, self._groups),
        )
        return buffers.recording.output

    def _logits(self, plan: StepPlan) -> paddle.Tensor:
        return self._decoder.gather_logits(self._decoder(plan, self._kv.layers))


def _on_all_ranks(groups: list[Group], holds: bool) -> bool:
    for group in groups:
        holds = group.on_all_ranks(holds)
    return holds
