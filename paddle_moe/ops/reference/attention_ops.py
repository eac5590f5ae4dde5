"""References and cases for RoPE and attention."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from paddle_moe.formats import cache_row_width
from paddle_moe.ops.reference.cases import Check, Typed, case
from paddle_moe.ops.reference.dense import head_linear
from paddle_moe.ops.reference.formats import as_cached, hadamard_rotation
from paddle_moe.ops.reference.numerics import Array, as_float64, softmax

_BLOCK_TOKENS = 64
# The new tokens of four sequences, in each step of a paged case.
_STEPS = np.array([[63, 150, 1, 0], [1, 130, 1, 2], [1, 1, 1, 1]])


def _attend(
    q: Array,
    k: Array,
    v: Array,
    causal: bool,
    scale: float | None,
    window: int | None = None,
    sinks: Array | None = None,
) -> Array:
    """Attends over one sequence [tokens, heads, head_dim]. Causal queries are its last tokens."""
    q = as_float64(q).transpose(1, 0, 2)
    k, v = (
        np.repeat(as_float64(x).transpose(1, 0, 2), len(q) // x.shape[1], axis=0) for x in (k, v)
    )
    scores = q @ k.transpose(0, 2, 1) * (scale or q.shape[-1] ** -0.5)
    if causal:
        queries, keys = scores.shape[1:]
        distance = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
        scores = np.where((distance >= 0) & (distance < (window or keys)), scores, -np.inf)
    if sinks is not None:
        column = np.broadcast_to(as_float64(sinks)[:, None, None], (*scores.shape[:2], 1))
        scores = np.concatenate([scores, column], axis=-1)
    return (softmax(scores)[..., : v.shape[1]] @ v).transpose(1, 0, 2)


def attention(
    q: Array,
    k: Array,
    v: Array,
    causal: bool = True,
    *,
    scale: float | None = None,
    lengths: Array | None = None,
    padding_side: str = "right",
) -> Array:
    def unpadded(count: int) -> slice:
        return slice(-count, None) if padding_side == "left" else slice(count)

    out = np.zeros((*q.shape[:3], v.shape[3]))
    for b, length in enumerate([k.shape[1]] * len(q) if lengths is None else lengths):
        if length > 0:
            queries = unpadded(min(length, q.shape[1])) if causal else slice(None)
            keys = unpadded(length)
            out[b, queries] = _attend(q[b, queries], k[b, keys], v[b, keys], causal, scale)
    return out


@case("attention, {} heads of {}", (18, 32), (3, 128), (1, 200))
def _check_attention(check: Check, heads: int, head_dim: int) -> None:
    k, v = check.normal(2, 140, 1, head_dim), check.normal(2, 140, 1, head_dim - 8)
    for queries, causal in ((1, True), (70, True), (20, False)):
        q = check.normal(2, queries, heads, head_dim)
        check(
            attention, q, k, v, causal, lengths=np.array([140, 33], np.int32), padding_side="left"
        )


@case("attention with split keys")
def _check_split_attention(check: Check) -> None:
    k, v = check.normal(1, 800, 1, 64), check.normal(1, 800, 1, 64)
    for queries in (1, 5):
        check(attention, check.normal(1, queries, 8, 64), k, v)


def rope_table(positions: Array, frequencies: Array, scale: float = 1.0) -> Array:
    # The angle is rounded to float32, as in the code that the models were trained with.
    angles = as_float64(np.outer(positions.astype(np.float32), frequencies.astype(np.float32)))
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=-1) * scale


@case("rope_table", dtypes=("float32",))
def _check_rope_table(check: Check) -> None:
    frequencies = np.geomspace(1, 1e-6, 72, dtype=np.float32)
    check(rope_table, np.array([0, 9, 131071], np.int32), frequencies)


def apply_rope(heads: Array, rope: Array) -> Array:
    cosines, sines = np.split(as_float64(rope)[:, None], 2, axis=-1)
    a, b, rest = np.split(heads, [cosines.shape[-1], rope.shape[-1]], axis=-1)
    return np.concatenate([a * cosines - b * sines, b * cosines + a * sines, rest], axis=-1)


def paged_attention(
    qkv: Array,
    key_cache: Array,
    value_cache: Array,
    block_tables: Array,
    query_starts: Array,
    lengths: Array,
    *,
    rope: Array | None = None,
    scale: float | None = None,
    window: int | None = None,
    sinks: Array | None = None,
    read_only: bool = False,
) -> Array:
    """Writes to the caches, whose blocks here are plain [tokens, head_dim] arrays."""
    _, kv_heads, block_tokens, qk_head_dim = key_cache.shape
    v_head_dim = value_cache.shape[3]
    new_heads = 0 if read_only else kv_heads
    cuts = qkv.shape[1] - new_heads * np.array([qk_head_dim + v_head_dim, v_head_dim])
    q, k, v = np.split(as_float64(qkv), cuts, axis=1)
    q = q.reshape(len(qkv), q.shape[1] // qk_head_dim, qk_head_dim)
    k, v = k.reshape(len(qkv), new_heads, qk_head_dim), v.reshape(len(qkv), new_heads, v_head_dim)
    if rope is not None:
        q, k = apply_rope(q, rope), apply_rope(k, rope)
    out = np.zeros((*q.shape[:2], v_head_dim))
    for table, start, end, length in zip(
        block_tables, query_starts, query_starts[1:], lengths, strict=False
    ):
        if start == end:
            continue
        block, slot = np.divmod(np.arange(length), block_tokens)
        if not read_only:
            new = slice(start - end, None)
            key_cache[table[block[new]], :, slot[new]] = k[start:end]
            value_cache[table[block[new]], :, slot[new]] = v[start:end]
        keys, values = key_cache[table[block], :, slot], value_cache[table[block], :, slot]
        out[start:end] = _attend(q[start:end], keys, values, True, scale, window, sinks)
    return out.reshape(len(qkv), q.shape[1] * v_head_dim)


def latent_attention(
    q_latent: Array,
    q_rope: Array,
    latent: Array,
    k_rope: Array,
    cache: Array,
    block_tables: Array,
    query_starts: Array,
    lengths: Array,
    *,
    rope: Array,
    scale: float | None = None,
    selected: Array | None = None,
) -> Array:
    def joined(latents: Array, rope_part: Array) -> Array:
        shape = (len(latent), latents.shape[1] // latent.shape[1])
        rotated = apply_rope(as_float64(rope_part).reshape(*shape, k_rope.shape[1]), rope)
        heads = np.concatenate([latents.reshape(*shape, latent.shape[1]), rotated], axis=-1)
        return heads.reshape(len(latent), shape[1] * cache.shape[3])

    qkv = np.concatenate([joined(q_latent, q_rope), joined(latent, k_rope), latent], axis=-1)
    values = cache[..., : latent.shape[1]]
    out = paged_attention(qkv, cache, values, block_tables, query_starts, lengths, scale=scale)
    if selected is not None:
        q = joined(q_latent, q_rope)
        for row, blocks, slots in _visible_keys(block_tables, query_starts, lengths):
            keys = cache[blocks, :, slots][selected[row, : len(slots)]]
            heads = q[row].reshape(1, -1, cache.shape[3])
            out[row] = _attend(heads, keys, keys[..., : latent.shape[1]], False, scale).ravel()
    return out


def _visible_keys(
    block_tables: Array, query_starts: Array, lengths: Array
) -> Iterator[tuple[int, Array, Array]]:
    """Each query's row, and the cache block and slot of each key that it sees."""
    for table, start, end, length in zip(
        block_tables, query_starts, query_starts[1:], lengths, strict=False
    ):
        for row in range(start, end):
            blocks, slots = np.divmod(np.arange(length - end + row + 1), _BLOCK_TOKENS)
            yield row, table[blocks], slots


def select_keys(
    q: Array,
    k: Array,
    weights: Array,
    cache: Array,
    block_tables: Array,
    query_starts: Array,
    lengths: Array,
    top_k: int,
    *,
    rope: Array | None = None,
) -> Array:
    q, k = as_float64(q).reshape(*weights.shape, k.shape[1]), as_float64(k)[:, None]
    if rope is not None:
        q, k = apply_rope(q, rope), apply_rope(k, rope)
    selected = np.full((len(q), top_k), -1, np.int32)
    for row, blocks, slots in _visible_keys(block_tables, query_starts, lengths):
        cache[blocks[-1], :, slots[-1]] = k[row]
        scores = np.maximum(cache[blocks, 0, slots] @ q[row].T, 0) @ as_float64(weights[row])
        best = np.lexsort((-scores, ~np.isnan(scores)))[:top_k]
        selected[row, : len(best)] = np.sort(best)
    return selected


def expanded_attention(
    q_nope: Array,
    q_rope: Array,
    latent: Array,
    k_rope: Array,
    key_up: Array,
    value_up: Array,
    cache: Array,
    block_tables: Array,
    query_starts: Array,
    lengths: Array,
    *,
    rope: Array,
    scale: float | None = None,
    max_blocks: int | None = None,
) -> Array:
    inputs = head_linear(q_nope, key_up), q_rope, latent, k_rope
    plan = block_tables, query_starts, lengths
    scale = scale or (key_up.shape[2] + k_rope.shape[1]) ** -0.5
    return head_linear(latent_attention(*inputs, cache, *plan, rope=rope, scale=scale), value_up)


def exactly_cacheable_keys(keys: Array, rope: Array, latent_dim: int = 0) -> Array:
    """Returns nearby keys [tokens, heads, head_dim] that an int8 cache holds exactly after RoPE.

    With them, float32 and float64 cannot round a tie differently. RoPE skips the latent channels.
    """
    cached = as_cached(keys, "int8", math.gcd(keys.shape[-1], latent_dim, 64))
    inverse = rope * np.repeat([1, -1], rope.shape[-1] // 2)
    cached[..., latent_dim:] = apply_rope(cached[..., latent_dim:], inverse)
    return cached


def _check_paged(
    check: Check,
    op: Callable[..., Array],
    make_inputs: Callable[[Array], Sequence[Array | Typed]],
    cache_shape: tuple[int, int],
    cache_types: tuple[str | None, ...],
    rope_dim: int,
    *weights: Typed,
    steps: Array = _STEPS,
    **options: Any,
) -> None:
    """Runs the steps, each on the inputs that `make_inputs` gives for the step's RoPE table.

    `cache_shape` is (kv_heads, head_dim). A cache whose type is None is not quantised. An option
    that is a function is called with each step's positions.
    """
    tables = check.rng.permutation(20).reshape(4, 5).astype(np.int32)
    float_type = "float32" if check.dtype == "float32" else "float16"

    def stale_cache(dtype: str | None) -> Array:
        """A byte of -1 is NaN both as E4M3 and as part of a scale."""
        width = cache_row_width(cache_shape[1], dtype or float_type)
        shape = (20, cache_shape[0], _BLOCK_TOKENS, width)
        return np.full(shape, -1 if dtype else np.nan).astype(dtype or float_type)

    expected_caches = [stale_cache(None) for _ in cache_types]
    actual_caches = [check.upload(stale_cache(dtype)) for dtype in cache_types]
    for counts, lengths in zip(steps, steps.cumsum(0, np.int32), strict=True):
        positions = np.concatenate(list(map(np.arange, lengths - counts, lengths)))
        rope = rope_table(positions, np.geomspace(1, 1e-4, rope_dim // 2)).astype(np.float32)
        given = {"rope": rope} | {k: v(positions) if callable(v) else v for k, v in options.items()}
        inputs = [
            x if isinstance(x, Typed) else check.rounded(x.reshape(len(x), -1))
            for x in make_inputs(given["rope"])
        ]
        inputs += weights
        plan = (tables, np.cumsum([0, *counts], dtype=np.int32), lengths)
        actual = getattr(check.target.ops, op.__name__)(
            *map(check.upload, [*inputs, *actual_caches, *plan]),
            **{name: check.upload(value) for name, value in given.items()},
        )
        expected = op(*(x.values for x in inputs), *expected_caches, *plan, **given)
        check.compare(op.__name__, actual, expected)


@case(
    "paged_attention, {} and {} heads of {}", (6, 2, 64), (7, 1, 96, 70), (2, 2, 128), (2, 1, 256)
)
@case("paged_attention, {} and {} heads of {}", (1, 1, 512, 20), dtypes=("float32", "bfloat16"))
@case(
    "paged_attention with {5} values",
    (2, 1, 80, None, "int8", "int8"),
    (2, 1, 128, None, None, "uint8"),
)
@case("paged_attention with sinks", (4, 2, 64, None, None, None, True), dtypes=("bfloat16",))
def _check_paged_attention(
    check: Check,
    heads: int,
    kv_heads: int,
    head_dim: int,
    window: int | None = None,
    key_type: str | None = None,
    value_type: str | None = None,
    has_sinks: bool = False,
) -> None:
    def make_inputs(rope: Array) -> list[Array]:
        q, k, v = (
            check.rng.standard_normal((len(rope), n, head_dim)) for n in (heads, kv_heads, kv_heads)
        )
        k = exactly_cacheable_keys(k, rope) if key_type else k
        return [np.hstack([q, k, as_cached(v, value_type) if value_type else v])]

    caches = (kv_heads, head_dim), (key_type, value_type)
    sinks = np.linspace(-1, 8, heads, dtype=np.float32) if has_sinks else None
    _check_paged(check, paged_attention, make_inputs, *caches, head_dim, window=window, sinks=sinks)


def _latent_inputs(
    check: Check, q_dim: int, latent_dim: int, cache_type: str | None, rope: Array, heads: int = 2
) -> list[Array]:
    q = check.rng.standard_normal((len(rope), heads, q_dim + 64))
    k = check.rng.standard_normal((len(rope), 1, latent_dim + 64))
    k = exactly_cacheable_keys(k, rope, latent_dim) if cache_type else k
    return [*np.dsplit(q, [q_dim]), *np.dsplit(k, [latent_dim])]


@case("latent_attention", (512, None))
@case("latent_attention with an int8 cache", (128, "int8"))
def _check_latent_attention(check: Check, latent_dim: int, cache_type: str | None) -> None:
    make_inputs = partial(_latent_inputs, check, latent_dim, latent_dim, cache_type)
    _check_paged(check, latent_attention, make_inputs, (1, latent_dim + 64), (cache_type,), 64)


@case("latent_attention of {} heads over selected keys", (2, None), dtypes=("float32", "float16"))
@case(
    "latent_attention of {} heads over selected int8 keys",
    (2, "int8"),
    (17, "int8"),
    dtypes=("bfloat16",),
)
def _check_selected_attention(check: Check, heads: int, cache_type: str | None) -> None:
    def choose(positions: Array) -> Array:
        return (check.rng.random((len(positions), 18)) * (positions[:, None] + 1)).astype(np.int32)

    make_inputs = partial(_latent_inputs, check, 512, 512, cache_type, heads=heads)
    cache, steps = ((1, 576), (cache_type,), 64), np.array([[20, 0, 1, 2], [1, 1, 1, 1]])
    _check_paged(check, latent_attention, make_inputs, *cache, steps=steps, selected=choose)


@case("select_keys, {} heads of {}", (35, 128, None), dtypes=("bfloat16",))
@case("select_keys, {} heads of {}", (3, 22, None), dtypes=("float32",))
@case("select_keys with an int8 cache", (3, 64, "int8"), dtypes=("float16",))
def _check_select_keys(check: Check, heads: int, head_dim: int, cache_type: str | None) -> None:
    """Small integers and quarter turns make every score exact, and many of them equal."""

    def quarter_turns(positions: Array) -> Array:
        return np.rint(rope_table(positions, np.arange(5) * np.pi / 2)).astype(np.float32)

    def make_inputs(rope: Array) -> list[Array | Typed]:
        shapes = (heads, head_dim), (1, head_dim), (heads,)
        q, k, weights = (check.rng.integers(-2, 3, (len(rope), *shape)) for shape in shapes)
        if cache_type:  # these are the codes, and their scale is 1
            k[..., 0] = 127
            k = exactly_cacheable_keys(hadamard_rotation(k, 64), rope)
        return [q, k, check.rounded(weights, "float32")]

    cache, steps = ((1, head_dim), (cache_type,), 10), np.array([[3, 135, 1, 0], [1, 1, 1, 1]])
    _check_paged(check, select_keys, make_inputs, *cache, steps=steps, top_k=70, rope=quarter_turns)


@case("expanded_attention", (128, None), dtypes=("bfloat16",))
@case("expanded_attention with an int8 cache", (16, "int8"), dtypes=("float32", "float16"))
def _check_expanded_attention(check: Check, head_dim: int, cache_type: str | None) -> None:
    make_inputs = partial(_latent_inputs, check, head_dim, 64, cache_type)
    weights = check.normal(2, 64, head_dim, scale=1 / 8), check.weight(2, head_dim, 64)
    cache = (1, 128), (cache_type,), 64
    _check_paged(check, expanded_attention, make_inputs, *cache, *weights, max_blocks=9)
