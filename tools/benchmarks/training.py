"""Times forward plus backward of one MoE layer beside plain Paddle and transformers.

    python -m tools.benchmarks.training PYTHON

PYTHON is an interpreter that has torch and transformers.
"""

import subprocess
from collections.abc import Callable
from functools import partial

from paddle_moe import ops
from paddle_moe.layers import MoE
from paddle_moe.ops.native import paddle
from tools.benchmarks.support import ceilings, transformers_moe
from tools.benchmarks.support.report import make_parser, print_heading, print_row
from tools.benchmarks.support.transformers_moe import EXPERTS, HIDDEN, TOP_K, median_seconds


class ExpertLoop(paddle.nn.Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        linear = partial(paddle.nn.Linear, bias_attr=False)
        self.router = linear(HIDDEN, EXPERTS)
        self.gate_ups = paddle.nn.LayerList(linear(HIDDEN, 2 * width) for _ in range(EXPERTS))
        self.downs = paddle.nn.LayerList(linear(width, HIDDEN) for _ in range(EXPERTS))

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        logits, ids = paddle.topk(self.router(x), TOP_K)
        order, counts = paddle.argsort(ids.flatten()), paddle.bincount(ids.flatten()).tolist()
        inputs = paddle.split(paddle.gather(x, order // TOP_K), counts)
        outputs = [
            down(paddle.nn.functional.swiglu(gate_up(rows)))
            for rows, gate_up, down in zip(inputs, self.gate_ups, self.downs, strict=False)
            if len(rows)
        ]
        pairs = paddle.gather(paddle.concat(outputs), paddle.argsort(order))
        weights = paddle.nn.functional.softmax(logits)[:, None]
        return paddle.matmul(weights, pairs.reshape([-1, TOP_K, HIDDEN]))[:, 0]


def _step(layer: paddle.nn.Layer, tokens: int) -> Callable[[], None]:
    x, gradient = paddle.randn([tokens, HIDDEN]), paddle.randn([tokens, HIDDEN])
    x.stop_gradient = False

    def step() -> None:
        paddle.autograd.backward([layer(x)], [gradient])
        layer.clear_gradients(set_to_zero=False)
        x.clear_gradient(False)

    return step


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("python")
    python, threads = parser.parse_args().python, ops.get_num_threads()
    paddle.base.core.set_num_threads(threads)
    machine = ceilings.measure()
    columns = "paddle_moe", "Paddle's loop", "transformers", "Share of float32"
    print_heading("Expert width", "Tokens", *columns, labels=0)
    for width in (128, 512):
        layers = MoE(HIDDEN, width, EXPERTS, TOP_K), ExpertLoop(width)
        for tokens in (64, 2048):
            ours, loop = (median_seconds(_step(layer, tokens)) for layer in layers)
            command = [python, "-m", transformers_moe.__name__, *map(str, (width, tokens, threads))]
            peer = float(subprocess.check_output(command))
            share = 18 * tokens * TOP_K * HIDDEN * width / machine.float32 / ours
            others = (f"{t * 1e3:,.0f} ({t / ours:.1f}×)" for t in (loop, peer))
            print_row(width, f"{tokens:,}", f"{ours * 1e3:,.0f}", *others, f"{share:.0%}")
    print(f"\nMilliseconds, on {threads} threads; {machine}.")


if __name__ == "__main__":
    main()
