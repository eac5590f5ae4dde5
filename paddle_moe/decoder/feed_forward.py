"""The second half of a decoder layer: an MLP, or a mixture of experts."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from paddle_moe import ops
from paddle_moe.decoder.linear import ColumnShard, Linear, Projection, RmsNorm, concatenated
from paddle_moe.decoder.spec import MlpSpec, MoeSpec, NormedMoeSpec, NormSpec
from paddle_moe.decoder.weights import Matrix, Precision, Vector, WeightSource
from paddle_moe.ops.native import paddle
from paddle_moe.parallel.exchange import Exchange
from paddle_moe.parallel.layout import CHANNEL_BLOCK
from paddle_moe.parallel.ranks import Ranks


class Mlp:
    checkpoint_name = "mlp"

    def __init__(self, spec: MlpSpec, hidden_size: int, precision: Precision, ranks: Ranks) -> None:
        self.floats_per_token = size = spec.intermediate_size
        shard = ranks.tensor.shard(size, CHANNEL_BLOCK)
        self.gate_up = Linear(
            hidden_size,
            [Projection(name, size, shard) for name in spec.input_projections],
            precision.of("dense"),
            bias=spec.bias,
            activation=spec.activation,
            gated=spec.gated,
        )
        self.down = Linear(
            ColumnShard(size, shard),
            [Projection("down_proj", hidden_size)],
            precision.of("dense"),
            bias=spec.bias,
            reduced_over=ranks.tensor,
        )

    def sources(self, prefix: str) -> Iterator[WeightSource]:
        yield from self.gate_up.sources(prefix)
        yield from self.down.sources(prefix)

    def __call__(self, x: paddle.Tensor) -> paddle.Tensor:
        return self.down(self.gate_up(x))


class Moe:
    checkpoint_name = "mlp"

    def __init__(self, spec: MoeSpec, hidden_size: int, precision: Precision, ranks: Ranks) -> None:
        self.spec, self._routing = spec, asdict(spec.routing)
        # The router is not quantised: it is small, and an error there changes which experts run.
        exact, size = precision.exact(), spec.expert.intermediate_size
        router = Projection("gate", spec.num_experts)
        self.router = Linear(hidden_size, [router], exact, bias=spec.router_bias)
        self.bias = Vector(spec.num_experts, precision.device) if spec.routing_bias else None
        self.scales = Vector(spec.num_experts, precision.device) if spec.expert_scales else None
        self.exchange = Exchange(ranks, spec.num_experts, precision.device)
        self._local_ids = ranks.layout.experts(ranks.rank, spec.num_experts)
        self._channels = ranks.layout.expert_channels(ranks.rank, size)
        count, self._inputs = len(self._local_ids), spec.latent_size or hidden_size
        shard_size = max(len(self._channels), 1) if count else 1
        self.gate_up = Matrix(
            (count, (1 + spec.expert.gated) * shard_size, self._inputs), precision
        )
        self.down = Matrix((count, self._inputs, shard_size), precision)
        self.gate_up_bias = self.down_bias = None
        if spec.expert.bias:
            # The outputs of an expert's shards are summed, so only the first adds this bias.
            adds_bias = ranks.rank % ranks.layout.expert_shards == 0
            device, stack = precision.device, self.down.shape[:1]
            self.gate_up_bias = Vector(self.gate_up.shape[1], device, stack=stack)
            self.down_bias = Vector(self._inputs, device, float(adds_bias), stack=stack)
        self.activation: dict[str, Any] = {
            "activation": spec.expert.activation,
            "gated": spec.expert.gated,
            "swiglu_alpha": spec.swiglu_alpha,
            "swiglu_limit": spec.swiglu_limit,
        }
        # These are replicated: they are small, and sharding them would take two more collectives.
        self.latent_projections = []
        if spec.latent_size:
            self.latent_projections = [
                Linear(
                    hidden_size, [Projection("descend", spec.latent_size)], precision.of("dense")
                ),
                Linear(
                    spec.latent_size, [Projection("ascend", hidden_size)], precision.of("dense")
                ),
            ]
        self.shared = spec.shared_expert and Mlp(spec.shared_expert, hidden_size, precision, ranks)
        self.shared_gate = None
        if spec.shared_expert_gate:
            self.shared_gate = Linear(hidden_size, [Projection("shared_expert_gate", 1)], exact)
        self.floats_per_token = spec.routing.top_k * (size + hidden_size) + 2 * hidden_size
        self.floats_per_token += self.shared.floats_per_token if self.shared else 0
        self.token_counts: paddle.Tensor | None = None

    def count_tokens(self) -> paddle.Tensor:
        """Starts counting this replica's tokens for each expert. Call it before the first step."""
        zeros = np.zeros(self.spec.num_experts + 1, np.int64)  # the last counts the padding
        self.token_counts = self.down.precision.device.tensor(zeros)
        return self.token_counts._slice(0, self.spec.num_experts)

    def sources(self, prefix: str) -> Iterator[WeightSource]:
        yield from self.router.sources(prefix)
        if self.bias:
            yield WeightSource(f"{prefix}gate.e_score_correction_bias", self.bias.shape, self.bias)
        if self.scales:
            yield WeightSource(f"{prefix}expert_scales", self.scales.shape, self.scales)
        for descend in self.latent_projections[:1]:
            yield from descend.sources(prefix)
        size, local = self.spec.expert.intermediate_size, self._local_ids
        up_names = self.spec.expert.input_projections
        shard = ColumnShard(size, self._channels)
        for matrix, bias, names, outputs, rows, columns in (
            (self.gate_up, self.gate_up_bias, up_names, size, self._channels, None),
            (self.down, self.down_bias, ("down_proj",), self._inputs, None, shard),
        ):
            # Other ranks' experts are listed with no rows, so that their shapes are checked too.
            projections = [
                Projection(f"{expert}.{name}", outputs, rows if expert in local else range(0))
                for expert in range(self.spec.num_experts)
                for name in names
            ]
            yield from concatenated(f"{prefix}experts.", projections, ".weight", matrix, columns)
            if bias:
                yield from concatenated(f"{prefix}experts.", projections, ".bias", bias)
        for ascend in self.latent_projections[1:]:
            yield from ascend.sources(prefix)
        if self.shared:
            yield from self.shared.sources(f"{prefix}shared_experts.")
        if self.shared_gate:
            yield from self.shared_gate.sources(prefix)

    def __call__(self, x: paddle.Tensor, real_tokens: paddle.Tensor | None = None) -> paddle.Tensor:
        """`real_tokens` is given in a step that all replicas have padded to one size."""
        if x.shape[0] == 0:
            if self.exchange.group.size > 1:  # other ranks still dispatch tokens to this one
                no_routing = paddle.empty([0, self.spec.routing.top_k])
                no_tokens = paddle.empty([0, self._inputs], x.dtype)
                self.exchange(self.local_experts, no_tokens, no_routing, no_routing)
            return x
        return self._output(x, real_tokens)

    def _output(self, x: paddle.Tensor, real_tokens: paddle.Tensor | None) -> paddle.Tensor:
        routed = self._routed(x, self.router(x, float32_output=True), real_tokens)
        if not self.shared:
            return routed
        gate = self.shared_gate and self.shared_gate(x, float32_output=True)
        return ops.add_shared(routed, self.shared(x), gate)

    def _routed(
        self, x: paddle.Tensor, logits: paddle.Tensor, real_tokens: paddle.Tensor | None
    ) -> paddle.Tensor:
        bias, scales = self.bias and self.bias.value, self.scales and self.scales.value
        weights, expert_ids = ops.route(logits, bias=bias, expert_scales=scales, **self._routing)
        if real_tokens is not None:
            expert_ids = self.exchange.drop_padding(expert_ids, real_tokens)
        if self.token_counts is not None:
            ops.tally(expert_ids, self.token_counts)
        exchange = self.exchange if real_tokens is None else self.exchange.padded
        if self.latent_projections:
            descend, ascend = self.latent_projections
            return ascend(exchange(self.local_experts, descend(x), weights, expert_ids))
        return exchange(self.local_experts, x, weights, expert_ids)

    def local_experts(
        self, x: paddle.Tensor, weights: paddle.Tensor, expert_ids: paddle.Tensor
    ) -> paddle.Tensor:
        if self.gate_up.observer:
            self.gate_up.observer(self.gate_up, x, weights, expert_ids)
        return ops.fused_moe(
            x,
            weights,
            expert_ids,
            self.gate_up.value,
            self.down.value,
            self.exchange.expert_map,
            gate_up_bias=self.gate_up_bias and self.gate_up_bias.value,
            down_bias=self.down_bias and self.down_bias.value,
            **self.activation,
        )


class NormedMoe(Moe):
    """A norm needs a whole sum, so this returns the sum over the ranks, and not a term of it."""

    def __init__(
        self, spec: NormedMoeSpec, hidden_size: int, precision: Precision, ranks: Ranks
    ) -> None:
        super().__init__(spec, hidden_size, precision, ranks)
        self._all_reduce = ranks.tensor.all_reduce
        scales = {"router": hidden_size**-0.5}
        self._norms = {
            name: RmsNorm(
                NormSpec(f"{name}_norm", spec.norm_epsilon),
                hidden_size,
                precision.device,
                scales.get(name, 1),
            )
            for name in ("router", "experts", "experts_output", "shared", "shared_output")
        }
        self.floats_per_token += len(self._norms) * hidden_size

    def sources(self, prefix: str) -> Iterator[WeightSource]:
        for norm in self._norms.values():
            yield from norm.sources(prefix)
        yield from super().sources(prefix)

    def _output(self, x: paddle.Tensor, real_tokens: paddle.Tensor | None) -> paddle.Tensor:
        assert self.shared
        norms = self._norms
        logits = self.router(norms["router"](x), float32_output=True)
        routed = self._all_reduce(self._routed(norms["experts"](x), logits, real_tokens))
        shared = self._all_reduce(self.shared(norms["shared"](x)))
        return ops.add_shared(norms["experts_output"](routed), norms["shared_output"](shared))
