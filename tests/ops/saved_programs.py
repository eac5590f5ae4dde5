"""Writes an archive of exported programs, with their inputs and outputs, for test_saved_programs.

    python tests/ops/saved_programs.py tests/data/programs_NAME.zip

An archive is written once, by the version of the ops that it is named for, and is never rewritten.
"""

import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np

from paddle_moe import ops
from paddle_moe.layers import MoE
from paddle_moe.ops.native import call, paddle
from paddle_moe.ops.packing import weight_arguments

rng = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return paddle.to_tensor((rng.standard_normal(shape) * scale).astype(np.float32))


def integers(*values):
    return paddle.to_tensor(np.array(values, np.int32))


class Dense(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        weight = normal(6, 32, scale=0.2)
        self.register_buffer("weight", weight)
        packed = [ops.pack(weight.astype(dtype)) for dtype in ("float32", "float16", "bfloat16")]
        packed += [
            ops.pack(weight, name)
            for name in ("a8w8", "weight_only_int8", "a8w4", "weight_only_int4")
        ]
        for format in ("fp8", "fp8_by_64"):
            codes, scales = ops.quantize_fp8(weight)
            packed.append(ops.PackedWeight([6, 32], format))
            packed[-1].write_rows(codes, 0, scales[:, None])
        self.packed = paddle.nn.LayerList(packed)
        self.heads = ops.pack(normal(4, 3, 8))
        self.floats, self.codes = (ops.PackedWeight([5, 32], name) for name in ("float32", "fp8"))

    def inputs(self):
        return [normal(3, 32), normal(6), integers(5, 0, 3)]

    def forward(self, x, bias, ids):
        codes, scales = ops.quantize_fp8(x)
        # Only `call` returns the tensor that an in-place op wrote.
        [floats] = call("pack", x, *weight_arguments(self.floats), None, 1)
        [fp8] = call("pack", codes, *weight_arguments(self.codes), scales[:, None], 2)
        return [
            *[ops.linear(x, weight) for weight in self.packed],
            floats.astype("int32"),
            fp8.astype("int32"),
            ops.linear(x, self.weight, bias, activation="gelu", gated=True),
            ops.linear(x.astype("float16"), self.weight, float32_output=True),
            ops.head_linear(x, self.heads),
            ops.rms_norm(x, self.weight[0], 0.1),
            *ops.rms_norm(x, self.weight[0], residual=x * x, x_scale=0.3),
            ops.qk_norm(x, bias, bias[:4], 3, 2, 0.2),
            ops.embedding(ids, self.packed[4], scale=2.0, dtype="float16"),
            ops.embedding(ids, self.weight, first_id=2, vocabulary=9),
            ops.dequantize_fp8(codes, scales),
            ops.dequantize_fp8(*ops.quantize_fp8(x, 0.5, "e5m2"), "e5m2", dtype="float16"),
        ]


class Experts(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("gate_up", normal(3, 8, 8, scale=0.3))
        self.register_buffer("down", normal(3, 8, 4, scale=0.3))
        self.packed = paddle.nn.LayerList([ops.pack(self.gate_up), ops.pack(self.down, "a8w8")])

    def inputs(self):
        ranges, counts = integers([0, 3], [3, 8]), paddle.arange(8)
        return [normal(5, 8), normal(8), integers(0, 1, 2, -1, 2, 1, 0, -1), ranges, counts]

    def forward(self, x, bias, expert_map, ranges, counts):
        weights, ids = ops.route(
            x, 2, "sigmoid", False, bias, 2.5, groups=4, top_groups=3, group_top=2
        )
        offsets, row_tokens, token_rows = ops.dispatch(ids, 3, expert_map)
        sums = ops.grouped_matmul(x, self.gate_up, offsets, row_tokens)
        hidden = ops.grouped_matmul(sums, self.packed[0], offsets, activation="silu", gated=True)
        plain = (x, weights, ids, self.gate_up, self.down, expert_map)
        return [
            *ops.route(x, 3),
            *ops.dispatch(ids, 8),
            call("tally", ids, counts)[0] + 0,
            ops.token_ranks(ids, ranges),
            ops.combine(hidden, weights, token_rows),
            ops.fused_moe(x, weights, ids, *self.packed, expert_map, activation="relu2"),
            ops.add_shared(x, x * x, x[:, :1]),
            ops.add_shared(x, x * x),
            ops.transposed_matmul(x, self.down, offsets, row_tokens),
            ops.grouped_outer(x, hidden, offsets, row_tokens),
            *ops.activation_backward(
                sums, hidden, weights.flatten(), activation="gelu_tanh", gated=True
            ),
            *call("fused_moe_backward", *plain, -x, "silu", True),
        ]


class Attention(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", paddle.to_tensor([1.0, 0.1]))

    def inputs(self):
        caches = [paddle.zeros([2, 1, 64, 8], "float32") for _ in range(5)]
        caches += [paddle.zeros([2, 1, 64, 12], dtype) for dtype in ("int8", "uint8")]
        plan = [integers([1], [0]), integers(0, 4, 6), integers(4, 2), integers(0, 1, 2, 3, 0, 1)]
        return [normal(6, 32), *plan, *caches]

    def forward(self, qkv, tables, starts, lengths, positions, k1, v1, k2, v2, latent, k8, v8):
        plan, rope = (tables, starts, lengths), ops.rope_table(positions, self.frequencies, 1.1)
        q, k, v = paddle.split(qkv.reshape([2, 3, 4, 8]), [2, 1, 1], axis=2)
        return [
            ops.paged_attention(qkv, k1, v1, *plan),
            ops.paged_attention(qkv, k2, v2, *plan, rope=rope, scale=0.2, window=2),
            ops.paged_attention(qkv, k8, v8, *plan, rope=rope, window=3),
            ops.latent_attention(
                *paddle.split(qkv[:, :24], [8, 8, 4, 4], axis=1), latent, *plan, rope=rope
            ),
            ops.attention(q, k, v),
            ops.attention(q, k, v, False, scale=0.3, lengths=lengths - 1, padding_side="left"),
        ]


class Sampling(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("ones", paddle.ones([4]))

    def inputs(self):
        history = integers([1, 2], [3, -1], [0, 5], [-1, -1])
        return [normal(4, 9), integers(0, 3, 5, 2), paddle.arange(8).reshape([4, 2]), history]

    def forward(self, logits, top_k, seeds, history):
        options = {"temperature": self.ones, "top_k": top_k, "top_p": self.ones * 0.9}
        options |= {"repetition_penalty": self.ones * 3, "history": history}
        return [*ops.sample(logits), *ops.sample(logits, seeds=seeds, **options)]


class Trainable(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.moe = MoE(8, 4, 4, 2)
        for parameter in self.moe.parameters():
            parameter.set_value(normal(*parameter.shape, scale=0.3))

    def inputs(self):
        return [normal(5, 8)]

    def forward(self, x):
        h = ops.linear(ops.rms_norm(x, x[0]), x.T @ x / 5, x[1], activation="silu")
        h, total = ops.rms_norm(self.moe(h), x[2], residual=x)
        q = ops.linear(h, x.T @ x / 5).reshape([1, 5, 2, 4])
        return [ops.attention(q, q, q).reshape([5, 8]) * total]


def run_loaded(prefix, inputs, trains):
    """The outputs of a saved program, and then the gradient of its input if it `trains`."""
    program = paddle.jit.load(prefix)
    if not trains:
        return program(*inputs)
    program.train()
    inputs[0].stop_gradient = False
    output = program(*inputs)
    output.sum().backward()
    return [output, inputs[0].grad]


def export(layer, prefix):
    inputs, trains = layer.inputs(), isinstance(layer, Trainable)
    arrays = {f"input_{i}": x.numpy() for i, x in enumerate(inputs)}
    specs = [
        paddle.static.InputSpec(x.shape, x.dtype, f"input_{i}", stop_gradient=not trains)
        for i, x in enumerate(inputs)
    ]
    paddle.jit.save(layer, prefix, specs)
    arrays |= {f"output_{i}": y.numpy() for i, y in enumerate(run_loaded(prefix, inputs, trains))}
    np.savez(f"{prefix}.npz", **arrays)


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        zipfile.ZipFile(sys.argv[1], "x", zipfile.ZIP_DEFLATED) as archive,
    ):
        for kind in (Dense, Experts, Attention, Sampling, Trainable):
            export(kind(), f"{folder}/{kind.__name__.lower()}")
        for path in sorted(Path(folder).iterdir()):
            archive.write(path, path.name)
