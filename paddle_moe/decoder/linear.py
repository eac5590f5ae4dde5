from collections.abc import Iterator, Sequence

from paddle_moe import ops
from paddle_moe.decoder.weights import Columns, Matrix, Part, Precision, Source, Vector, stacked
from paddle_moe.ops.native import paddle
from paddle_moe.parallel.group import Group


class Linear:
    """One product for several of the checkpoint's projections."""

    def __init__(
        self,
        inputs: int | Columns,
        parts: Sequence[Part],
        precision: Precision,
        *,
        bias: bool = False,
        activation: str | None = None,
        gated: bool = False,
        summed_over: Group | None = None,
    ) -> None:
        """With only some columns, the result is a part of a sum that the caller completes over
        the ranks of `summed_over`. The first of those adds the bias."""
        self._columns = Columns(inputs, range(inputs)) if isinstance(inputs, int) else inputs
        outputs = max(sum(part.size for part in parts), 1 + gated)
        self.weight = Matrix((outputs, len(self._columns.kept)), precision)
        adds_bias = summed_over is None or summed_over.index == 0
        self.bias = Vector(outputs, precision.device, float(adds_bias)) if bias else None
        self._parts, self._activation, self._gated = parts, activation, gated

    def sources(self, prefix: str) -> Iterator[Source]:
        yield from stacked(prefix, self._parts, ".weight", self.weight, self._columns)
        if self.bias:
            yield from stacked(prefix, self._parts, ".bias", self.bias)

    def __call__(self, x: paddle.Tensor, *, float32_output: bool = False) -> paddle.Tensor:
        bias = self.bias.value if self.bias else None
        return ops.linear(
            x,
            self.weight.value,
            bias,
            activation=self._activation,
            gated=self._gated,
            float32_output=float32_output,
        )
