"""The two smallest modules, from which the others are built: a linear layer and an RMSNorm."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from paddle_moe import ops
from paddle_moe.decoder.spec import NormSpec
from paddle_moe.decoder.weights import Matrix, Precision, Vector, WeightSource
from paddle_moe.ops.device import Device
from paddle_moe.ops.native import paddle
from paddle_moe.parallel.group import Group


class Projection(NamedTuple):
    """A projection in the checkpoint, and optionally the rows of it that this rank loads."""

    name: str
    outputs: int
    rows: np.ndarray | range | None = None

    @property
    def size(self) -> int:
        return self.outputs if self.rows is None else len(self.rows)


class ColumnShard(NamedTuple):
    """The input channels of a row-parallel projection that this rank keeps."""

    inputs: int
    kept: range


def concatenated(
    prefix: str,
    projections: Iterable[Projection],
    suffix: str,
    parameter: Matrix | Vector,
    columns: ColumnShard | None = None,
) -> Iterator[WeightSource]:
    """The sources of a parameter whose rows are those of several projections in turn."""
    inputs = (columns.inputs,) if columns else parameter.shape[1:][-1:]
    start, kept = 0, columns.kept if columns else None
    for projection in projections:
        name, shape = f"{prefix}{projection.name}{suffix}", (projection.outputs, *inputs)
        yield WeightSource(name, shape, parameter, start, projection.rows, columns=kept)
        start += projection.size


class Linear:
    """One GEMM for one or several of the checkpoint's projections.

    With a `ColumnShard` for `inputs` it is row-parallel: the caller all-reduces the output over
    `reduced_over`, so only that group's first rank adds the bias.
    """

    def __init__(
        self,
        inputs: int | ColumnShard,
        projections: Sequence[Projection],
        precision: Precision,
        *,
        bias: bool = False,
        activation: str | None = None,
        gated: bool = False,
        reduced_over: Group | None = None,
    ) -> None:
        self._columns = ColumnShard(inputs, range(inputs)) if isinstance(inputs, int) else inputs
        outputs = max(sum(projection.size for projection in projections), 1 + gated)
        self.weight = Matrix((outputs, len(self._columns.kept)), precision)
        adds_bias = reduced_over is None or reduced_over.index == 0
        self.bias = Vector(outputs, precision.device, float(adds_bias)) if bias else None
        self._projections, self._activation, self._gated = projections, activation, gated

    def sources(self, prefix: str) -> Iterator[WeightSource]:
        yield from concatenated(prefix, self._projections, ".weight", self.weight, self._columns)
        if self.bias:
            yield from concatenated(prefix, self._projections, ".bias", self.bias)

    def __call__(self, x: paddle.Tensor, *, float32_output: bool = False) -> paddle.Tensor:
        if self.weight.observer:
            self.weight.observer(self.weight, x)
        return ops.linear(
            x,
            self.weight.value,
            self.bias and self.bias.value,
            activation=self._activation,
            gated=self._gated,
            float32_output=float32_output,
        )


class RmsNorm:
    def __init__(self, spec: NormSpec, size: int, device: Device, scale: float = 1.0) -> None:
        self._spec, self.weight = spec, Vector(size, device, scale)

    def sources(self, prefix: str) -> Iterator[WeightSource]:
        name = f"{prefix}{self._spec.name}.weight"
        yield WeightSource(name, self.weight.shape, self.weight, offset=self._spec.offset)

    def __call__(self, x: paddle.Tensor, **fused_add: Any) -> Any:
        return ops.rms_norm(x, self.weight.value, self._spec.epsilon, **fused_add)


class NoNorm:
    """Takes the place of the norm before a module that reads the residual stream as it is."""

    def sources(self, prefix: str) -> Iterator[WeightSource]:
        yield from ()

    def __call__(
        self, x: paddle.Tensor, residual: paddle.Tensor | None = None, **scales: float
    ) -> Any:
        assert all(scale == 1 for scale in scales.values())
        return x if residual is None else (ops.add_shared(residual, x),) * 2
