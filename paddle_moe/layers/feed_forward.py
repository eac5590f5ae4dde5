"""The second half of a decoder layer: a gated MLP, or a mixture of them."""

from collections.abc import Iterator
from dataclasses import asdict

from paddle_moe import ops
from paddle_moe.layers.linear import Linear
from paddle_moe.layers.spec import DecoderSpec, ExpertsSpec
from paddle_moe.layers.weights import Matrix, Part, Precision, Source, Vector, stacked, whole
from paddle_moe.ops.native import paddle


class Mlp:
    def __init__(self, spec: DecoderSpec, width: int, precision: Precision) -> None:
        self.gate_up = Linear(
            spec.hidden,
            [Part("gate_proj", width), Part("up_proj", width)],
            precision,
            bias=spec.mlp_bias,
            activation=spec.activation,
            gated=True,
        )
        self.down = Linear(width, [Part("down_proj", spec.hidden)], precision, bias=spec.mlp_bias)

    def sources(self, prefix: str) -> Iterator[Source]:
        yield from self.gate_up.sources(prefix)
        yield from self.down.sources(prefix)

    def __call__(self, x: paddle.Tensor) -> paddle.Tensor:
        return self.down(self.gate_up(x))


class RoutedExperts:
    def __init__(self, spec: DecoderSpec, experts: ExpertsSpec, precision: Precision) -> None:
        # The router is not quantised: it is small, and an error there changes which experts run.
        exact = precision.unquantized()
        self.router = Linear(spec.hidden, [Part("gate", experts.count)], exact)
        self.bias = Vector(experts.count, precision.device) if experts.routing_bias else None
        self.gate_up = Matrix((experts.count, 2 * experts.width, spec.hidden), precision)
        self.down = Matrix((experts.count, spec.hidden, experts.width), precision)
        self.shared = Mlp(spec, experts.shared_width, precision) if experts.shared_width else None
        self.shared_gate = None
        if experts.shared_gate:
            self.shared_gate = Linear(spec.hidden, [Part("shared_expert_gate", 1)], exact)
        self._routing, self._activation = asdict(experts.routing), spec.activation

    def sources(self, prefix: str) -> Iterator[Source]:
        yield from self.router.sources(prefix)
        if self.bias:
            yield whole(f"{prefix}gate.e_score_correction_bias", self.bias)
        count, hidden, width = self.down.shape
        for matrix, names, rows in (
            (self.gate_up, ("gate_proj", "up_proj"), width),
            (self.down, ("down_proj",), hidden),
        ):
            parts = [Part(f"{expert}.{name}", rows) for expert in range(count) for name in names]
            yield from stacked(f"{prefix}experts.", parts, ".weight", matrix)
        if self.shared:
            yield from self.shared.sources(f"{prefix}shared_experts.")
        if self.shared_gate:
            yield from self.shared_gate.sources(prefix)

    def __call__(self, x: paddle.Tensor) -> paddle.Tensor:
        logits = self.router(x, float32_output=True)
        weights, expert_ids = ops.route(logits, bias=self.bias and self.bias.value, **self._routing)
        routed = ops.fused_moe(
            x, weights, expert_ids, self.gate_up.value, self.down.value, activation=self._activation
        )
        if not self.shared:
            return routed
        gate = self.shared_gate and self.shared_gate(x, float32_output=True)
        return ops.add_shared(routed, self.shared(x), gate)
