from collections.abc import Iterator, Sequence

from paddle_moe import ops
from paddle_moe.layers.weights import Matrix, Part, Precision, Source, Vector, stacked
from paddle_moe.ops.native import paddle


class Linear:
    """One product for several of the checkpoint's projections."""

    def __init__(
        self,
        inputs: int,
        parts: Sequence[Part],
        precision: Precision,
        *,
        bias: bool = False,
        activation: str | None = None,
        gated: bool = False,
    ) -> None:
        outputs = sum(part.size for part in parts)
        self.weight = Matrix((outputs, inputs), precision)
        self.bias = Vector(outputs, precision.device) if bias else None
        self._parts, self._activation, self._gated = parts, activation, gated

    def sources(self, prefix: str) -> Iterator[Source]:
        yield from stacked(prefix, self._parts, ".weight", self.weight)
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
