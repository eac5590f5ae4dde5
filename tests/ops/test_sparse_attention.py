"""`select_keys`, and `latent_attention` over its choice. Their cases have RoPE and 16 bits."""

import numpy as np
import pytest

from paddle_moe import ops
from paddle_moe.formats import cache_row_width
from paddle_moe.ops import reference
from paddle_moe.ops.reference.attention_ops import exactly_cacheable_keys
from tests.support.op_calls import valid_calls
from tests.support.tensors import assert_close, normal, run, tensor

pytestmark = pytest.mark.usefixtures("backend")

BLOCK = ops.CACHE_BLOCK_TOKENS


def stale_cache(blocks, width, dtype="float32"):
    shape = blocks, 1, BLOCK, cache_row_width(width, dtype)
    return np.full(shape, -1 if dtype == "int8" else np.nan, dtype)


class Indexed:
    """One sequence whose keys are all cached, in shuffled blocks, with a twin for the reference."""

    def __init__(self, rng, keys):
        blocks = len(keys) // BLOCK
        self.keys, self.table = keys, rng.permutation(blocks)
        self.expected_cache = stale_cache(blocks, keys.shape[1])
        self.cache = tensor(self.expected_cache)
        self.expected_cache[self.table, 0] = keys.reshape(blocks, BLOCK, -1)
        # Each block is written as a sequence of its own, which needs no scores.
        plan = self.table[:, None], np.arange(blocks + 1) * BLOCK, np.full(blocks, BLOCK)
        run("select_keys", keys, keys, keys[:, :1].copy(), self.cache, *plan, BLOCK)

    def select(self, q, weights, lengths, counts, top_k, table_width=None):
        """The op's and the reference's choice, for the last `counts` of `lengths` tokens."""
        k = np.concatenate([self.keys[n - c : n] for n, c in zip(lengths, counts, strict=True)])
        tables = np.full((len(lengths), table_width or len(self.table)), -1, np.int32)
        tables[:, : len(self.table)] = self.table
        plan = tables, np.cumsum([0, *counts]), np.array(lengths)
        return (
            run("select_keys", q, k, weights, self.cache, *plan, top_k),
            reference.select_keys(q, k, weights, self.expected_cache, *plan, top_k),
        )


def integers(rng, bound, *shape):
    return rng.integers(-bound, bound + 1, shape).astype(np.float32)


def test_a_long_context_with_exact_scores(rng, set_threads):
    """Small integers tie across a GPU's segments, and large ones differ in each byte of a rank."""
    keys = integers(rng, 1, 67 * BLOCK, 6)
    keys[:, 3:] = integers(rng, 1000, len(keys), 3)
    indexed, lengths, counts = Indexed(rng, keys), [len(keys), 2101, 9, 2050], [3, 2, 0, 1]
    q, weights = integers(rng, 30, 6, 7, 6), integers(rng, 9, 6, 7)
    q[::2, :, 3:] = 0
    weights[1], weights[2] = -np.abs(weights[1]), 0
    set_threads(3)
    # So wide a table leaves room for the scores of four queries at a time.
    for top_k, table_width in ((1, None), (2100, None), (700, 1 << 16)):
        assert_close(
            *indexed.select(q.reshape(6, -1), weights, lengths, counts, top_k, table_width)
        )


def test_nan_ranks_highest_whatever_its_weight(rng):
    keys = np.ones((BLOCK, 2), np.float32)
    keys[[5, 40], 0] = np.nan
    keys[[7, 9], 0] = 1e30
    q, weights = np.ones((2, 2), np.float32), np.array([[1], [-1]], np.float32)
    actual, expected = Indexed(rng, keys).select(q, weights, [64, 64], [1, 1], 5)
    assert actual.tolist() == expected.tolist() == [[0, 5, 7, 9, 40], [0, 1, 2, 5, 40]]


class Sparse:
    """MLA's inputs for one sequence, and a random choice of keys for each of its queries."""

    def __init__(self, rng, heads, latent_dim, length, top_k, cache_type="float32"):
        self.table, self.cache_type = rng.permutation(-(-length // BLOCK))[None], cache_type
        self.rope = np.tile(np.float32([1, 1, 1, 1, 0, 0, 0, 0]), (length, 1))
        keys = normal(rng, length, 1, latent_dim + 8)
        if cache_type == "int8":
            keys = exactly_cacheable_keys(keys, self.rope, latent_dim).astype(np.float32)
        queries = normal(rng, length, heads * latent_dim), normal(rng, length, heads * 8)
        self.inputs = *queries, keys[:, 0, :latent_dim], keys[:, 0, latent_dim:]
        self.selected = np.full((length, top_k), -1, np.int32)
        for position, row in enumerate(self.selected):
            row[: position + 1] = np.sort(rng.permutation(position + 1)[:top_k])
        self.cache = tensor(stale_cache(self.table.size, latent_dim + 8, cache_type))
        self.expected_cache = stale_cache(self.table.size, latent_dim + 8)

    def arguments(self, start, end, cache):
        inputs = (np.ascontiguousarray(x[start:end]) for x in self.inputs)
        return *inputs, cache, self.table, np.array([0, end - start]), np.array([end])

    def attend(self, start, end, sparse=True):
        options = {"selected": self.selected[start:end] if sparse else None}
        arguments = self.arguments(start, end, self.cache)
        return run("latent_attention", *arguments, rope=self.rope[start:end], **options)

    def expected(self, start, end, sparse=True):
        options = {"selected": self.selected[start:end] if sparse else None}
        arguments = self.arguments(start, end, self.expected_cache)
        return reference.latent_attention(*arguments, rope=self.rope[start:end], **options)


@pytest.mark.parametrize(("cache_type", "latent_dim"), [("float32", 22), ("int8", 32)])
def test_keys_that_are_not_selected_have_no_effect(rng, set_threads, cache_type, latent_dim):
    """300 keys are two of the CPU's spans, and a GPU splits them too."""
    sparse = Sparse(rng, 3, latent_dim, 342, 300, cache_type)
    unused = np.setdiff1d(np.arange(340), sparse.selected[340:])
    assert len(unused) > 0
    sparse.inputs[2][unused] = np.nan
    sparse.attend(0, 340, sparse=False)
    sparse.expected(0, 340, sparse=False)
    set_threads(4)
    assert_close(sparse.attend(340, 342), sparse.expected(340, 342))


@pytest.mark.cpu_only
@pytest.mark.parametrize("cache_type", ["float16", "int8"])
def test_the_same_bits_in_any_batch_and_as_dense_attention(rng, set_threads, cache_type):
    sparse = Sparse(rng, 29, 24, 330, 270, cache_type)
    set_threads(1)
    whole = sparse.attend(0, 330)
    np.testing.assert_array_equal(whole[:270], sparse.attend(0, 270, sparse=False))
    set_threads(7)  # more than one query has spans, so its heads are divided too
    for start, end in ((0, 1), (260, 325), (325, 329), (329, 330)):
        np.testing.assert_array_equal(sparse.attend(start, end), whole[start:end])


@pytest.mark.parametrize("position", [-1, 3, 2**31 - 1])
def test_a_key_that_the_query_does_not_see_is_refused(position):
    selected = np.zeros((5, 2), np.int32)
    selected[2, 1] = position
    with pytest.raises(ValueError, match="selected h"):
        run("latent_attention", **valid_calls(5)["latent_attention"], selected=selected)
        ops.synchronize()


@pytest.mark.parametrize("op", ["select_keys", "latent_attention"])
@pytest.mark.parametrize(
    ("name", "values"), [("block_tables", [[3]]), ("lengths", [65]), ("query_starts", [1, 9])]
)
def test_a_bad_batch_is_refused(op, name, values):
    call = valid_calls(5)[op] | {name: np.array(values)}
    if op == "latent_attention":
        call["selected"] = np.zeros((5, 2), np.int32)
    with pytest.raises(ValueError, match=name):
        run(op, **call)
        ops.synchronize()
