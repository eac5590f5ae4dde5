"""The mixers that keep a state of fixed size in place of keys and values.

Both project the input, convolve it over the last few tokens, run it through a recurrence, and
normalise the result with a gate.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from paddle_moe import ops
from paddle_moe.decoder.attention import head_columns
from paddle_moe.decoder.linear import Linear, Projection
from paddle_moe.decoder.plan import RECURRENT, CacheSpec, LayerCache, StepPlan
from paddle_moe.decoder.spec import DeltaNetSpec, Mamba2Spec, RecurrentSpec
from paddle_moe.decoder.weights import Precision, Vector, WeightSource
from paddle_moe.ops.native import library, paddle
from paddle_moe.parallel.layout import split_heads
from paddle_moe.parallel.ranks import Ranks


def _channels(heads: range, head_dim: int, first: int = 0) -> np.ndarray:
    return first + np.arange(heads.start * head_dim, heads.stop * head_dim)


class _ConvolutionWeight(Vector):
    """It is stored with a row for each channel, and kept as [taps, channels]."""

    def write_rows(self, rows: np.ndarray, start: int) -> None:
        self._values[:, start : start + len(rows)] = rows.T
        self._device.refresh(self.value, self._values)


class RecurrentMixer:
    """This rank's heads of one layer. A subclass says where the checkpoint has their rows."""

    checkpoint_name: str

    def __init__(
        self, spec: RecurrentSpec, hidden_size: int, precision: Precision, ranks: Ranks
    ) -> None:
        self.spec, self._group, self._device = spec, ranks.tensor, precision.device
        self._heads, self._key_heads = self._shard()
        self._values = _channels(self._heads, spec.value_dim)
        self._convolved = self._convolved_channels()
        inputs, gates = self._projections()
        self.in_proj = Linear(hidden_size, inputs, precision.of("dense"), bias=spec.bias)
        # These few rows are not quantised, as an error in a decay grows with every token.
        self.gates = Linear(hidden_size, gates, precision.exact(), bias=spec.bias)
        self.o_proj = Linear(
            head_columns(spec.num_heads, self._heads, spec.value_dim),
            [Projection("out_proj", hidden_size)],
            precision.of("dense"),
            bias=spec.bias,
            reduced_over=self._group,
        )
        heads, channels = len(self._heads), len(self._convolved)
        self.conv_weight = _ConvolutionWeight(channels, self._device, stack=(spec.conv_taps,))
        self.conv_bias = Vector(channels, self._device) if spec.conv_bias else None
        self.a_log, self.dt_bias = Vector(heads, self._device), Vector(heads, self._device)
        shapes = [(spec.conv_taps - 1, channels), (heads, spec.key_dim, spec.value_dim)]
        self.cache = CacheSpec(RECURRENT, shapes)
        self.floats_per_token = 3 * (channels + len(self._values) + heads)

    def _shard(self) -> tuple[range, range]:
        spec, group = self.spec, self._group
        return split_heads(spec.num_heads, spec.num_key_heads, group.size)[group.index]

    def _convolved_channels(self) -> np.ndarray:
        """This rank's channels of the convolution."""
        raise NotImplementedError

    def _projections(self) -> tuple[Sequence[Projection], Sequence[Projection]]:
        """Those to [convolved channels | the norm's gate], and those to the recurrence's gates."""
        raise NotImplementedError

    def _recur_and_normalize(
        self, operands: Sequence[paddle.Tensor], projected: paddle.Tensor
    ) -> paddle.Tensor:
        """`operands` are the positional arguments of `ops.recurrence`."""
        raise NotImplementedError

    def sources(self, prefix: str) -> Iterator[WeightSource]:
        for linear in (self.in_proj, self.gates, self.o_proj):
            yield from linear.sources(prefix)
        spec, rows = self.spec, self._convolved
        shape = spec.conv_channels, 1, spec.conv_taps
        yield WeightSource(f"{prefix}conv1d.weight", shape, self.conv_weight, rows=rows)
        if self.conv_bias:
            yield WeightSource(f"{prefix}conv1d.bias", shape[:1], self.conv_bias, rows=rows)
        for name, vector in (("A_log", self.a_log), ("dt_bias", self.dt_bias)):
            yield WeightSource(prefix + name, (spec.num_heads,), vector, rows=self._heads)

    def __call__(
        self, x: paddle.Tensor, plan: StepPlan, _rope_table: None, cache: LayerCache
    ) -> paddle.Tensor:
        assert plan.state_slots
        (last_inputs, state), batch = cache, (plan.query_starts, *plan.state_slots)
        projected = self.in_proj(x)
        bias = self.conv_bias and self.conv_bias.value
        convolved = ops.causal_conv(projected, self.conv_weight.value, bias, last_inputs, *batch)
        operands = convolved, self.gates(x), self.a_log.value, self.dt_bias.value, state, *batch
        return self.o_proj(self._recur_and_normalize(operands, projected))


class DeltaNet(RecurrentMixer):
    checkpoint_name = "linear_attn"

    def __init__(
        self, spec: DeltaNetSpec, hidden_size: int, precision: Precision, ranks: Ranks
    ) -> None:
        super().__init__(spec, hidden_size, precision, ranks)
        self.norm_weight = Vector(spec.value_dim, self._device)

    def _convolved_channels(self) -> np.ndarray:
        queries, size = _channels(self._key_heads, self.spec.key_dim), self.spec.key_channels
        return np.concatenate([queries, size + queries, 2 * size + self._values])

    def _projections(self) -> tuple[Sequence[Projection], Sequence[Projection]]:
        inputs = (
            Projection("in_proj_qkv", self.spec.conv_channels, self._convolved),
            Projection("in_proj_z", self.spec.value_channels, self._values),
        )
        return inputs, [Projection(f"in_proj_{n}", self.spec.num_heads, self._heads) for n in "ba"]

    def sources(self, prefix: str) -> Iterator[WeightSource]:
        yield from super().sources(prefix)
        yield WeightSource(f"{prefix}norm.weight", self.norm_weight.shape, self.norm_weight)

    def _recur_and_normalize(
        self, operands: Sequence[paddle.Tensor], projected: paddle.Tensor
    ) -> paddle.Tensor:
        return ops.gated_norm(
            ops.recurrence(*operands, rule="delta"),
            projected,
            self.norm_weight.value,
            self.spec.norm_epsilon,
            groups=len(self._heads),
            gate_start=len(self._convolved),
        )


class Mamba2(RecurrentMixer):
    """Its norm spans a group's heads, so ranks split either whole groups or the only one."""

    checkpoint_name = "mamba"
    spec: Mamba2Spec

    def __init__(
        self, spec: Mamba2Spec, hidden_size: int, precision: Precision, ranks: Ranks
    ) -> None:
        super().__init__(spec, hidden_size, precision, ranks)
        self.skip = Vector(len(self._heads), self._device)
        # Where several ranks compute a group, all but the first add zeros.
        is_copy = super()._shard()[0].start != self._heads.start
        self.norm_weight = Vector(len(self._values), self._device, float(not is_copy))

    def _shard(self) -> tuple[range, range]:
        heads, groups = super()._shard()
        if self.spec.num_key_heads == 1:
            return heads, groups
        group_size = self.spec.num_heads // self.spec.num_key_heads
        return range(groups.start * group_size, groups.stop * group_size), groups

    def _convolved_channels(self) -> np.ndarray:
        keys = _channels(self._key_heads, self.spec.key_dim, self.spec.value_channels)
        return np.concatenate([self._values, keys, self.spec.key_channels + keys])

    def _projections(self) -> tuple[Sequence[Projection], Sequence[Projection]]:
        # The stored rows are [the norm's gate | convolved channels | time steps].
        spec = self.spec
        inputs = np.concatenate([spec.value_channels + self._convolved, self._values])
        steps = _channels(self._heads, 1, spec.input_channels)
        outputs = spec.input_channels + spec.num_heads
        return [Projection("in_proj", outputs, inputs)], [Projection("in_proj", outputs, steps)]

    def sources(self, prefix: str) -> Iterator[WeightSource]:
        yield from super().sources(prefix)
        yield WeightSource(f"{prefix}D", (self.spec.num_heads,), self.skip, rows=self._heads)
        shape = (self.spec.value_channels,)
        yield WeightSource(f"{prefix}norm.weight", shape, self.norm_weight, rows=self._values)

    def _recur_and_normalize(
        self, operands: Sequence[paddle.Tensor], projected: paddle.Tensor
    ) -> paddle.Tensor:
        spec, groups, gate_start = self.spec, len(self._key_heads), len(self._convolved)
        skip, (dt_min, dt_max) = self.skip.value, spec.dt_limits
        x = ops.recurrence(*operands, rule="mamba2", skip=skip, dt_min=dt_min, dt_max=dt_max)
        norm = x, projected, self.norm_weight.value, spec.norm_epsilon
        if spec.num_key_heads > 1 or self._group.size == 1:
            return ops.gated_norm(*norm, groups=groups, gate_first=True, gate_start=gate_start)
        # The ranks exchange only their parts of the mean square.
        options = groups, True, gate_start, spec.value_channels, self._group.communicator.number
        return library.sharded_gated_norm(*norm, *options)[0]
