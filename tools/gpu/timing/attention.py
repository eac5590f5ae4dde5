"""Paged attention and MLA. Our times include RoPE and the cache write; the baselines' do not."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from paddle_moe.formats import KV_CACHE_TYPES, cache_row_width
from tools.gpu.timing import goals
from tools.gpu.timing.shapes import LatentModel, Model, Shapes
from tools.gpu.timing.weights import random_weight
from tools.gpu.timing.workload import Comparison, Work, Workload, arange, copies, normal
from tools.gpu.torch_target import TorchTarget

_BLOCK_TOKENS = 64


class Batch:
    """Sequences of one length, whose last `queries` tokens are the step's."""

    def __init__(self, device: str, sequences: int, queries: int, length: int, rope_dim: int):
        self.device, self.tokens = device, sequences * queries
        self.blocks = sequences * length // _BLOCK_TOKENS
        self.pairs = self.tokens * (length - (queries - 1) / 2)
        """The number of scores that one head computes."""
        self.plan = (
            arange(device, self.blocks).view(sequences, -1),
            arange(device, sequences + 1) * queries,
            arange(device, sequences).fill_(length),
        )
        self.rope = (arange(device, rope_dim) < rope_dim // 2).float().repeat(self.tokens, 1)
        """The table of a zero angle."""

    def cache(self, heads: int, head_dim: int, dtype: str = "float16") -> torch.Tensor:
        shape = self.blocks, heads, _BLOCK_TOKENS, cache_row_width(head_dim, dtype)
        return torch.zeros(shape, dtype=getattr(torch, dtype), device=self.device)


def _rows(*heads: Any) -> Any:
    """Joins tensors [sequences, heads, tokens, head_dim] into [all tokens, all channels]."""
    return torch.cat([each.transpose(1, 2) for each in heads], 2).flatten(2).flatten(0, 1)


def filled_caches(target: TorchTarget, k: Any, v: Any, kind: str = "float16") -> list[Any]:
    """Only the op knows a cache's layout, so a prefill with a window of one key writes them."""
    sequences, heads, length, head_dim = k.shape
    whole = Batch(target.device, sequences, length, length, 0)
    caches = [whole.cache(heads, head_dim, dtype) for dtype in KV_CACHE_TYPES[kind]]
    tables, starts, lengths = whole.plan
    for s in range(sequences):
        qkv, plan = (
            _rows(*(x[s, None] for x in (k, k, v))),
            (tables[s, None], starts[:2], lengths[:1]),
        )
        target.ops.paged_attention(qkv, *caches, *plan, window=1)
    return caches


def _sdpa(q: Any, k: Any, v: Any) -> Any:
    queries, keys = q.shape[2], k.shape[2]
    mask = causal_lower_right(queries, keys) if 1 < queries < keys else None
    return functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=queries == keys, enable_gqa=q.shape[1] != k.shape[1]
    )


def _with_each_backend(work: Work, *more: SDPBackend) -> dict[str, Work]:
    backends = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, *more
    return {f"sdpa {each.name.lower()}": sdpa_kernel(each)(work) for each in backends}


def _paged(
    target: TorchTarget, model: Model, sequences: int, queries: int, length: int, kind: str
) -> Comparison:
    device, head_dim = target.device, model.head_dim
    q = normal(device, sequences, model.heads, queries, head_dim, dtype=torch.float16)
    k, v = kv = normal(device, 2, sequences, model.kv_heads, length, head_dim, dtype=q.dtype)
    qkv, filled = (
        _rows(q, k[:, :, -queries:], v[:, :, -queries:]),
        filled_caches(target, k, v, kind),
    )
    size = sum(cache.nbytes for cache in filled)
    caches = copies(device, size, lambda: [cache.clone() for cache in filled])
    plain = copies(device, kv.nbytes, kv.clone)
    batch = Batch(device, sequences, queries, length, head_dim)

    def ours(call: int) -> torch.Tensor:
        out = target.ops.paged_attention(qkv, *caches(call), *batch.plan, rope=batch.rope)
        return out.view(sequences, queries, -1, head_dim).transpose(1, 2)

    baselines = _with_each_backend(lambda call: _sdpa(q, *plain(call)))
    return Comparison(ours, baselines, size, 4 * model.heads * head_dim * batch.pairs)


def _latent_decode(
    target: TorchTarget, model: LatentModel, sequences: int, length: int
) -> Comparison:
    device, width = target.device, model.latent_dim + model.rope_dim
    q, keys = (normal(device, sequences, n, width, dtype=torch.half) for n in (model.heads, length))

    def attend(q: Any, keys: Any, cache: Any, batch: Batch) -> Any:
        parts = (*q.split(model.latent_dim, -1), *keys.split(model.latent_dim, -1))
        rows = [part.reshape(batch.tokens, -1).contiguous() for part in parts]
        return partial(target.ops.latent_attention, *rows, cache, *batch.plan, rope=batch.rope)

    whole, step = (Batch(device, sequences, n, length, model.rope_dim) for n in (length, 1))
    filled = whole.cache(1, width)
    attend(keys, keys, filled, whole)()
    ours = copies(device, keys.nbytes, lambda: attend(q, keys[:, -1], filled.clone(), step))
    plain = copies(device, keys.nbytes, keys.clone)

    def absorbed(call: int) -> torch.Tensor:
        scores = (q * width**-0.5) @ plain(call).mT
        return scores.softmax(-1) @ plain(call)[..., : model.latent_dim]

    return Comparison(
        lambda call: ours(call)().view(sequences, model.heads, -1),
        {"absorbed bmm": absorbed},
        keys.nbytes,
        2 * model.heads * (width + model.latent_dim) * step.pairs,
    )


def _latent_prefill(target: TorchTarget, model: LatentModel, length: int) -> Comparison:
    """Both sides' times include the up-projections."""
    device, (_, heads, latent_dim, rope_dim, head_dim) = target.device, model
    widths = heads * head_dim, heads * rope_dim, latent_dim, rope_dim
    q_nope, q_rope, latent, k_rope = inputs = [normal(device, length, each) for each in widths]
    up = random_weight(target, "bfloat16", heads, 2, head_dim, latent_dim).values
    key_up, value_up = up[:, 0].mT.contiguous(), up[:, 1].contiguous()
    q = torch.cat([each.view(1, length, heads, -1) for each in (q_nope, q_rope)], -1)
    batch = Batch(device, 1, length, length, rope_dim)
    paged = batch.cache(1, latent_dim + rope_dim), *batch.plan

    def ours(_: int) -> torch.Tensor:
        out = target.ops.expanded_attention(*inputs, key_up, value_up, *paged, rope=batch.rope)
        return out.view(1, length, heads, -1).transpose(1, 2)

    def expanded(_: int) -> torch.Tensor:
        both = functional.linear(latent, up.view(-1, latent_dim)).view(1, length, heads, -1)
        k_nope, v = both.chunk(2, -1)
        k = torch.cat([k_nope, k_rope[None, :, None].expand(-1, -1, heads, -1)], -1)
        return _sdpa(*(each.transpose(1, 2) for each in (q, k, v)))

    # Flash attention needs keys and values of one width, and the CPU has nothing else but `MATH`.
    other = SDPBackend.EFFICIENT_ATTENTION if device == "cuda" else SDPBackend.MATH
    return Comparison(
        ours,
        _with_each_backend(expanded, other),
        sum(each.nbytes for each in (*inputs, up)),
        2 * heads * (2 * head_dim + rope_dim) * batch.pairs + 2 * length * up.numel(),
    )


def workloads(target: TorchTarget, shapes: Shapes) -> Iterator[Workload]:
    length = shapes.length

    def paged(
        model: Model, sequences: int, queries: int, goal: str = "", kind: str = "float16"
    ) -> Workload:
        name = f"attention, {sequences} x {queries} queries, {length} keys"
        name += "" if kind == "float16" else f", {kind} cache"
        build = partial(_paged, target, model, sequences, queries, length, kind)
        return Workload(model.name, name, build, goal)

    for model in shapes.models:
        yield from (paged(model, each, 1, goals.DECODE_ATTENTION) for each in shapes.batches)
        yield paged(model, 1, length, goals.PREFILL_ATTENTION)
        yield from (paged(model, 1, queries) for queries in shapes.few_queries)
        yield paged(model, shapes.usual_batch, shapes.few_queries[0])
        for kind in ("int8", "fp8_hybrid"):
            yield from (paged(model, each, 1, kind=kind) for each in (1, shapes.usual_batch))
    for latent in shapes.latent_models:
        for sequences in shapes.batches:
            name = f"MLA, {sequences} x 1 queries, {length} keys"
            yield Workload(
                latent.name, name, partial(_latent_decode, target, latent, sequences, length)
            )
        name = f"MLA, 1 x {length} queries, {length} keys"
        yield Workload(latent.name, name, partial(_latent_prefill, target, latent, length))
