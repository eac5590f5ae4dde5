"""The second half of a decoder layer: a gated MLP, or a mixture of them.

The results of the ranks of a replica add up to the layer's.
"""

from collections.abc import Iterator
from dataclasses import asdict

from paddle_moe import ops
from paddle_moe.decoder.linear import Linear
from paddle_moe.decoder.spec import DecoderSpec, ExpertsSpec
from paddle_moe.decoder.weights import (
    Columns,
    Matrix,
    Part,
    Precision,
    Source,
    Vector,
    stacked,
    whole,
)
from paddle_moe.ops.native import paddle
from paddle_moe.parallel.exchange import Exchange
from paddle_moe.parallel.group import Group
from paddle_moe.parallel.layout import CHANNEL_BLOCK
from paddle_moe.parallel.ranks import Ranks


class Mlp:
    def __init__(self, spec: DecoderSpec, width: int, precision: Precision, group: Group) -> None:
        kept = group.shard(width, CHANNEL_BLOCK)
        self.gate_up = Linear(
            spec.hidden,
            [Part("gate_proj", width, kept), Part("up_proj", width, kept)],
            precision,
            bias=spec.mlp_bias,
            activation=spec.activation,
            gated=True,
        )
        self.down = Linear(
            Columns(width, kept),
            [Part("down_proj", spec.hidden)],
            precision,
            bias=spec.mlp_bias,
            summed_over=group,
        )

    def sources(self, prefix: str) -> Iterator[Source]:
        yield from self.gate_up.sources(prefix)
        yield from self.down.sources(prefix)

    def __call__(self, x: paddle.Tensor) -> paddle.Tensor:
        return self.down(self.gate_up(x))


class RoutedExperts:
    def __init__(
        self, spec: DecoderSpec, experts: ExpertsSpec, precision: Precision, ranks: Ranks
    ) -> None:
        # The router is not quantised: it is small, and an error there changes which experts run.
        exact = precision.unquantized()
        self.router = Linear(spec.hidden, [Part("gate", experts.count)], exact)
        self.bias = Vector(experts.count, precision.device) if experts.routing_bias else None
        self.exchange = Exchange(ranks, experts.count, precision.device)
        self._own = ranks.layout.experts(ranks.rank, experts.count)
        self._channels = ranks.layout.expert_channels(ranks.rank, experts.width)
        width = max(len(self._channels), 1) if self._own else 1
        self._inputs = inputs = experts.latent_width or spec.hidden
        self.gate_up = Matrix((len(self._own), (1 + experts.gated) * width, inputs), precision)
        self.down = Matrix((len(self._own), inputs, width), precision)
        # Whole on every rank: they are small, and sharding them would take two more collectives.
        self.projections = []
        if experts.latent_width:
            self.projections = [
                Linear(spec.hidden, [Part("descend", inputs)], precision),
                Linear(inputs, [Part("ascend", spec.hidden)], precision),
            ]
        self.shared = None
        if experts.shared_width:
            self.shared = Mlp(spec, experts.shared_width, precision, ranks.tensor)
        self.shared_gate = None
        if experts.shared_gate:
            self.shared_gate = Linear(spec.hidden, [Part("shared_expert_gate", 1)], exact)
        self.counts: paddle.Tensor | None = None
        """If set, it counts the tokens of this replica that go to each expert."""
        self._spec, self._experts, self._routing = spec, experts, asdict(experts.routing)

    def sources(self, prefix: str) -> Iterator[Source]:
        yield from self.router.sources(prefix)
        if self.bias:
            yield whole(f"{prefix}gate.e_score_correction_bias", self.bias)
        for projection in self.projections:
            yield from projection.sources(prefix)
        hidden, width = self._inputs, self._experts.width
        inward = ("gate_proj", "up_proj") if self._experts.gated else ("up_proj",)
        for matrix, names, outputs, rows, columns in (
            (self.gate_up, inward, width, self._channels, None),
            (self.down, ("down_proj",), hidden, None, Columns(width, self._channels)),
        ):
            parts = [
                Part(f"{expert}.{name}", outputs, rows if expert in self._own else range(0))
                for expert in range(self._experts.count)
                for name in names
            ]
            yield from stacked(f"{prefix}experts.", parts, ".weight", matrix, columns)
        if self.shared:
            yield from self.shared.sources(f"{prefix}shared_experts.")
        if self.shared_gate:
            yield from self.shared_gate.sources(prefix)

    def __call__(self, x: paddle.Tensor) -> paddle.Tensor:
        if x.shape[0] == 0:
            if self.exchange.group.size > 1:
                nothing = paddle.empty([0, self._experts.routing.top_k])
                self.exchange(
                    self.own_experts, paddle.empty([0, self._inputs], x.dtype), nothing, nothing
                )
            return x
        logits = self.router(x, float32_output=True)
        weights, expert_ids = ops.route(logits, bias=self.bias and self.bias.value, **self._routing)
        if self.counts is not None:
            ops.tally(expert_ids, self.counts)
        if self.projections:
            descend, ascend = self.projections
            return ascend(self.exchange(self.own_experts, descend(x), weights, expert_ids))
        if not self.shared:
            return self.exchange(self.own_experts, x, weights, expert_ids)
        shared = self.shared(x)  # first, as the exchange may overwrite x
        gate = self.shared_gate and self.shared_gate(x, float32_output=True)
        return ops.add_shared(self.exchange(self.own_experts, x, weights, expert_ids), shared, gate)

    def own_experts(
        self, x: paddle.Tensor, weights: paddle.Tensor, expert_ids: paddle.Tensor
    ) -> paddle.Tensor:
        return ops.fused_moe(
            x,
            weights,
            expert_ids,
            self.gate_up.value,
            self.down.value,
            self.exchange.expert_map,
            activation=self._spec.activation,
            gated=self._experts.gated,
        )
