"""The second half of a decoder layer: a gated MLP, or a mixture of them."""

from collections.abc import Iterator

from paddle_moe import ops
from paddle_moe.layers.linear import Linear
from paddle_moe.layers.spec import DecoderSpec, ExpertsSpec
from paddle_moe.layers.weights import Matrix, Precision, Source, whole
from paddle_moe.ops.native import paddle


class Mlp:
    def __init__(self, spec: DecoderSpec, precision: Precision) -> None:
        parts = {"gate_proj": spec.mlp_width, "up_proj": spec.mlp_width}
        self.gate_up = Linear(
            spec.hidden,
            parts,
            precision,
            bias=spec.mlp_bias,
            activation=spec.activation,
            gated=True,
        )
        self.down = Linear(
            spec.mlp_width, {"down_proj": spec.hidden}, precision, bias=spec.mlp_bias
        )

    def sources(self, prefix: str) -> Iterator[Source]:
        yield from self.gate_up.sources(prefix)
        yield from self.down.sources(prefix)

    def __call__(self, x: paddle.Tensor) -> paddle.Tensor:
        return self.down(self.gate_up(x))


class RoutedExperts:
    def __init__(self, spec: DecoderSpec, experts: ExpertsSpec, precision: Precision) -> None:
        # The router is not quantised: it is small, and an error there changes which experts run.
        self.router = Linear(spec.hidden, {"router": experts.count}, precision.unquantized())
        self.gate_up = Matrix((experts.count, 2 * experts.width, spec.hidden), precision)
        self.down = Matrix((experts.count, spec.hidden, experts.width), precision)
        self._top_k, self._activation = experts.top_k, spec.activation

    def sources(self, prefix: str) -> Iterator[Source]:
        yield from self.router.sources(prefix)
        yield whole(f"{prefix}experts.gate_up_proj", self.gate_up)
        yield whole(f"{prefix}experts.down_proj", self.down)

    def __call__(self, x: paddle.Tensor) -> paddle.Tensor:
        weights, expert_ids = ops.route(self.router(x, float32_output=True), self._top_k)
        return ops.fused_moe(
            x, weights, expert_ids, self.gate_up.value, self.down.value, activation=self._activation
        )
