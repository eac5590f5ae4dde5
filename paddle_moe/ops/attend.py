"""Attention, plain and over a paged cache."""

from paddle_moe.ops.native import call, is_tensor, library, paddle

CACHE_BLOCK_TOKENS: int = library.CACHE_BLOCK_TOKENS


def _scale_attribute(scale: float | None) -> float:
    if scale == 0:
        raise ValueError("scale must not be 0; None gives 1 / sqrt(width)")
    return 0.0 if scale is None else scale


def _is_coded(cache: paddle.Tensor) -> bool:
    return is_tensor(cache) and cache.dtype in (paddle.int8, paddle.uint8)


def attention(
    q: paddle.Tensor,
    k: paddle.Tensor,
    v: paddle.Tensor,
    causal: bool = True,
    *,
    scale: float | None = None,
    lengths: paddle.Tensor | None = None,
    padding_side: str = "right",
) -> paddle.Tensor:
    """Attention over [batch, tokens, heads, width]. k and v may have fewer heads than q.

    `lengths` [batch] counts each sequence's real keys; the rest, on `padding_side`, are never read.
    If `causal`, the queries are the last of the real keys, and padded queries give zeros.
    """
    return call("attention", q, k, v, lengths, causal, padding_side, _scale_attribute(scale))[0]


def rope_table(
    positions: paddle.Tensor, frequencies: paddle.Tensor, scale: float = 1.0
) -> paddle.Tensor:
    """[tokens, 2 * pairs]: the cosines, then the sines, of positions times frequencies, scaled."""
    return call("rope_table", positions, frequencies, scale)[0]


def paged_attention(
    qkv: paddle.Tensor,
    key_cache: paddle.Tensor,
    value_cache: paddle.Tensor,
    block_tables: paddle.Tensor,
    query_starts: paddle.Tensor,
    lengths: paddle.Tensor,
    *,
    rope: paddle.Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
) -> paddle.Tensor:
    """Rotates queries and keys, appends keys and values to the caches, and attends causally.

    qkv is [tokens, query heads | key heads | value heads] for sequences packed without padding.
    Sequence s owns rows query_starts[s] to query_starts[s + 1], the last of its lengths[s] tokens,
    and the cache blocks in block_tables[s]. The caches are [blocks, kv_heads, CACHE_BLOCK_TOKENS,
    width], and only this op knows the order within a block. Returns [tokens, heads * value width].
    An 8-bit cache (int8, or for values uint8, which is E4M3) is 4 wider, for its scales.
    With a `window`, a query sees at most that many keys, its own included.
    """
    tensors = (qkv, key_cache, value_cache, block_tables, query_starts, lengths, rope)
    if window == 0:
        raise ValueError("window must not be 0; None lets a query see every key")
    coded = [_is_coded(key_cache), _is_coded(value_cache)]
    if any(coded):
        return call("coded_attention", *tensors, _scale_attribute(scale), window or 0, *coded)[0]
    if window is None:
        return call("paged_attention", *tensors, _scale_attribute(scale))[0]
    return call("windowed_attention", *tensors, _scale_attribute(scale), window)[0]


def latent_attention(
    q_latent: paddle.Tensor,
    q_rope: paddle.Tensor,
    latent: paddle.Tensor,
    k_rope: paddle.Tensor,
    cache: paddle.Tensor,
    block_tables: paddle.Tensor,
    query_starts: paddle.Tensor,
    lengths: paddle.Tensor,
    *,
    rope: paddle.Tensor,
    scale: float | None = None,
) -> paddle.Tensor:
    """`paged_attention` for MLA, in which all heads share one key, and its start is the value.

    The key is `latent` [tokens, L] and then `k_rope` [tokens, R], rotated. The queries are made
    likewise from q_latent [tokens, heads * L] and q_rope [tokens, heads * R]. The cache is
    [blocks, 1, CACHE_BLOCK_TOKENS, L + R]. Returns [tokens, heads * L].
    """
    tensors = (q_latent, q_rope, latent, k_rope, cache, block_tables, query_starts, lengths, rope)
    return call("latent_attention", *tensors, _scale_attribute(scale))[0]
