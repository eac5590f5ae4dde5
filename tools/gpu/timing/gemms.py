"""Dense layers and experts, with 16-bit and quantised weights."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch
from torch.nn import functional

from tools.gpu.timing import goals
from tools.gpu.timing.shapes import Model, Shapes
from tools.gpu.timing.weights import FOUR_BIT_FORMATS, QUANTIZED_FORMATS, random_weight
from tools.gpu.timing.workload import MAX_CALLS, Comparison, Work, Workload, copies, normal
from tools.gpu.torch_target import TorchTarget


def _swiglu(both: Any) -> Any:
    gate, up = both.chunk(2, -1)
    return functional.silu(gate) * up


def sort_by_expert(ids: Any, count: int) -> tuple[Any, Any]:
    """Returns the order of the (token, expert) pairs, and where each expert's pairs end."""
    experts, order = ids.flatten().sort(stable=True)
    every = torch.arange(count, device=ids.device)
    return order, torch.searchsorted(experts, every, right=True, out_int32=True)


def grouped_mm_experts(x: Any, weights: Any, ids: Any, gate_up: Any, down: Any) -> Any:
    order, ends = sort_by_expert(ids, len(down))
    hidden = _swiglu(torch._grouped_mm(x[order // ids.shape[1]], gate_up.mT, offs=ends))
    rows = torch._grouped_mm(hidden, down.mT, offs=ends)[order.argsort()]
    return torch.bmm(weights[:, None].to(x.dtype), rows.view(*ids.shape, -1))[:, 0]


def _transformers_experts(gate_up: Any, down: Any, kind: str) -> Any:
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

    config = MixtralConfig(num_local_experts=len(down), experts_implementation=kind)
    _, config.hidden_size, config.intermediate_size = down.shape
    with torch.device("meta"):
        block = MixtralExperts(config)
    block.load_state_dict({"gate_up_proj": gate_up, "down_proj": down}, assign=True)
    return block


def _experts(target: TorchTarget, model: Model, format: str, tokens: int) -> Comparison:
    count, hidden_size, size = model.experts, model.hidden_size, model.intermediate_size
    gate_up = random_weight(target, format, count, 2 * size, hidden_size)
    down = random_weight(target, format, count, hidden_size, size)
    x, values = normal(target.device, tokens, hidden_size), (gate_up.values, down.values)
    best, ids = torch.randn(MAX_CALLS, tokens, count, device=x.device).topk(model.top_k)
    weights, ids32 = best.softmax(-1), ids.int()
    baselines: dict[str, Any] = {
        "grouped_mm": lambda i: grouped_mm_experts(x, weights[i], ids[i], *values)
    }
    if format == "bfloat16":
        block = cache(partial(_transformers_experts, *values))
        for kind in ["grouped_mm", "eager"] + ["batched_mm"] * (tokens <= 8):
            baselines[f"transformers {kind}"] = lambda i, k=kind: block(k)(x, ids[i], weights[i])
    share_read = sum(len(each.unique()) for each in ids) / MAX_CALLS / count
    return Comparison(
        lambda i: target.ops.fused_moe(x, weights[i], ids32[i], gate_up.ours, down.ours),
        baselines,
        share_read * (gate_up.nbytes + down.nbytes),
        6 * size * hidden_size * tokens * model.top_k,
    )


def _quantized_linears(format: str, x: Any, outputs: int) -> dict[str, Work]:
    """PyTorch's GEMM for codes of the same width, on random ones."""
    (tokens, inputs), device = x.shape, x.device.type

    def codes(width: int) -> Any:
        make = partial(torch.randint, 64, (outputs, width), dtype=torch.uint8, device=device)
        return copies(device, outputs * width, make)

    if format == "fp8":
        weight, one, fp8 = codes(inputs), torch.ones((), device=device), torch.float8_e4m3fn
        return {
            "scaled_mm": lambda i: _swiglu(
                torch._scaled_mm(x.to(fp8), weight(i).view(fp8).T, one, one, out_dtype=x.dtype)
            )
        }
    if tokens > 64:  # the others are meant for decode, and would take seconds
        return {}
    if format == "weight_only_int8":
        weight, scales = codes(inputs), normal(device, outputs)
        return {
            "int8pack_mm": lambda i: _swiglu(
                torch._weight_int8pack_mm(x, weight(i).view(torch.int8), scales)
            )
        }
    if format not in FOUR_BIT_FORMATS:
        return {}
    pairs, scales = codes(inputs // 2), normal(device, inputs // 128, outputs, 2)
    if device == "cpu":
        multiply, tiled = torch._weight_int4pack_mm_for_cpu, pairs
    else:
        multiply = torch._weight_int4pack_mm
        tiled = cache(lambda i: torch._convert_weight_to_int4pack(pairs(i), 8))
    return {"int4pack_mm": lambda i: _swiglu(multiply(x, tiled(i), 128, scales))}


def _gated_linear(target: TorchTarget, model: Model, format: str, tokens: int) -> Comparison:
    outputs, inputs = 2 * model.intermediate_size, model.hidden_size
    x, make = normal(target.device, tokens, inputs), partial(random_weight, target, format)
    weight = copies(target.device, outputs * inputs / 2, lambda: make(outputs, inputs))
    return Comparison(
        lambda i: target.ops.linear(x, weight(i).ours, activation="silu", gated=True),
        {"linear": lambda i: _swiglu(functional.linear(x, weight(i).values))},
        weight(0).nbytes,
        2 * tokens * outputs * inputs,
        _quantized_linears(format, x, outputs),
    )


def workloads(target: TorchTarget, shapes: Shapes) -> Iterator[Workload]:
    for model in shapes.models:
        kind, compare = ("experts", _experts) if model.experts else ("gate and up", _gated_linear)
        for tokens in (*shapes.batches, shapes.length):
            name, build = f"{kind}, {tokens} tokens", partial(compare, target, model, tokens=tokens)
            is_prefill = tokens == shapes.length
            goal = goals.MOE_PREFILL if is_prefill and model.experts else ""
            yield Workload(model.name, name, partial(build, "bfloat16"), goal)
            if tokens not in (1, shapes.usual_batch, shapes.length):
                continue
            for format in QUANTIZED_FORMATS:
                goal = goals.FOUR_BITS if format in FOUR_BIT_FORMATS and not is_prefill else ""
                yield Workload(model.name, f"{name}, {format}", partial(build, format), goal, name)
