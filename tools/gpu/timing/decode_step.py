"""A whole decode step of Qwen3-MoE, from token ids to the next ones, with the decoder's ops."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from tools.gpu.timing import goals
from tools.gpu.timing.attention import Batch, filled_caches
from tools.gpu.timing.gemms import grouped_mm_experts
from tools.gpu.timing.shapes import Model, Shapes
from tools.gpu.timing.weights import random_weight
from tools.gpu.timing.workload import Comparison, Workload, normal
from tools.gpu.torch_target import TorchTarget

# The step cycles through this many layers, which are far larger than the L2 cache and fit any card.
_DISTINCT_LAYERS = 4
# Small updates keep the tokens' hidden states apart, and so their experts.
_OUTPUT_GAIN = 0.05
_EPSILON = 1e-6


class _Layer:
    def __init__(
        self, target: TorchTarget, model: Model, format: str, sequences: int, length: int
    ) -> None:
        _, hidden_size, size, experts, _, heads, kv_heads, head_dim = model
        weight = partial(random_weight, target, format)
        self.qkv = weight((heads + 2 * kv_heads) * head_dim, hidden_size)
        self.out = weight(hidden_size, heads * head_dim, gain=_OUTPUT_GAIN)
        self.router = random_weight(target, "bfloat16", experts, hidden_size)
        self.gate_up = weight(experts, 2 * size, hidden_size)
        self.down = weight(experts, hidden_size, size, gain=_OUTPUT_GAIN)
        self.keys, self.values = normal(target.device, 2, sequences, kv_heads, length, head_dim)
        self.caches = filled_caches(target, self.keys, self.values)


class _Step:
    def __init__(self, target: TorchTarget, shapes: Shapes, format: str) -> None:
        self.ops, self.model = target.ops, shapes.models[0]
        device, sequences, length = target.device, shapes.usual_batch, shapes.step_length
        hidden_size, head_dim = self.model.hidden_size, self.model.head_dim
        distinct = [
            _Layer(target, self.model, format, sequences, length) for _ in range(_DISTINCT_LAYERS)
        ]
        self.layers = [distinct[i % _DISTINCT_LAYERS] for i in range(shapes.layers)]
        self.embedding = normal(device, shapes.vocab_size, hidden_size)
        head_format = format if format == "bfloat16" else "weight_only_int8"
        self.head = random_weight(target, head_format, shapes.vocab_size, hidden_size)
        self.token_ids = torch.randperm(shapes.vocab_size, device=device)[:sequences].int()
        self.plan = Batch(device, sequences, 1, length, head_dim).plan
        self.positions = self.plan[2] - 1
        self.frequencies = torch.logspace(0, -6, head_dim // 2, device=device)
        self.norm, self.head_norm = (torch.ones(n, device=device) for n in (hidden_size, head_dim))
        self.routings: list[torch.Tensor] = []

    def ours(self, _: int) -> torch.Tensor:
        ops, model, self.routings = self.ops, self.model, []
        rope = ops.rope_table(self.positions, self.frequencies)
        residual = ops.embedding(self.token_ids, self.embedding, dtype="bfloat16")
        x = ops.rms_norm(residual, self.norm, _EPSILON)
        for layer in self.layers:
            qkv = ops.linear(x, layer.qkv.ours)
            qkv = ops.qk_norm(qkv, self.head_norm, self.head_norm, model.heads, model.kv_heads)
            x = ops.paged_attention(qkv, *layer.caches, *self.plan, rope=rope)
            x = ops.linear(x, layer.out.ours)
            x, residual = ops.rms_norm(x, self.norm, _EPSILON, residual=residual)
            logits = ops.linear(x, layer.router.ours, float32_output=True)
            weights, ids = ops.route(logits, model.top_k)
            self.routings.append(ids)
            x = ops.fused_moe(x, weights, ids, layer.gate_up.ours, layer.down.ours)
            x, residual = ops.rms_norm(x, self.norm, _EPSILON, residual=residual)
        logits = ops.linear(x, self.head.ours, float32_output=True)
        ops.sample(logits)
        return logits

    def baseline(self, _: int) -> torch.Tensor:
        model, residual = self.model, self.embedding[self.token_ids]
        angles = (self.positions[:, None] * self.frequencies)[:, None]
        cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()

        def norm(x: Any) -> Any:
            return functional.rms_norm(x, x.shape[-1:], eps=_EPSILON)

        for layer in self.layers:
            qkv = functional.linear(norm(residual), layer.qkv.values)
            qk, v = qkv.unflatten(1, (-1, model.head_dim)).split(model.heads + model.kv_heads, 1)
            a, b = norm(qk).chunk(2, -1)
            q, k = torch.cat([a * cos - b * sin, b * cos + a * sin], -1).tensor_split(
                [model.heads], 1
            )
            layer.keys[:, :, -1], layer.values[:, :, -1] = k, v
            attended = functional.scaled_dot_product_attention(
                q[:, :, None], layer.keys, layer.values, enable_gqa=True
            )
            residual = torch.addmm(residual, attended.flatten(1), layer.out.values.T)
            x = norm(residual)
            best, ids = functional.linear(x, layer.router.values).float().topk(model.top_k)
            experts = layer.gate_up.values, layer.down.values
            residual = residual + grouped_mm_experts(x, best.softmax(-1), ids, *experts)
        logits = functional.linear(norm(residual), self.head.values)
        logits.argmax(-1)
        return logits

    def bytes_read(self) -> float:
        """Counts the caches, the dense weights, and the experts that the step chooses."""
        self.ours(0)
        total: float = self.head.nbytes
        for layer, ids in zip(self.layers, self.routings, strict=True):
            total += sum(
                each.nbytes for each in (layer.qkv, layer.out, layer.router, *layer.caches)
            )
            share = len(ids.unique()) / self.model.experts
            total += share * (layer.gate_up.nbytes + layer.down.nbytes)
        return total


def _compare(target: TorchTarget, shapes: Shapes, format: str) -> Comparison:
    step = _Step(target, shapes, format)
    return Comparison(step.ours, {"torch ops": step.baseline}, step.bytes_read(), elementwise=False)


def workloads(target: TorchTarget, shapes: Shapes) -> Iterator[Workload]:
    model, build = shapes.models[0].name, partial(_compare, target, shapes)
    name = f"decode step, {shapes.usual_batch} sequences of {shapes.step_length}"
    yield Workload(model, name, partial(build, "bfloat16"), goals.DECODE_STEP)
    format = "weight_only_int4"
    yield Workload(model, f"{name}, {format}", partial(build, format), relative_to=name)
