"""Times each op beside the same work in plain Paddle, and prints a Markdown table.

python -m tools.benchmarks.ops
"""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from paddle_moe import ops
from paddle_moe.ops.native import paddle
from tools.benchmarks.support.report import make_parser, print_heading, print_row, seconds

Work = Callable[[], object]
# A name, and the work in plain Paddle, with our op, and (if it takes them) with packed weights.
Case = tuple[str, Work, Work, Work | None]
functional = paddle.nn.functional


def milliseconds(work: Work) -> float:
    work()
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.5:
        times.append(seconds(work))
    return 1e3 * statistics.median(times)


def expert_loop(x: Any, weights: Any, ids: Any, gate_up: Any, down: Any) -> Any:
    out = paddle.zeros_like(x)
    for expert in paddle.unique(ids).tolist():
        pairs = paddle.nonzero(ids == expert)
        gate, up = paddle.matmul(
            paddle.gather(x, pairs[:, 0]), gate_up[expert], transpose_y=True
        ).chunk(2, -1)
        rows = paddle.matmul(functional.silu(gate) * up, down[expert], transpose_y=True)
        out.index_add_(pairs[:, 0], 0, rows * paddle.gather_nd(weights, pairs)[:, None])
    return out


def paddle_route(logits: Any) -> Any:
    best, ids = paddle.topk(logits, 8)
    return functional.softmax(best), ids


def paddle_norm(x: Any, weight: Any) -> Any:
    return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * weight


def paddle_sample(logits: Any) -> Any:
    probabilities, ids = paddle.topk(functional.softmax(logits), logits.shape[-1])
    kept = (probabilities.cumsum(-1) - probabilities < 0.9).astype("float32")
    return paddle.take_along_axis(ids, paddle.multinomial(probabilities * kept), -1)


def paddle_delta_rule(x: Any, gates: Any, state: Any) -> Any:
    """Token by token, for x [sequences, tokens, 3, heads, dim], with A_log and dt_bias of 0."""
    q, k = (functional.normalize(x[:, :, part], axis=-1) for part in (0, 1))
    b, a = gates[..., None, None].chunk(2, 2)
    beta, decay, rows = functional.sigmoid(b), paddle.exp(-functional.softplus(a)), []
    for t in range(x.shape[1]):
        state, key = state * decay[:, t], k[:, t, :, None]
        state += key.mT * (beta[:, t] * (x[:, t, 2, :, None] - key @ state))
        rows.append(q[:, t, :, None] @ state * x.shape[-1] ** -0.5)
    return paddle.stack(rows, 1)


def recurrence_case(sequences: int, tokens: int) -> Case:
    x, gates = paddle.randn([sequences, tokens, 3, 32, 128]), paddle.randn([sequences, tokens, 64])
    state, zeros = paddle.zeros([sequences, 32, 128, 128]), paddle.zeros([32])
    starts = paddle.arange(sequences + 1, dtype="int32") * tokens
    slots = paddle.arange(sequences, dtype="int32")
    writes = paddle.full([sequences, tokens], -1, "int32")
    writes[:, -1] = slots
    inputs = x.flatten(2).flatten(0, 1), gates.flatten(0, 1), zeros, zeros, state
    return (
        f"recurrence, delta rule, {sequences} × {tokens} tokens, 32 heads of 128",
        partial(paddle_delta_rule, x, gates, state),
        partial(ops.recurrence, *inputs, starts, slots, writes.flatten(), rule="delta"),
        None,
    )


def cases() -> Iterator[Case]:
    gate_up, down = paddle.randn([64, 1024, 1024]) / 32, paddle.randn([64, 1024, 512]) / 32
    packed = ops.pack(gate_up), ops.pack(down)
    for tokens in (1, 64, 4096):
        inputs = (paddle.randn([tokens, 1024]), *ops.route(paddle.randn([tokens, 64]), 8))
        yield (
            f"fused_moe, {tokens} × 1,024, top 8 of 64 experts of 512",
            partial(expert_loop, *inputs, gate_up, down),
            partial(ops.fused_moe, *inputs, gate_up, down),
            partial(ops.fused_moe, *inputs, *packed),
        )
    weight = paddle.randn([4096, 11008])
    for tokens in (1, 512):
        x = paddle.randn([tokens, 11008])
        yield (
            f"linear, {tokens} × 11,008 → 4,096",
            partial(paddle.matmul, x, weight, transpose_y=True),
            partial(ops.linear, x, weight),
            partial(ops.linear, x, ops.pack(weight)),
        )
    for queries, keys in ((128, 128), (2048, 2048), (1, 4096)):
        q, k, v = (paddle.randn([1, count, 16, 128]) for count in (queries, keys, keys))
        yield (
            f"attention, {queries} queries, {keys} keys, 16 heads of 128",
            partial(functional.scaled_dot_product_attention, q, k, v, is_causal=queries > 1),
            partial(ops.attention, q, k, v),
            None,
        )
    for tokens in (1, 4096):
        x, scale = paddle.randn([tokens, 4096]), paddle.ones([4096])
        ours: Work = partial(ops.rms_norm, x, scale)
        yield f"rms_norm, {tokens} × 4,096", partial(paddle_norm, x, scale), ours, None
        logits = paddle.randn([tokens, 128])
        ours = partial(ops.route, logits, 8)
        yield f"route, {tokens} × 128, top 8", partial(paddle_route, logits), ours, None
    yield recurrence_case(16, 1)
    yield recurrence_case(1, 256)
    logits = paddle.randn([16, 150_000])
    ones, seeds = paddle.ones([16]), paddle.ones([16, 2], "int64")
    ours = partial(ops.sample, logits, temperature=ones, top_p=ones * 0.9, seeds=seeds)
    yield "sample, 16 × 150,000, top-p 0.9", partial(paddle_sample, logits), ours, None


def main() -> None:
    make_parser(__doc__).parse_args()
    paddle.base.core.set_num_threads(ops.get_num_threads())  # Paddle's default is one thread
    print_heading("Work (float32)", "Paddle, ms", "paddle_moe, ms", "Packed weights, ms")
    for name, *works in cases():
        print_row(name, *(f"{milliseconds(work):.4g}" if work else "" for work in works))


if __name__ == "__main__":
    main()
