"""Times the kernels against PyTorch at the shapes of real models, after comparing results."""

import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from tools.gpu.torch_target import TorchTarget

# A workload takes the index of a variant of its inputs.
Work = Callable[[int], torch.Tensor]


class Model(NamedTuple):
    name: str
    hidden_size: int
    intermediate_size: int
    experts: int
    top_k: int
    heads: int
    kv_heads: int
    head_dim: int = 128


MODELS = [
    Model("Qwen3-30B-A3B", 2048, 768, 128, 8, 32, 4),
    Model("Mixtral-8x7B", 4096, 14336, 8, 2, 32, 8),
    Model("Llama-2-7B", 4096, 11008, 0, 0, 32, 32),
]
TINY_MODELS = [
    Model("tiny MoE", 64, 32, 4, 2, 4, 2, 32),
    Model("tiny dense", 64, 32, 0, 0, 2, 2, 32),
]
# Calls cycle through this many routings, so that they do not find their experts in the L2 cache.
_VARIANTS = 8


class Comparison(NamedTuple):
    name: str
    ours: Work
    baselines: dict[str, Work]
    bytes_read: float
    operations: float


def _seconds(work: Work, *, on_gpu: bool, graph: bool) -> float:
    """Returns a call's best time. With `graph` it runs as a CUDA graph, without Python."""

    def all_variants() -> None:
        for variant in range(_VARIANTS):
            work(variant)

    run, times = all_variants, []
    run()
    if graph and on_gpu:
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            all_variants()
        run = captured.replay
    wait = torch.cuda.synchronize if on_gpu else torch.cpu.synchronize
    for _ in range(5 if on_gpu else 1):
        wait()
        start = time.perf_counter()
        run()
        wait()
        times.append(time.perf_counter() - start)
    return min(times) / _VARIANTS


def _weight(device: str, *shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device).mul_(shape[-1] ** -0.5)


def _experts(ops: Any, top_k: int, x: Any, gate_up: Any, down: Any) -> Comparison:
    best, ids = torch.randn(_VARIANTS, len(x), len(down), device=x.device).topk(top_k)
    weights, ids32 = best.softmax(-1), ids.int()
    block = cache(partial(_transformers_experts, gate_up, down))
    baselines: dict[str, Any] = {
        "grouped_mm": lambda v: _grouped_mm_experts(x, weights[v], ids[v], gate_up, down)
    }
    for kind in ["grouped_mm", "eager"] + ["batched_mm"] * (len(x) <= 8):
        baselines[f"transformers {kind}"] = lambda v, kind=kind: block(kind)(x, ids[v], weights[v])
    expert_size = gate_up[0].numel() + down[0].numel()
    return Comparison(
        f"experts, {len(x)} tokens",
        lambda v: ops.fused_moe(x, weights[v], ids32[v], gate_up, down),
        baselines,
        2 * expert_size * sum(len(variant.unique()) for variant in ids) / _VARIANTS,
        2 * expert_size * len(x) * top_k,
    )


def _gated_linear(ops: Any, x: Any, weight: Any) -> Comparison:
    return Comparison(
        f"gate and up, {len(x)} tokens",
        lambda _: ops.linear(x, weight, activation="silu", gated=True),
        {"linear": lambda _: _swiglu(functional.linear(x, weight))},
        weight.nbytes,
        2 * len(x) * weight.numel(),
    )


def _attention(
    target: TorchTarget, model: Model, sequences: int, queries: int, length: int
) -> Comparison:
    """Our time includes RoPE (by a zero angle) and the cache write; the baseline's does not."""
    heads, kv_heads, head_dim = model.heads, model.kv_heads, model.head_dim
    normal = partial(torch.randn, dtype=torch.float16, device=target.device)
    arange = partial(torch.arange, dtype=torch.int32, device=target.device)
    q = normal(sequences, heads, queries, head_dim)
    k, v = kv = normal(2, sequences, kv_heads, length, head_dim)
    new = torch.cat([q, k[:, :, -queries:], v[:, :, -queries:]], 1).transpose(1, 2)
    qkv = new.reshape(sequences * queries, -1).contiguous()
    blocks = kv.unflatten(3, (-1, 64)).transpose(2, 3).flatten(1, 2)
    caches = blocks.clone(memory_format=torch.contiguous_format)
    tables, lengths = arange(len(caches[0])).view(sequences, -1), arange(sequences).fill_(length)
    plan = tables, arange(sequences + 1) * queries, lengths
    rope = (arange(head_dim) < head_dim // 2).float().repeat(len(qkv), 1)

    def ours(_: int) -> torch.Tensor:
        out = target.ops.paged_attention(qkv, *caches, *plan, rope=rope)
        return out.view(sequences, queries, heads, head_dim).transpose(1, 2)

    def sdpa(_: int) -> torch.Tensor:
        return functional.scaled_dot_product_attention(
            q, k, v, is_causal=queries > 1, enable_gqa=heads != kv_heads
        )

    backends = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION
    return Comparison(
        f"attention, {sequences} x {queries} queries, {length} keys",
        ours,
        {f"sdpa {backend.name.lower()}": sdpa_kernel(backend)(sdpa) for backend in backends},
        kv.nbytes,
        4 * sequences * heads * head_dim * queries * (length - (queries - 1) / 2),
    )


def _comparisons(target: TorchTarget, model: Model) -> Iterator[Comparison]:
    device, on_gpu = target.device, target.device == "cuda"
    gate_up = _weight(device, model.experts or 1, 2 * model.intermediate_size, model.hidden_size)
    down = _weight(device, model.experts, model.hidden_size, model.intermediate_size)
    for tokens in [1, 16, 64, 4096] if on_gpu else [1, 40]:
        x = torch.randn(tokens, model.hidden_size, dtype=torch.bfloat16, device=device)
        if model.experts:
            yield _experts(target.ops, model.top_k, x, gate_up, down)
        else:
            yield _gated_linear(target.ops, x, gate_up[0])
    batch, length = (64, 4096) if on_gpu else (2, 128)
    yield _attention(target, model, batch, 1, length)
    yield _attention(target, model, 1, length, length)


def _swiglu(both: Any) -> Any:
    gate, up = both.chunk(2, -1)
    return functional.silu(gate) * up


def _grouped_mm_experts(x: Any, weights: Any, ids: Any, gate_up: Any, down: Any) -> Any:
    experts, order = ids.flatten().sort()
    ends = torch.searchsorted(
        experts, torch.arange(len(down), device=x.device), right=True, out_int32=True
    )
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


def _can_be_captured(work: Work) -> bool:
    """Checks that the work never synchronises, as a failed capture can break the device."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        work(0)
    except RuntimeError:
        return False
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return True


@torch.no_grad()
def report(target: TorchTarget) -> Iterator[str]:
    """Yields a Markdown table. Raises AssertionError if a result differs from a baseline's."""
    on_gpu = target.device == "cuda"
    seconds = partial(_seconds, on_gpu=on_gpu)
    source, copy = _weight(target.device, 2, 1 << (29 if on_gpu else 16))
    bandwidth = 2 * source.nbytes / seconds(lambda _: copy.copy_(source), graph=False)
    yield f"Copy bandwidth: {bandwidth / 1e9:.0f} GB/s\n"
    yield "| Model | Work | µs | Of bandwidth | TFLOP/s | Fastest baseline | Its µs | Ratio |"
    yield "| --- | --- | ---: | ---: | ---: | --- | ---: | ---: |"
    failures = {}
    for model in MODELS if on_gpu else TINY_MODELS:
        for comparison in _comparisons(target, model):
            result, baseline_times = comparison.ours(0), {}
            for name, baseline in comparison.baselines.items():
                try:
                    expected = baseline(0)
                    graph = on_gpu and _can_be_captured(baseline)
                    baseline_times[name] = seconds(baseline, graph=graph)
                except (ImportError, RuntimeError) as error:
                    failures[name] = str(error).partition("\n")[0]
                    continue
                # Both sides round intermediates to 16 bits, so this catches only gross errors.
                torch.testing.assert_close(result.float(), expected.float(), atol=0.08, rtol=0.05)
            ours = seconds(comparison.ours, graph=True)
            name, theirs = min(
                baseline_times.items(), key=lambda pair: pair[1], default=("none", float("nan"))
            )
            yield (
                f"| {model.name} | {comparison.name} | {ours * 1e6:.1f} "
                f"| {comparison.bytes_read / ours / bandwidth:.0%} "
                f"| {comparison.operations / ours / 1e12:.1f} | {name} "
                f"| {theirs * 1e6:.1f} | {theirs / ours:.2f}× |"
            )
    yield from (f"\n{name} did not always run: {reason}" for name, reason in failures.items())
