"""The ops and the layer in plain Paddle and float64, for its autograd to differentiate."""

import numpy as np

from paddle_moe.ops.native import paddle

F = paddle.nn.functional
ACTIVATIONS = {
    None: lambda x: x,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate=True),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x) ** 2,
}


def linear(x, weight, bias=None, *, activation=None, gated=False):
    y = x @ weight.T + (0 if bias is None else bias)
    if not gated:
        return ACTIVATIONS[activation](y)
    gate, up = paddle.split(y, 2, -1)
    return ACTIVATIONS[activation](gate) * up


def route(
    logits, top_k, scoring="softmax", renormalize=True, bias=None, scale=1.0, *, expert_scales=None
):
    scores = F.softmax(logits) if scoring == "softmax" else F.sigmoid(logits)
    ids = paddle.topk(scores + (0 if bias is None else bias), top_k)[1]
    weights = paddle.take_along_axis(scores, ids, 1)
    if expert_scales is not None:
        scale = scale * expert_scales[ids]
    return weights * scale / (weights.sum(1, keepdim=True) if renormalize else 1), ids


def fused_moe(x, weights, ids, gate_up, down, expert_map=None, *, activation="silu", gated=True):
    local = ids if expert_map is None else expert_map[ids]
    return sum(
        (weights * (local == e).astype("float64")).sum(1, keepdim=True)
        * linear(linear(x, gate_up[e], activation=activation, gated=gated), down[e])
        for e in range(len(down))
    )


def rms_norm(x, weight, *, residual=None, x_scale=1.0, sum_scale=1.0):
    total = x if residual is None else (x * x_scale + residual) * sum_scale
    out = total * (total.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight
    return out if residual is None else (out, total)


def attention(q, k, v, causal=True, *, lengths=None, padding_side="right"):
    queries, keys, group = q.shape[1], k.shape[1], q.shape[2] // k.shape[2]
    seen = np.zeros((len(q), 1, queries, keys))
    for b, length in enumerate([keys] * len(q) if lengths is None else lengths.tolist()):
        count = min(queries, length) if causal else queries
        block = np.tri(count, length, length - count if causal else length)
        row, column = (queries - count, keys - length) if padding_side == "left" else (0, 0)
        seen[b, 0, row : row + count, column : column + length] = block
    k, v = (x.repeat_interleave(group, 2) for x in (k, v))
    weights = (
        paddle.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[3] ** -0.5
    ).exp() * paddle.to_tensor(seen)
    return paddle.einsum(
        "bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdim=True).clip(min=1e-100), v
    )


def moe_layer(x, top_k, *, router, gate_up, down, descend=None, ascend=None):
    """Returns the output and the balance loss."""
    logits = linear(x, router)
    weights, ids = route(logits, top_k)
    inputs = x if descend is None else linear(x, descend)
    y = fused_moe(inputs, weights, ids, gate_up, down, gated=gate_up.shape[1] > down.shape[2])
    shares = np.bincount(ids.numpy().ravel(), minlength=len(router)) / ids.size
    balance = len(router) * (paddle.to_tensor(shares) * F.softmax(logits).mean(0)).sum()
    return y if ascend is None else linear(y, ascend), balance
