"""Times the kernels against PyTorch at the shapes of real models, after comparing results."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from tools.gpu.targets import TorchTarget

Work = Callable[[], Any]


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
    """One workload. Each of its functions takes the index of a variant of the inputs."""

    name: str
    ours: Callable[[int], Any]
    baselines: dict[str, Callable[[int], Any]]
    bytes_read: float
    operations: float


class Timer:
    def __init__(self, target: TorchTarget) -> None:
        self.target, self.ops, self.wrap = target, target.ops, target.wrap
        self.on_gpu = target.device == "cuda"

    def normal(self, *shape: int, scale: float = 1.0, dtype: Any = torch.bfloat16) -> Any:
        return torch.randn(shape, dtype=dtype, device=self.target.device).mul_(scale)

    def weight(self, *shape: int) -> Any:
        return self.normal(*shape, scale=shape[-1] ** -0.5)

    def _wait(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def seconds(self, work: Callable[[int], Any], *, graph: bool) -> float:
        """Returns a call's best time. With `graph` it runs as a CUDA graph, without Python."""

        def all_variants() -> None:
            for variant in range(_VARIANTS):
                work(variant)

        run: Work = all_variants
        run()
        if graph and self.on_gpu:
            captured = torch.cuda.CUDAGraph()
            with torch.cuda.graph(captured):
                all_variants()
            run = captured.replay
        times = []
        for _ in range(5 if self.on_gpu else 1):
            start = self._wait()
            run()
            times.append(self._wait() - start)
        return min(times) / _VARIANTS

    def bandwidth(self) -> float:
        source = self.normal(1 << (29 if self.on_gpu else 16))
        copy = torch.empty_like(source)
        return 2 * source.nbytes / self.seconds(lambda _: copy.copy_(source), graph=False)

    def experts(self, model: Model, token_counts: list[int]) -> Iterator[Comparison]:
        gate_up = self.weight(model.experts, 2 * model.intermediate_size, model.hidden_size)
        down = self.weight(model.experts, model.hidden_size, model.intermediate_size)
        for tokens in token_counts:
            yield self._experts_comparison(model, tokens, gate_up, down)

    def _experts_comparison(self, model: Model, tokens: int, gate_up: Any, down: Any) -> Comparison:
        x = self.normal(tokens, model.hidden_size)
        best, ids = self.normal(_VARIANTS, tokens, model.experts, dtype=torch.float32).topk(
            model.top_k
        )
        weights, ids32 = best.softmax(-1), ids.int()
        baselines = {
            "grouped_mm": lambda v: _grouped_mm_experts(x, weights[v], ids[v], gate_up, down)
        }
        for kind in (
            ("grouped_mm", "batched_mm", "eager") if tokens <= 8 else ("grouped_mm", "eager")
        ):
            baselines[f"transformers {kind}"] = partial(
                _transformers_experts, {}, kind, x, weights, ids, gate_up, down
            )
        expert_size = 3 * model.hidden_size * model.intermediate_size
        return Comparison(
            f"experts, {tokens} tokens",
            lambda v: (
                self.ops.fused_moe(*map(self.wrap, (x, weights[v], ids32[v], gate_up, down))).owner
            ),
            baselines,
            2 * expert_size * sum(len(variant.unique()) for variant in ids) / _VARIANTS,
            2 * expert_size * tokens * model.top_k,
        )

    def gated_linear(self, model: Model, tokens: int) -> Comparison:
        x = self.normal(tokens, model.hidden_size)
        weight = self.weight(2 * model.intermediate_size, model.hidden_size)
        return Comparison(
            f"gate and up, {tokens} tokens",
            lambda _: (
                self.ops.linear(
                    self.wrap(x), self.wrap(weight), activation="silu", gated=True
                ).owner
            ),
            {"linear": lambda _: _swiglu(functional.linear(x, weight))},
            weight.nbytes,
            2 * tokens * weight.numel(),
        )

    def attention(self, model: Model, sequences: int, queries: int, length: int) -> Comparison:
        """Our time includes RoPE (by a zero angle) and the cache write; the baseline's does not."""
        heads, kv_heads, head_dim = model.heads, model.kv_heads, model.head_dim
        normal = partial(self.normal, dtype=torch.float16)
        q = normal(sequences, heads, queries, head_dim)
        k, v = normal(2, sequences, kv_heads, length, head_dim)
        new = torch.cat([q, k[:, :, -queries:], v[:, :, -queries:]], 1).transpose(1, 2)
        qkv = new.reshape(sequences * queries, -1).contiguous()
        caches = [
            x.unflatten(2, (-1, 64))
            .transpose(1, 2)
            .flatten(0, 1)
            .clone(memory_format=torch.contiguous_format)
            for x in (k, v)
        ]
        count = partial(torch.arange, dtype=torch.int32, device=self.target.device)
        plan = (
            count(len(caches[0])).view(sequences, -1),
            count(sequences + 1) * queries,
            count(sequences) * 0 + length,
        )
        rope = (count(head_dim) < head_dim // 2).float().repeat(len(qkv), 1)

        def ours(_: int) -> Any:
            out = self.ops.paged_attention(
                *map(self.wrap, (qkv, *caches, *plan)), rope=self.wrap(rope)
            )
            return out.owner.view(sequences, queries, heads, head_dim).transpose(1, 2)

        def baseline(backend: Any, _: int) -> Any:
            with torch.nn.attention.sdpa_kernel(backend):
                return functional.scaled_dot_product_attention(
                    q, k, v, is_causal=queries > 1, enable_gqa=heads != kv_heads
                )

        backends = torch.nn.attention.SDPBackend
        return Comparison(
            f"attention, {sequences} x {queries} queries, {length} keys",
            ours,
            {
                f"sdpa {b.name.lower()}": partial(baseline, b)
                for b in (backends.FLASH_ATTENTION, backends.CUDNN_ATTENTION)
            },
            k.nbytes + v.nbytes,
            4 * sequences * heads * head_dim * queries * (length - (queries - 1) / 2),
        )

    def comparisons(self, model: Model) -> Iterator[Comparison]:
        token_counts, length = ([1, 16, 64, 4096], 4096) if self.on_gpu else ([1, 40], 128)
        if model.experts:
            yield from self.experts(model, token_counts)
        else:
            yield from (self.gated_linear(model, tokens) for tokens in token_counts)
        yield self.attention(model, 64 if self.on_gpu else 2, 1, length)
        yield self.attention(model, 1, length, length)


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


def _transformers_experts(
    built: dict[str, Any],
    kind: str,
    x: Any,
    weights: Any,
    ids: Any,
    gate_up: Any,
    down: Any,
    variant: int,
) -> Any:
    if not built:
        from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

        experts, hidden_size, intermediate_size = down.shape
        config = MixtralConfig(
            hidden_size=hidden_size,
            intermediate_size=intermediate_size,
            num_local_experts=experts,
            experts_implementation=kind,
        )
        with torch.device("meta"):
            built["block"] = MixtralExperts(config)
        built["block"].load_state_dict({"gate_up_proj": gate_up, "down_proj": down}, assign=True)
    return built["block"](x, ids[variant], weights[variant])


def _can_be_captured(work: Work) -> bool:
    """Checks that the work never synchronises, as a failed capture can break the device."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        work()
    except RuntimeError:
        return False
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return True


@torch.no_grad()
def report(target: TorchTarget) -> Iterator[str]:
    """Yields a Markdown table. Raises AssertionError if a result differs from a baseline's."""
    timer = Timer(target)
    bandwidth = timer.bandwidth()
    yield f"Copy bandwidth: {bandwidth / 1e9:.0f} GB/s\n"
    yield "| Model | Work | µs | Of bandwidth | TFLOP/s | Fastest baseline | Its µs | Ratio |"
    yield "| --- | --- | ---: | ---: | ---: | --- | ---: | ---: |"
    failures = {}
    for model in MODELS if timer.on_gpu else TINY_MODELS:
        for comparison in timer.comparisons(model):
            result, baseline_times = comparison.ours(0), {}
            for name, baseline in comparison.baselines.items():
                try:
                    expected = baseline(0)
                    graph = timer.on_gpu and _can_be_captured(partial(baseline, 0))
                    baseline_times[name] = timer.seconds(baseline, graph=graph)
                except (ImportError, RuntimeError) as error:
                    failures[name] = str(error).partition("\n")[0]
                    continue
                # Both sides round intermediates to 16 bits, so this catches only gross errors.
                torch.testing.assert_close(result.float(), expected.float(), atol=0.08, rtol=0.05)
            ours = timer.seconds(comparison.ours, graph=True)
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
