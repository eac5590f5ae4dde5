"""A trainable mixture of experts for anyone's model."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from paddle_moe import ops
from paddle_moe.layers.sharded import ShardedLayer, load_shard
from paddle_moe.ops.device import Device
from paddle_moe.ops.native import call, paddle
from paddle_moe.parallel.differentiable import (
    copy_to_group,
    forbid_second_backward,
    gather_from_group,
    reduce_from_group,
    scale_gradient,
    scatter_to_group,
)
from paddle_moe.parallel.exchange import Exchange
from paddle_moe.parallel.ranks import Ranks

# Comparing replicated parameters synchronises the ranks, so after this many forward
# passes it is done only periodically, with this period.
_PASSES_PER_CHECK = 16


class _ExchangedExperts(paddle.autograd.PyLayer):
    """One autograd node for dispatch, experts and combine, so that a rank which received no tokens
    still takes part in the same collectives."""

    @staticmethod
    def forward(
        context: Any, layer: "MoE", ids: paddle.Tensor, *tensors: paddle.Tensor
    ) -> paddle.Tensor:
        x, weights, *matrices = (tensor.detach() for tensor in tensors)
        assert layer.exchange
        plan = layer.exchange.plan(ids)
        rows, routing = plan.dispatch(x), plan.dispatch_routing(weights, ids)
        context.layer, context.plan, context.inputs = layer, plan, (rows, *routing, *matrices)
        context.versions = [matrix.inplace_version for matrix in matrices]
        context.frozen = [tensor.stop_gradient for tensor in tensors]
        return plan.combine(layer.local_experts(*context.inputs) if plan.num_received else rows)

    @staticmethod
    def backward(context: Any, gradient: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        layer, plan, inputs = context.layer, context.plan, context.inputs
        _, weights, _, *matrices = inputs
        if context.versions != [matrix.inplace_version for matrix in matrices]:
            raise RuntimeError("MoE: the experts were changed between forward and backward")
        dy = plan.dispatch(gradient)
        if plan.num_received:
            kind = layer.activation or "none", layer.gated
            dx, d_weights, *d_matrices = call(
                "fused_moe_backward", *inputs, layer.exchange.expert_map, dy, *kind
            )
        else:
            d_weights = paddle.empty([0, weights.shape[1]], "float32", device=gradient.place)
            dx, d_matrices = dy, [paddle.zeros_like(matrix) for matrix in matrices]
        gradients = plan.combine(dx), plan.combine(d_weights), *d_matrices
        return None, *(
            None if frozen else d for d, frozen in zip(gradients, context.frozen, strict=True)
        )


def _load_gate_up(
    shape: tuple[int, ...], kept: tuple[range, ...], param: paddle.Tensor, loaded_weight: Any
) -> None:
    """Loads this rank's shard of the gate rows, followed by the same shard of the up rows."""
    experts, channels, inputs = kept
    up = range(shape[1] // 2 + channels.start, shape[1] // 2 + channels.stop)
    halves = [half.contiguous() for half in paddle.zeros_like(param.detach()).split(2, axis=1)]
    for half, rows in zip(halves, (channels, up), strict=True):
        load_shard(shape, (experts, rows, inputs), half, loaded_weight)
    param.set_value(paddle.concat(halves, 1))


class MoE(ShardedLayer):
    """A router and `num_experts` MLPs of width `expert_size`, of which each token takes `top_k`.

    With `latent_size` it is BigMac: tokens are projected down to that width between routing and
    dispatch, and back up after combine. By default, experts are gated only without a latent.
    `ranks`, from `paddle_moe.parallel.join`, shards the layer; by default it runs on one rank.
    """

    def __init__(
        self,
        hidden_size: int,
        expert_size: int,
        num_experts: int,
        top_k: int,
        *,
        latent_size: int | None = None,
        activation: str | None = "silu",
        gated: bool | None = None,
        scoring: str = "softmax",
        renormalize: bool = True,
        scale: float = 1.0,
        ranks: Ranks | None = None,
        dtype: str | None = None,
    ) -> None:
        ranks = ranks or Ranks()
        super().__init__(ranks.tensor, dtype)
        self.ranks = ranks
        if not 1 <= top_k <= num_experts:
            raise ValueError(f"MoE: top_k must be 1 to num_experts, {num_experts}; got {top_k}")
        self.hidden_size, self.num_experts, self.top_k = hidden_size, num_experts, top_k
        self.latent_size, self.activation = latent_size, activation
        self.gated = latent_size is None if gated is None else gated
        self.scoring, self.renormalize, self.scale = scoring, renormalize, scale

        width, parts = hidden_size if latent_size is None else latent_size, 1 + self.gated
        experts = ranks.layout.experts(ranks.rank, num_experts)
        channels = ranks.layout.expert_channels(ranks.rank, max(expert_size, 0))
        up_shape = num_experts, parts * expert_size, width
        down_shape = num_experts, width, expert_size
        self.router = self.sharded_parameter((num_experts, hidden_size))
        up_rows = range(parts * max(len(channels), 1))
        self.gate_up = self.sharded_parameter(up_shape, experts, up_rows)
        load = _load_gate_up if self.gated else load_shard
        self.gate_up.weight_loader = partial(load, up_shape, (experts, channels, range(width)))
        self.down = self.sharded_parameter(down_shape, experts, range(width), channels)
        self.gate_up.sharded_over = self.down.sharded_over = ranks.tensor, ranks.data
        shapes = {"router": (num_experts, hidden_size), "gate_up": up_shape, "down": down_shape}
        if latent_size is not None:
            shard = self.group.shard(hidden_size)
            shapes |= {"descend": (width, hidden_size), "ascend": (hidden_size, width)}
            self.descend = self.sharded_parameter(shapes["descend"], range(width), shard)
            self.ascend = self.sharded_parameter(shapes["ascend"], shard)

        draw = paddle.randint(0, 2**31 - 1)
        seed = ranks.all_gather_object(draw.item())[0]
        for index, (name, shape) in enumerate(shapes.items()):
            parameter = getattr(self, name)
            _initialize(parameter, _RandomWeight(shape, (seed, index)))
            parameter.no_sync = ranks.data.size > 1  # DataParallel then leaves its gradient alone
        self.exchange: Exchange | None = None
        if ranks.layout.size > 1:
            # Under LazyGuard the parameters have no place yet, but `draw` is on the same device.
            self.exchange = Exchange(ranks, num_experts, Device(draw.place))
        self._passes = 0

    def forward(
        self, x: paddle.Tensor, return_balance_loss: bool = False
    ) -> paddle.Tensor | tuple[paddle.Tensor, paddle.Tensor]:
        """x is [..., hidden_size]. The balance loss is 1 if the experts are used equally."""
        if x.shape[-1] != self.hidden_size:
            raise ValueError(f"MoE: x must end in {self.hidden_size} channels, got shape {x.shape}")
        if self.exchange is not None:
            self._check_replicated_parameters()
        # Parameters get the gradient of the mean of the replicas' losses, as under DataParallel.
        replicas, group = self.ranks.data, self.group
        tokens = scale_gradient(x.flatten(0, -2) if x.ndim > 1 else x[None], replicas.size)
        logits = ops.linear(tokens, copy_to_group(replicas, self.router), float32_output=True)
        weights, ids = ops.route(
            logits, self.top_k, self.scoring, self.renormalize, scale=self.scale
        )
        tokens = _autocast(tokens)
        if self.latent_size is not None:
            descend = _autocast(copy_to_group(replicas, self.descend))
            tokens = reduce_from_group(group, ops.linear(scatter_to_group(group, tokens), descend))
        y = self.run_experts(copy_to_group(group, tokens), copy_to_group(group, weights), ids)
        y = reduce_from_group(group, y)
        if self.latent_size is not None:
            y = copy_to_group(group, y)
            y = ops.linear(y, _autocast(copy_to_group(replicas, self.ascend)))
            y = gather_from_group(group, y, self.hidden_size)
        y = scale_gradient(y, 1 / replicas.size).reshape(x.shape)
        if return_balance_loss:
            return y, scale_gradient(self._balance_loss(logits, ids), 1 / replicas.size)
        return y

    def run_experts(
        self, x: paddle.Tensor, weights: paddle.Tensor, ids: paddle.Tensor
    ) -> paddle.Tensor:
        """Returns the experts' weighted sum, before the tensor-parallel all-reduce."""
        matrices = _autocast(self.gate_up), _autocast(self.down)
        if self.ranks.data.size == 1:
            return self.local_experts(x, weights, ids, *matrices)
        return forbid_second_backward(_ExchangedExperts.apply(self, ids, x, weights, *matrices))

    def local_experts(self, *tensors: paddle.Tensor) -> paddle.Tensor:
        x, weights, ids, gate_up, down = tensors
        expert_map = None if self.exchange is None else self.exchange.expert_map
        return ops.fused_moe(
            x, weights, ids, gate_up, down, expert_map, activation=self.activation, gated=self.gated
        )

    def _check_replicated_parameters(self) -> None:
        """Raises, on every rank, if ranks that should hold the same parameter do not."""
        passes, self._passes = self._passes, self._passes + 1
        if passes > _PASSES_PER_CHECK and passes % _PASSES_PER_CHECK:
            return
        names = ["router"] if self.latent_size is None else ["router", "descend", "ascend"]
        fingerprints = {name: _fingerprint(getattr(self, name)) for name in names}
        sums = self.ranks.all_gather_object(fingerprints)
        for rank, name in itertools.product(range(len(sums)), names):
            # The two projections are sharded within a replica, and replicated only across them.
            first = 0 if name == "router" else rank % self.ranks.tensor.size
            expected = sums[first][name]
            tolerance = 1e-5 * np.abs(np.nan_to_num(expected)).max()
            if not np.allclose(sums[rank][name], expected, 0, tolerance, equal_nan=True):
                raise RuntimeError(
                    f"MoE: the {name} on rank {rank} differs from its copy on rank {first}. Load "
                    "and update it alike on every rank, and clip gradients with "
                    "paddle_moe.layers.ClipGradByGlobalNorm, as Paddle's sees one rank's shards"
                )

    def _balance_loss(self, logits: paddle.Tensor, ids: paddle.Tensor) -> paddle.Tensor:
        """Returns Switch Transformer's balance loss, with expert counts from all replicas."""
        functional, replicas = paddle.nn.functional, self.ranks.data
        log_scores = logits if self.scoring == "softmax" else functional.log_sigmoid(logits)
        scores = functional.softmax(log_scores)
        counts = replicas.all_reduce(functional.one_hot(ids, self.num_experts).sum([0, 1]))
        choices = counts.sum().clip(min=1)
        factor = self.num_experts * self.top_k * replicas.size
        return (counts / choices * scores.sum(0)).sum() * factor / choices

    def extra_repr(self) -> str:
        return f"{self.num_experts} experts, top_k={self.top_k}, latent_size={self.latent_size}"


def _initialize(parameter: paddle.Tensor, weight: "_RandomWeight") -> None:
    """Loads `weight` now or, under `paddle.LazyGuard`, when `parameter.initialize()` is called."""

    def allocate_and_load(param: paddle.Tensor, block: Any) -> None:
        paddle.nn.initializer.Constant().forward(param, block)
        param.weight_loader(param, weight)

    if parameter._is_initialized():
        parameter.weight_loader(parameter, weight)
    else:
        parameter.set_init_func(allocate_and_load)


def _fingerprint(matrix: paddle.Tensor) -> np.ndarray:
    """Returns a weighted sum of each row. A plain sum would miss updates that have zero mean."""
    weights = paddle.to_tensor(np.cos(np.arange(matrix.shape[1]) ** 2), "float32", matrix.place)
    return (matrix.detach().astype("float32") * weights).sum(1).numpy()


def _autocast(x: paddle.Tensor) -> paddle.Tensor:
    """Applies AMP by hand, as Paddle casts only the inputs of its own ops."""
    return x.astype(paddle.get_autocast_dtype()) if paddle.is_autocast_enabled() else x


class _RandomWeight:
    """A lazy tensor of normal values with variance 1 / fan-in, the same under every sharding.
    Only the experts that a slice asks for are generated."""

    def __init__(self, shape: tuple[int, ...], seed: Sequence[int]) -> None:
        self.shape, self._seed = shape, seed

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        def matrix(number: int) -> np.ndarray:
            rng = np.random.default_rng([*self._seed, number])
            values = rng.standard_normal(self.shape[-2:], np.float32)
            return values[index[-2:]] * np.float32(self.shape[-1] ** -0.5)

        if len(self.shape) == 2:
            return matrix(0)
        return np.stack([matrix(number) for number in range(self.shape[0])[index[0]]])
