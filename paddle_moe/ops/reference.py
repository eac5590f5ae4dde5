"""Each op in plain NumPy and float64: slow, and written to be read. Arguments match the ops'."""

import itertools
import math

import numpy as np

Array = np.ndarray

_NONLINEARITIES = {
    None: lambda x: x,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * 0.5 * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)),
    "gelu_tanh": lambda x: x * 0.5 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
}


def _wide(array: Array) -> Array:
    return np.asarray(array).astype(np.float64)


def _sigmoid(x: Array) -> Array:
    return np.exp(-np.logaddexp(0, -x))


def _softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _best_first(values: Array) -> Array:
    return np.argsort(-values, axis=-1, kind="stable")


def hadamard_rotation(rows: Array, block: int = 64) -> Array:
    """Every `block` channels times the orthogonal Hadamard matrix, which is its own inverse."""
    matrix: Array = np.ones((1, 1))
    while len(matrix) < block:
        matrix = np.kron(matrix, [[1, 1], [1, -1]])
    return (_wide(rows).reshape(-1, block) @ matrix / math.sqrt(block)).reshape(rows.shape)


def _scaled_to(largest: float, rows: Array) -> tuple[Array, Array]:
    scales = np.abs(rows).max(-1, keepdims=True) / largest
    return rows / np.where(scales > 0, scales, 1), scales


def quantize_a8w8(rows: Array) -> tuple[Array, Array]:
    """(codes, scales) of rows after a Hadamard rotation of every 64 channels, padded to fit.

    The codes are left unrounded, so that a test can tell which of them lie near a tie.
    """
    padded = np.pad(_wide(rows), [(0, 0)] * (rows.ndim - 1) + [(0, -rows.shape[-1] % 64)])
    return _scaled_to(127, hadamard_rotation(padded))


def _fp8_sizes(format: str) -> Array:
    """The values of the codes 0 to 127."""
    bits, bias = {"e4m3": (3, 7), "e5m2": (2, 15)}[format]
    exponents, mantissas = np.divmod(np.arange(128), 2**bits)
    sizes = ((exponents > 0) + mantissas / 2**bits) * 2.0 ** (np.maximum(exponents, 1) - bias)
    special = [np.nan] if format == "e4m3" else [np.inf, np.nan, np.nan, np.nan]
    return np.concatenate([sizes[: -len(special)], special])


def _nearest_fp8(x: Array, format: str) -> Array:
    sizes = _fp8_sizes(format)
    sizes = sizes[np.isfinite(sizes)]
    # Between two codes this is linear, so rounding it breaks a tie towards the even one.
    codes = np.rint(np.interp(np.abs(x), sizes, np.arange(len(sizes))))
    codes = np.where(np.isnan(x), 0x7F if format == "e4m3" else 0x7E, codes)
    return (codes + 128 * np.signbit(x)).astype(np.uint8)


def quantize_fp8(
    x: Array, scales: Array | None = None, format: str = "e4m3"
) -> tuple[Array, Array]:
    """In float32, as the quotient's last bit can decide a code."""
    x, largest = x.astype(np.float32), np.float32(448 if format == "e4m3" else 57344)
    if scales is None:
        peaks = np.where(np.isfinite(x), np.abs(x), 0).max(-1)
        scales = np.where(peaks > 1e-30, peaks / largest, 1).astype(np.float32)
    return _nearest_fp8(_wide(x / scales[..., None]), format), scales


def dequantize_fp8(codes: Array, scales: Array, format: str = "e4m3") -> Array:
    return np.where(codes < 128, 1, -1) * _fp8_sizes(format)[codes % 128] * scales[..., None]


def as_cached(heads: Array, dtype: str, rotation: int = 1) -> Array:
    """What an int8 cache, or a uint8 one of E4M3, keeps of heads [..., width]."""
    codes, scales = _scaled_to(127 if dtype == "int8" else 448, hadamard_rotation(heads, rotation))
    codes = (
        np.rint(codes)
        if dtype == "int8"
        else dequantize_fp8(_nearest_fp8(codes, "e4m3"), np.ones(()))
    )
    return hadamard_rotation(codes * scales, rotation)


def linear(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    gated: bool = False,
    quant_type: str | None = None,
) -> Array:
    x, weight = _wide(x), _wide(weight)
    if quant_type == "a8w8":
        x, weight = (np.rint(codes) * scales for codes, scales in map(quantize_a8w8, (x, weight)))
    out = x @ weight.T + (0 if bias is None else _wide(bias))
    if not gated:
        return _NONLINEARITIES[activation](out)
    gate, up = np.split(out, 2, axis=-1)
    return _NONLINEARITIES[activation](gate) * up


def head_linear(x: Array, weight: Array) -> Array:
    heads = zip(np.split(x, len(weight), axis=-1), weight, strict=True)
    return np.concatenate([linear(*head) for head in heads], axis=-1)


def rms_norm(
    x: Array,
    weight: Array,
    epsilon: float = 1e-6,
    *,
    residual: Array | None = None,
    x_scale: float = 1.0,
) -> Array | tuple[Array, Array]:
    total = _wide(x) if residual is None else _wide(residual) + _wide(x) * x_scale
    out = total / np.sqrt((total**2).mean(-1, keepdims=True) + epsilon) * _wide(weight)
    return out if residual is None else (out, total)


def qk_norm(
    qkv: Array, q_weight: Array, k_weight: Array, heads: int, kv_heads: int, epsilon: float = 1e-6
) -> Array:
    weights = [q_weight] * heads + [k_weight] * kv_heads
    *parts, rest = np.split(qkv, np.cumsum([len(weight) for weight in weights]), axis=-1)
    normed = [rms_norm(*pair, epsilon) for pair in zip(parts, weights, strict=True)]
    return np.concatenate([*normed, rest], axis=-1)


def embedding(
    ids: Array,
    table: Array,
    *,
    scale: float = 1.0,
    first_id: int = 0,
    vocabulary: int | None = None,
) -> Array:
    held = (ids >= first_id) & (ids < first_id + len(table))
    return np.where(held[..., None], _wide(table[np.where(held, ids - first_id, 0)]) * scale, 0)


def route(
    logits: Array,
    top_k: int,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Array | None = None,
    scale: float = 1.0,
    *,
    groups: int = 1,
    top_groups: int | None = None,
    group_top: int = 1,
) -> tuple[Array, Array]:
    scores = _softmax(_wide(logits)) if scoring == "softmax" else _sigmoid(_wide(logits))
    keys = scores + (0 if bias is None else _wide(bias))
    grouped = keys.reshape(len(keys), groups, keys.shape[1] // groups)
    group_keys = np.sort(grouped, axis=-1)[..., -group_top:].sum(-1)
    losers = _best_first(group_keys)[:, top_groups or groups :]
    np.put_along_axis(grouped, losers[..., None], -np.inf, axis=1)
    ids = _best_first(grouped.reshape(keys.shape))[:, :top_k]
    weights = np.take_along_axis(scores, ids, axis=-1)
    return weights * scale / (weights.sum(-1, keepdims=True) if renormalize else 1), ids


def dispatch(
    expert_ids: Array, num_experts: int, expert_map: Array | None = None
) -> tuple[Array, Array, Array]:
    local = (expert_ids if expert_map is None else expert_map[expert_ids]).ravel()
    pairs = np.argsort(local, kind="stable")[(local < 0).sum() :]
    row_tokens, token_rows = np.full((2, local.size), -1)
    row_tokens[: len(pairs)] = pairs // expert_ids.shape[1]
    token_rows[pairs] = np.arange(len(pairs))
    offsets = np.searchsorted(local[pairs], np.arange(num_experts + 1))
    return offsets, row_tokens, token_rows.reshape(expert_ids.shape)


def token_ranks(expert_ids: Array, expert_ranges: Array) -> Array:
    ids, (first, end) = expert_ids[:, :, None], expert_ranges.T
    return np.where(((ids >= first) & (ids < end)).any(1), np.arange(len(first)), len(first))


def tally(expert_ids: Array, counts: Array) -> None:
    np.add.at(counts, expert_ids, 1)


def grouped_matmul(
    x: Array,
    weight: Array,
    offsets: Array,
    row_tokens: Array | None = None,
    *,
    activation: str | None = None,
    gated: bool = False,
    quant_type: str | None = None,
) -> Array:
    rows = x if row_tokens is None else x[row_tokens]
    out = np.zeros((len(rows), weight.shape[1] // (2 if gated else 1)))
    for matrix, start, end in zip(weight, offsets, offsets[1:], strict=False):
        out[start:end] = linear(
            rows[start:end], matrix, activation=activation, gated=gated, quant_type=quant_type
        )
    return out


def transposed_matmul(
    x: Array, weight: Array, offsets: Array, row_tokens: Array | None = None
) -> Array:
    return grouped_matmul(x, weight.transpose(0, 2, 1), offsets, row_tokens)


def grouped_outer(
    left: Array,
    right: Array,
    offsets: Array,
    left_tokens: Array | None = None,
    right_tokens: Array | None = None,
) -> Array:
    left = _wide(left if left_tokens is None else left[left_tokens])
    right = _wide(right if right_tokens is None else right[right_tokens])
    return np.stack([left[a:b].T @ right[a:b] for a, b in itertools.pairwise(offsets)])


def activation_backward(
    sums: Array,
    y_gradient: Array,
    row_weights: Array | None = None,
    *,
    activation: str | None = None,
    gated: bool = False,
) -> tuple[Array, Array, Array]:
    function, step = _NONLINEARITIES[activation], 1e-7
    gate, up = np.split(_wide(sums), 2, axis=-1) if gated else (_wide(sums), np.ones(sums.shape))
    weights, y = 1 if row_weights is None else _wide(row_weights)[:, None], function(gate) * up
    given = _wide(y_gradient) * weights
    parts = [given * up * (function(gate) - function(gate - step)) / step, given * function(gate)]
    return np.hstack(parts[: 1 + gated]), y * weights, (_wide(y_gradient) * y).sum(-1)


def combine(rows: Array, weights: Array, token_rows: Array) -> Array:
    return np.where(
        token_rows[..., None] >= 0, _wide(rows[token_rows]) * _wide(weights)[..., None], 0
    ).sum(1)


def fused_moe(
    x: Array,
    weights: Array,
    expert_ids: Array,
    gate_up: Array,
    down: Array,
    expert_map: Array | None = None,
    *,
    activation: str | None = "silu",
    gated: bool = True,
    quant_type: str | None = None,
) -> Array:
    local = expert_ids if expert_map is None else expert_map[expert_ids]
    out = np.zeros((len(x), down.shape[1]))
    for expert in np.unique(local[local >= 0]):
        tokens, choices = np.nonzero(local == expert)
        hidden = linear(
            x[tokens], gate_up[expert], activation=activation, gated=gated, quant_type=quant_type
        )
        rows = linear(hidden, down[expert], quant_type=quant_type)
        np.add.at(out, tokens, rows * _wide(weights[tokens, choices, None]))
    return out


def add_shared(routed: Array, shared: Array, gate: Array | None = None) -> Array:
    return _wide(routed) + _wide(shared) / (1 if gate is None else 1 + np.exp(-_wide(gate)))


def _attend(
    q: Array, k: Array, v: Array, causal: bool, scale: float | None, window: int | None = None
) -> Array:
    """One sequence, [tokens, heads, width]; causal queries are the last of the keys."""
    q = _wide(q).transpose(1, 0, 2)
    k, v = (np.repeat(_wide(x).transpose(1, 0, 2), len(q) // x.shape[1], axis=0) for x in (k, v))
    scores = q @ k.transpose(0, 2, 1) * (scale or q.shape[-1] ** -0.5)
    if causal:
        queries, keys = scores.shape[1:]
        distance = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
        scores = np.where((distance >= 0) & (distance < (window or keys)), scores, -np.inf)
    return (_softmax(scores) @ v).transpose(1, 0, 2)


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
    def real(count: int) -> slice:
        return slice(-count, None) if padding_side == "left" else slice(count)

    out = np.zeros((*q.shape[:3], v.shape[3]))
    for b, length in enumerate([k.shape[1]] * len(q) if lengths is None else lengths):
        if length > 0:
            queries = real(min(length, q.shape[1])) if causal else slice(None)
            keys = real(length)
            out[b, queries] = _attend(q[b, queries], k[b, keys], v[b, keys], causal, scale)
    return out


def rope_table(positions: Array, frequencies: Array, scale: float = 1.0) -> Array:
    # The angle is a float32 product, as in the code that the models were trained with.
    angles = _wide(np.outer(positions.astype(np.float32), frequencies.astype(np.float32)))
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=-1) * scale


def _rotate(heads: Array, rope: Array) -> Array:
    cosines, sines = np.split(_wide(rope)[:, None], 2, axis=-1)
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
) -> Array:
    """Writes to the caches, whose blocks are here in their logical order, [tokens, width]."""
    _, kv_heads, block_tokens, key_width = key_cache.shape
    value_width = value_cache.shape[3]
    q, k, v = np.split(
        _wide(qkv), [-kv_heads * (key_width + value_width), -kv_heads * value_width], axis=1
    )
    q = q.reshape(len(qkv), q.shape[1] // key_width, key_width)
    k, v = k.reshape(len(qkv), kv_heads, key_width), v.reshape(len(qkv), kv_heads, value_width)
    if rope is not None:
        q, k = _rotate(q, rope), _rotate(k, rope)
    out = np.zeros((*q.shape[:2], value_width))
    for table, start, end, length in zip(
        block_tables, query_starts, query_starts[1:], lengths, strict=False
    ):
        if start == end:
            continue
        block, slot = np.divmod(np.arange(length), block_tokens)
        new = slice(start - end, None)
        key_cache[table[block[new]], :, slot[new]] = k[start:end]
        value_cache[table[block[new]], :, slot[new]] = v[start:end]
        keys, values = key_cache[table[block], :, slot], value_cache[table[block], :, slot]
        out[start:end] = _attend(q[start:end], keys, values, True, scale, window)
    return out.reshape(len(qkv), q.shape[1] * value_width)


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
) -> Array:
    def joined(latents: Array, turning: Array) -> Array:
        shape = (len(latent), latents.shape[1] // latent.shape[1])
        turned = _rotate(_wide(turning).reshape(*shape, k_rope.shape[1]), rope)
        heads = np.concatenate([latents.reshape(*shape, latent.shape[1]), turned], axis=-1)
        return heads.reshape(len(latent), shape[1] * cache.shape[3])

    qkv = np.concatenate([joined(q_latent, q_rope), joined(latent, k_rope), latent], axis=-1)
    values = cache[..., : latent.shape[1]]
    return paged_attention(qkv, cache, values, block_tables, query_starts, lengths, scale=scale)


def sample_probabilities(
    logits: Array,
    *,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    repetition_penalty: float = 1.0,
    history: Array | None = None,
) -> Array:
    """The distribution that `sample` draws from, for one row."""
    logits = _wide(logits)
    if history is not None:
        seen = np.unique(history[history >= 0])
        logits[seen] *= np.where(logits[seen] > 0, 1 / repetition_penalty, repetition_penalty)
    kept = _best_first(logits)[: 1 if temperature == 0 else top_k or None]
    weights = _softmax(logits[kept] / (temperature or 1))
    count = len(kept) if top_p == 1 else np.searchsorted(np.cumsum(weights), top_p) + 1
    probabilities = np.zeros_like(logits)
    probabilities[kept[:count]] = weights[:count] / weights[:count].sum()
    return probabilities


def uniform(seed: int, draw: int) -> float:
    """The number in [0, 1) behind a draw: SplitMix64 from a scrambled seed."""

    def mix(bits: int) -> int:
        bits %= 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return bits ^ bits >> 31

    return (mix(mix(int(seed)) + (int(draw) + 1) * 0x9E3779B97F4A7C15) >> 11) / 2**53


def sample(logits: Array, *, seeds: Array | None = None, **settings: Array) -> tuple[Array, Array]:
    ids = np.zeros(len(logits), np.int64)
    for row in range(len(logits)):
        probabilities = sample_probabilities(
            logits[row], **{name: s[row] for name, s in settings.items()}
        )
        position = 0.0 if seeds is None else uniform(*seeds[row])
        ids[row] = np.searchsorted(np.cumsum(probabilities), position, side="right")
    chosen = _wide(logits)[np.arange(len(ids)), ids]
    return ids, chosen - np.logaddexp.reduce(_wide(logits), axis=-1)
