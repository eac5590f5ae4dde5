"""The functions that each rank runs for tools/benchmarks/parallel.py."""

import statistics
from collections.abc import Callable

import numpy as np

from paddle_moe import ops, parallel
from paddle_moe.checkpoint.loader import load_decoder
from paddle_moe.checkpoint.locate import locate
from paddle_moe.checkpoint.zoo import read_spec
from paddle_moe.decoder.weights import Precision
from paddle_moe.layers import MoE
from paddle_moe.ops.device import Device
from paddle_moe.ops.native import paddle
from paddle_moe.parallel.exchange import Exchange
from tools.benchmarks.support.per_expert import PerExpertExchange, PerExpertMoE
from tools.benchmarks.support.report import GRANITE, seconds
from tools.benchmarks.support.slow_link import bytes_on_link

_ROUNDS = 5


def _noise(rank: int, *shape: int) -> paddle.Tensor:
    return paddle.to_tensor(np.random.default_rng(rank).standard_normal(shape, np.float32))


def bytes_sent(tokens: int, hidden: int, experts: int, top_k: int) -> int:
    """Returns the bytes that this rank sends in one dispatch and combine, under uniform routing."""
    ranks = parallel.join(tensor_parallel_degree=1)
    exchange = Exchange(ranks, experts, Device.named("cpu"))
    routing = ops.route(_noise(ranks.rank, tokens, experts), top_k)
    exchange(lambda x, *_: x, _noise(ranks.rank, tokens, hidden), *routing)
    return ranks.data.bytes_sent


def time_on_link(ranks: parallel.Ranks, step: Callable[[], object]) -> tuple[float, float]:
    """Returns the slower rank's median seconds, and the mean bytes that a rank sent in a step."""
    step()
    times, before = [], bytes_on_link()
    for _ in range(_ROUNDS):
        ranks.all_gather_object(None)
        times.append(max(ranks.all_gather_object(seconds(step))))
    sent = statistics.mean(ranks.all_gather_object(bytes_on_link() - before)) / _ROUNDS
    return statistics.median(times), sent


def granite_layer() -> dict[str, tuple[float, float]]:
    ranks, device, folder = parallel.join(1, 2), Device.named("cpu"), locate(GRANITE)
    decoder = load_decoder(folder, read_spec(folder), Precision(device, "a8w8"), False, ranks)
    layer = decoder.moe_layers[len(decoder.spec.layers) // 2]
    x, results, outputs = _noise(ranks.rank, 512, decoder.spec.hidden_size), {}, []
    for name, kind in (("per expert", PerExpertExchange), ("no redundancy", Exchange)):
        layer.exchange = kind(ranks, layer.spec.num_experts, device)
        outputs.append(layer(x).numpy())
        results[name] = time_on_link(ranks, lambda: layer(x))
    layer.exchange = Exchange(parallel.Ranks(), layer.spec.num_experts, device)
    own = paddle.to_tensor(np.arange(layer.spec.num_experts, dtype=np.int32) % layer.down.shape[0])
    layer.exchange.expert_map = own
    results["none: as much arithmetic alone"] = time_on_link(ranks, lambda: layer(x))
    np.testing.assert_allclose(outputs[0], outputs[1], atol=1e-4 * np.abs(outputs[0]).max())
    return results


def training_step() -> dict[str, tuple[float, float]]:
    ranks, results = parallel.join(1, 2), {}
    x = _noise(ranks.rank, 2048, 1024)
    gradient, x.stop_gradient = x / x.size, False
    for name, layer in {
        "per expert": PerExpertMoE(1024, 128, 64, 8, gated=False, ranks=ranks),
        "no redundancy": MoE(1024, 128, 64, 8, gated=False, ranks=ranks),
        "and a latent of 256": MoE(1024, 128, 64, 8, latent_size=256, ranks=ranks),
        # As in the paper, an expert's two widths are swapped, which keeps its parameter count.
        "and the BigMac twin": MoE(1024, 1024, 64, 8, latent_size=128, ranks=ranks),
    }.items():
        optimizer = paddle.optimizer.SGD(1e-3, layer.parameters())

        def step(layer: MoE = layer, optimizer: paddle.optimizer.SGD = optimizer) -> None:
            paddle.autograd.backward([layer(x)], [gradient])
            optimizer.step()
            optimizer.clear_grad(set_to_zero=False)

        results[name] = time_on_link(ranks, step)
    return results
