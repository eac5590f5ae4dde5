"""Sampling, and routing with dispatch. Their inputs stay in the L2 cache, as they do in a step."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from tools.gpu.timing.gemms import sort_by_expert
from tools.gpu.timing.shapes import Model, Shapes
from tools.gpu.timing.workload import Comparison, Workload, arange
from tools.gpu.torch_target import TorchTarget

_SETTINGS: dict[str, dict[str, float]] = {
    "greedy": {},
    "temperature": {"temperature": 0.8},
    "top-p": {"temperature": 0.8, "top_p": 0.9},
    "top-k, top-p and penalty": {
        "temperature": 0.8,
        "top_k": 50,
        "top_p": 0.9,
        "repetition_penalty": 1.1,
    },
}


def _torch_sample(
    logits: Any,
    history: Any,
    temperature: float,
    top_k: int = 0,
    top_p: float = 1,
    repetition_penalty: float = 1,
) -> Any:
    if repetition_penalty != 1:
        seen = logits.gather(1, history)
        penalized = torch.where(seen > 0, seen / repetition_penalty, seen * repetition_penalty)
        logits = logits.scatter(1, history, penalized)
    ids = None
    if top_k or top_p < 1:
        logits, ids = logits.topk(top_k) if top_k else logits.sort(descending=True)
    weights = (logits / temperature).softmax(-1)
    if top_p < 1:
        weights = weights * (weights.cumsum(-1) - weights < top_p)
    # Unlike torch.multinomial, this race never waits for the device.
    drawn = (weights / torch.empty_like(weights).exponential_()).argmax(-1, keepdim=True)
    return drawn if ids is None else ids.gather(1, drawn)


def _sample(target: TorchTarget, rows: int, vocab_size: int, settings: Any) -> Comparison:
    device = target.device
    logits = torch.randn(rows, vocab_size, device=device) * 3
    if not settings:
        greedy = {"argmax": lambda _: logits.argmax(-1)}
        return Comparison(lambda _: target.ops.sample(logits)[0], greedy, logits.nbytes)
    history = torch.randint(vocab_size, (rows, 1024), device=device)
    options = {"seeds": arange(device, 2 * rows).long().view(rows, 2)}
    for name, value in settings.items():
        dtype = torch.int32 if name == "top_k" else torch.float32
        options[name] = torch.full((rows,), value, dtype=dtype, device=device)
    if "repetition_penalty" in settings:
        options["history"] = history.int()
    return Comparison(
        lambda _: target.ops.sample(logits, **options)[0],
        {},
        logits.nbytes,
        other_baselines={"torch ops": lambda _: _torch_sample(logits, history, **settings)},
    )


def _route(target: TorchTarget, model: Model, tokens: int) -> Comparison:
    # These have no ties, which PyTorch may break either way.
    logits = torch.rand(tokens, model.experts, device=target.device).argsort() / model.experts

    def ours(_: int) -> torch.Tensor:
        return target.ops.dispatch(target.ops.route(logits, model.top_k)[1], model.experts)[1]

    def baseline(_: int) -> torch.Tensor:
        ids = logits.softmax(-1).topk(model.top_k).indices
        return sort_by_expert(ids, model.experts)[0] // model.top_k

    return Comparison(ours, {"topk and sort": baseline}, logits.nbytes)


def workloads(target: TorchTarget, shapes: Shapes) -> Iterator[Workload]:
    model = shapes.models[0]
    for tokens in (*shapes.batches, shapes.length):
        name = f"route and dispatch, {tokens} tokens"
        yield Workload(model.name, name, partial(_route, target, model, tokens))
    for kind, settings in _SETTINGS.items():
        for rows in shapes.batches:
            build = partial(_sample, target, rows, shapes.vocab_size, settings)
            yield Workload(model.name, f"sampling, {rows} rows, {kind}", build)
