"""RoPE, and attention with and without a paged KV cache."""

from paddle_moe.ops.native import call, is_tensor, library, paddle
from paddle_moe.ops.packing import Weight, weight_arguments

__all__ = [
    "CACHE_BLOCK_TOKENS",
    "attention",
    "expanded_attention",
    "latent_attention",
    "paged_attention",
    "rope_table",
    "select_keys",
]

CACHE_BLOCK_TOKENS: int = library.CACHE_BLOCK_TOKENS


def _scale_option(scale: float | None) -> float:
    if scale == 0:
        raise ValueError("scale must not be 0; None gives 1 / sqrt(head_dim)")
    return 0.0 if scale is None else scale


def _is_quantized(cache: paddle.Tensor) -> bool:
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
    """Attention over [batch, tokens, heads, head_dim]. k and v may have fewer heads than q.

    `lengths` [batch] counts each sequence's unpadded keys. The padding, on `padding_side`, is never
    read. If `causal`, the queries line up with the last unpadded keys, and padded ones give zeros.
    """
    return call("attention", q, k, v, lengths, causal, padding_side, _scale_option(scale))[0]


def rope_table(
    positions: paddle.Tensor, frequencies: paddle.Tensor, scale: float = 1.0
) -> paddle.Tensor:
    """Returns [tokens, 2 * pairs]: the scaled cosines, then sines, of positions * frequencies."""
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
    sinks: paddle.Tensor | None = None,
    read_only: bool = False,
) -> paddle.Tensor:
    """Applies RoPE to queries and keys, appends keys and values to the caches, and attends.

    qkv is [tokens, query heads | key heads | value heads] for sequences packed without padding.
    Sequence s has lengths[s] tokens in the blocks of block_tables[s], and its newest ones are rows
    query_starts[s] to query_starts[s + 1]. The caches are [blocks, kv_heads, CACHE_BLOCK_TOKENS,
    head_dim], and only this op knows the order within a block. An 8-bit cache (int8, or for values
    uint8, which is E4M3) is 4 wider, for its scales. Attention is causal, and with a sliding
    `window` a query sees at most that many keys, its own included. Blocks that lie wholly before
    the window of a sequence's first query do not affect the result, so they may be freed. `sinks`
    [heads] gives each head one more score in its softmax, which is not scaled and has no value.
    With `read_only`, an earlier call has appended the keys and values, and qkv has only queries.

    Returns [tokens, heads * the values' head_dim].
    """
    tensors = (qkv, key_cache, value_cache, block_tables, query_starts, lengths, rope, sinks)
    if window == 0:
        raise ValueError("window must not be 0; None lets a query see every key")
    quantized = _is_quantized(key_cache), _is_quantized(value_cache)
    options = _scale_option(scale), window or 0, read_only
    return call("paged_attention", *tensors, *options, *quantized)[0]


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
    selected: paddle.Tensor | None = None,
) -> paddle.Tensor:
    """`paged_attention` for MLA, where all heads share one key, whose latent is also the value.

    The key is `latent` [tokens, L] followed by `k_rope` [tokens, R] with RoPE. The queries are made
    likewise from q_latent [tokens, heads * L] and q_rope [tokens, heads * R]. The cache is
    [blocks, 1, CACHE_BLOCK_TOKENS, L + R]. Returns [tokens, heads * L].

    With `selected` [tokens, top_k], as `select_keys` gives it, attention is sparse: a query that
    sees n keys attends only to the positions in the first min(n, top_k) entries of its row.
    """
    tensors = (q_latent, q_rope, latent, k_rope, cache, block_tables, query_starts, lengths, rope)
    return call("latent_attention", *tensors, _scale_option(scale), selected)[0]


def select_keys(
    q: paddle.Tensor,
    k: paddle.Tensor,
    weights: paddle.Tensor,
    cache: paddle.Tensor,
    block_tables: paddle.Tensor,
    query_starts: paddle.Tensor,
    lengths: paddle.Tensor,
    top_k: int,
    *,
    rope: paddle.Tensor | None = None,
) -> paddle.Tensor:
    """The indexer of sparse attention, over a paged cache [blocks, 1, CACHE_BLOCK_TOKENS, D].

    It applies RoPE to q [tokens, heads * D] and k [tokens, D], and appends k to the cache. A key's
    score is the sum over heads of `weights` [tokens, heads] times relu(q . key). Returns int32
    [tokens, top_k]: the positions of the best keys that each query sees, in rising order, and then
    -1 if it sees fewer. The lower position wins a tie.
    """
    tensors = (q, k, weights, cache, block_tables, query_starts, lengths, rope)
    return call("select_keys", *tensors, top_k)[0]


def expanded_attention(
    q_nope: paddle.Tensor,
    q_rope: paddle.Tensor,
    latent: paddle.Tensor,
    k_rope: paddle.Tensor,
    key_up: Weight,
    value_up: Weight,
    cache: paddle.Tensor,
    block_tables: paddle.Tensor,
    query_starts: paddle.Tensor,
    lengths: paddle.Tensor,
    *,
    rope: paddle.Tensor,
    scale: float | None = None,
    max_blocks: int | None = None,
) -> paddle.Tensor:
    """`head_linear(latent_attention(head_linear(q_nope, key_up), ...), value_up)`.

    key_up is [heads, L, N] and value_up is [heads, V, L]. A GPU applies them to the cached latents
    instead, which is less arithmetic from a few hundred queries for each sequence. It expands
    `max_blocks` cache blocks, which must cover all the sequences that have queries; the default is
    the size of block_tables. The default scale is 1 / sqrt(N + R). Returns [tokens, heads * V].
    """
    weights = (*weight_arguments(key_up), *weight_arguments(value_up))
    tensors = (q_nope, q_rope, latent, k_rope, *weights, cache, block_tables, query_starts, lengths)
    return call("expanded_attention", *tensors, rope, _scale_option(scale), max_blocks or 0)[0]
