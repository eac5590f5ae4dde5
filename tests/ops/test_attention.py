import numpy as np
import pytest

from paddle_moe import ops
from paddle_moe.ops import reference
from tests.support.tensors import FLOAT_TYPES, assert_close, check, normal, run, tensor

pytestmark = pytest.mark.usefixtures("backend")

BLOCK = ops.CACHE_BLOCK_TOKENS
# (heads, kv_heads, qk_head_dim, v_head_dim)
HEADS = [
    (2, 2, 64, 64),
    (6, 2, 80, 80),
    (7, 1, 96, 96),
    (2, 1, 256, 256),
    (3, 3, 22, 9),
    (100, 1, 6, 4),
]


class Paged:
    """Sequences in shuffled blocks of a cache full of NaN, with a twin for the reference."""

    def __init__(self, rng, heads, seq_lens, dtype="float32", rotated=None):
        heads, kv_heads, qk_head_dim, v_head_dim = heads
        width = -(-max(seq_lens) // BLOCK)
        blocks = width * len(seq_lens)
        self.tables = rng.permutation(blocks).reshape(-1, width)
        for table, seq_len in zip(self.tables, seq_lens, strict=True):
            table[-(-seq_len // BLOCK) :] = -1
        self.expected_caches = [
            np.full((blocks, kv_heads, BLOCK, w), np.nan, dtype) for w in (qk_head_dim, v_head_dim)
        ]
        self.caches = [tensor(cache) for cache in self.expected_caches]
        channels = (heads + kv_heads) * qk_head_dim + kv_heads * v_head_dim
        self.qkv = [normal(rng, seq_len, channels) for seq_len in seq_lens]
        pairs = (qk_head_dim if rotated is None else rotated) // 2
        self.frequencies = np.geomspace(1, 1e-4, pairs, dtype=np.float32)
        self.lengths = np.zeros(len(seq_lens), np.int64)

    def attend(self, qkv, caches, plan, api, **options):
        return api("paged_attention", qkv, *caches, *plan, **options)

    def step(self, counts, *, compare=True, **options):
        starts, self.lengths = self.lengths, self.lengths + counts
        spans = list(zip(starts, self.lengths, strict=True))
        qkv = np.concatenate([rows[a:b] for rows, (a, b) in zip(self.qkv, spans, strict=True)])
        positions = np.concatenate([np.arange(*span) for span in spans])
        rope = run("rope_table", positions, self.frequencies) if len(self.frequencies) else None
        plan = (self.tables, np.cumsum([0, *counts]), self.lengths)
        out = self.attend(qkv, self.caches, plan, run, rope=rope, **options)
        if compare:
            assert_close(
                out, self.attend(qkv, self.expected_caches, plan, expected, rope=rope, **options)
            )
        return out


class Latent(Paged):
    def __init__(self, rng, heads, latent, rest, seq_lens, dtype):
        super().__init__(rng, (heads, 1, latent + rest, 0), seq_lens, dtype, rest)
        self.cuts = np.cumsum([heads * latent, heads * rest, latent])
        if dtype == "float16":  # No RoPE, so that float32 and float64 round the very same keys
            self.frequencies[:] = 0

    def attend(self, qkv, caches, plan, api, **options):
        parts = [part.copy() for part in np.split(qkv, self.cuts, axis=1)]
        return api("latent_attention", *parts, caches[0], *plan, **options)


def expected(op, *arguments, **options):
    return getattr(reference, op)(*arguments, **options)


def use_quantized_caches(paged, types):
    """Fills the caches with bytes that are NaN both as E4M3 and as scales."""
    for index, dtype in enumerate(types):
        if dtype.endswith("int8"):
            *shape, width = paged.caches[index].shape
            paged.caches[index] = tensor(np.full((*shape, width + 4), -1).astype(dtype))


def ragged_steps(paged, **options):
    paged.step([63, 64, 1, 255, 0, 130], **options)
    paged.step([1, 1, 1, 1, 0, 400], **options)
    paged.step([1, 1, 0, 1, 5, 1], **options)
    paged.step([0, 0, 0, 0, 0, 0], **options)


RAGGED_LENGTHS = [65, 66, 2, 257, 5, 531]


@pytest.mark.parametrize("heads", HEADS)
def test_prefill_chunks_and_decode_in_ragged_batches(rng, heads):
    ragged_steps(Paged(rng, heads, RAGGED_LENGTHS))


@pytest.mark.parametrize("heads", HEADS[:5])
def test_float16_cache(rng, heads):
    # No RoPE, so that float32 and float64 round the very same keys to float16.
    ragged_steps(Paged(rng, heads, RAGGED_LENGTHS, "float16", rotated=0))


@pytest.mark.parametrize("types", [("float32", "float32"), ("int8", "uint8")], ids=str)
def test_a_read_only_call_attends_to_what_an_earlier_one_wrote(rng, types):
    paged = Paged(rng, (4, 2, 24, 16), [70, 3])
    use_quantized_caches(paged, types)

    def attend(qkv, caches, plan, api, **options):
        out = Paged.attend(paged, qkv, caches, plan, api, **options)
        before, queries = [cache.numpy().tobytes() for cache in caches], qkv[:, :96].copy()
        again = Paged.attend(paged, queries, caches, plan, api, read_only=True, **options)
        np.testing.assert_array_equal(again, out)
        assert [cache.numpy().tobytes() for cache in caches] == before
        if types[0] == "float32":
            Paged.attend(paged, qkv, paged.expected_caches, plan, expected, **options)
            arguments = -queries, paged.expected_caches, plan
            wanted = Paged.attend(paged, *arguments, expected, read_only=True, **options)
            assert_close(
                Paged.attend(paged, -queries, caches, plan, api, read_only=True, **options), wanted
            )

    paged.attend = attend
    paged.step([69, 2], compare=False, window=30)
    paged.step([1, 1], compare=False)


@pytest.mark.parametrize("window", [1, 17, 64, 257, 2**40])
@pytest.mark.parametrize("heads", [(1, 1, 16, 16), (3, 1, 22, 9)])
def test_sliding_windows(rng, heads, window):
    ragged_steps(Paged(rng, heads, RAGGED_LENGTHS), window=window)


@pytest.mark.parametrize("window", [None, 17])
def test_sinks_of_any_size_count_once(rng, set_threads, window):
    set_threads(2)  # which splits the keys of the decode step
    paged = Paged(rng, (6, 2, 22, 9), [531, 3])
    for counts in ([530, 2], [1, 1]):
        paged.step(counts, window=window, sinks=np.float32([-np.inf, 0.5, 6, -2, 300, 3]))


@pytest.mark.parametrize("window", [1, 70])
@pytest.mark.parametrize(
    ("cache_types", "dtype"),
    [(["float32"] * 2, "float32"), (["float16"] * 2, "float16"), (["int8", "uint8"], "float16")],
    ids=["float32", "float16", "8 bits"],
)
def test_blocks_before_a_sliding_window_are_never_used(cache_types, dtype, window):
    """The engine frees such blocks, so they may hold anything. Here they are NaN."""

    def outputs(free_blocks):
        paged = Paged(np.random.default_rng(0), (2, 1, 32, 32), [271, 200, 1], dtype)
        use_quantized_caches(paged, cache_types)
        paged.qkv = [rows.astype(dtype) for rows in paged.qkv]
        unwritten_block, steps = paged.tables[2, 0], []
        for counts in ([191, 127, 0], [1, 1, 0], [1, 70, 0], [77, 1, 0], [1, 1, 0]):
            for table, length in zip(paged.tables, paged.lengths * free_blocks, strict=True):
                table[: max(length + 1 - window, 0) // BLOCK] = unwritten_block
            steps.append(paged.step(counts, compare=False, window=window))
        assert (paged.tables[:2, 1] == unwritten_block).all() == free_blocks
        return np.concatenate(steps)

    expected = outputs(free_blocks=False)
    assert np.isfinite(expected).all()
    assert outputs(free_blocks=True).tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("heads", "latent", "rest"), [(1, 21, 6), (2, 272, 8)])
def test_latent_attention_in_ragged_batches(rng, heads, latent, rest, dtype):
    ragged_steps(Latent(rng, heads, latent, rest, RAGGED_LENGTHS, dtype), scale=0.1)


def test_latent_attention_with_more_heads_than_a_tile(rng):
    paged = Latent(rng, 101, 16, 4, [6, 2], "float32")
    paged.step([5, 1])
    paged.step([1, 1])


def test_partial_rope_and_a_given_scale(rng):
    Paged(rng, (4, 2, 48, 48), [70], rotated=20).step([70], scale=0.3)


@pytest.mark.cpu_only
def test_values_are_rounded_to_float16_as_numpy_does():
    finite = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (finite[:-1] + finite[1:]) / 2
    values = np.concatenate([finite, -ties, np.nextafter(ties, np.inf), np.float32([65519, 1e-30])])
    caches = [np.zeros((1, 1, BLOCK, width), np.float16) for width in (1, len(values))]
    qkv = np.concatenate([np.zeros(2, np.float32), values])[None]
    out = run("paged_attention", qkv, *caches, np.int32([[0]]), np.int32([0, 1]), np.int32([1]))
    np.testing.assert_array_equal(out[0], values.astype(np.float16))


@pytest.mark.parametrize("channel", [8, 16])
@pytest.mark.parametrize("value", [7e4, -7e4])
def test_what_float16_cannot_hold_gives_nan_in_that_sequence_only(rng, channel, value):
    paged = Paged(rng, (1, 1, 8, 8), [4, 4], "float16", rotated=0)
    paged.qkv[0][1, channel] = value
    out = paged.step([4, 4], compare=False)
    assert np.isnan(out[1:4]).any(-1).all()
    assert np.isfinite(out[4:]).all()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("kind", ["full", "window", "latent"])
@pytest.mark.cpu_only
def test_the_bits_do_not_depend_on_chunks_neighbours_or_threads(set_threads, dtype, kind):
    options = {"window": 300, "sinks": np.arange(6, dtype="f4")} if kind == "window" else {}

    def outputs(threads, chunks, neighbours):
        set_threads(threads)
        rng, seq_lens = np.random.default_rng(0), [800] * 21
        paged = (
            Latent(rng, 5, 32, 6, seq_lens, dtype)
            if kind == "latent"
            else Paged(rng, (6, 2, 40, 40), seq_lens, dtype)
        )
        steps = [paged.step([n] + [neighbours] * 20, compare=False, **options)[:n] for n in chunks]
        return np.concatenate(steps)

    whole = outputs(1, [800], 0)
    # With eight threads, a decode step's keys are split among them.
    np.testing.assert_array_equal(outputs(8, [255, 1, 1, 300, 3, 238, 1, 1], 0), whole)
    np.testing.assert_array_equal(outputs(2, [700, 1, 98, 1], 3), whole)


def test_rope_table_to_the_end_of_a_long_context():
    frequencies = np.geomspace(1, 1e-6, 33, dtype=np.float32)
    check("rope_table", np.array([0, 1, 4095, 131071]), frequencies, 1.2)


def plain_inputs(rng, batch, queries, keys, heads, dtype="float32"):
    heads, kv_heads, qk_head_dim, v_head_dim = heads
    return (
        normal(rng, batch, queries, heads, qk_head_dim, dtype=dtype),
        normal(rng, batch, keys, kv_heads, qk_head_dim, dtype=dtype),
        normal(rng, batch, keys, kv_heads, v_head_dim, dtype=dtype),
    )


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("heads", HEADS[:5])
@pytest.mark.parametrize(
    ("batch", "queries", "keys"), [(0, 3, 3), (1, 1, 1), (2, 65, 65), (2, 1, 300), (1, 20, 270)]
)
def test_plain_attention(rng, batch, queries, keys, heads, causal):
    check("attention", *plain_inputs(rng, batch, queries, keys, heads), causal)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_cross_attention_with_more_queries_than_keys(rng, dtype):
    check("attention", *plain_inputs(rng, 2, 30, 7, HEADS[1], dtype), False, scale=0.2)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("queries", [1, 5, 70])
def test_padding_is_never_read(rng, queries, side, causal):
    q, k, v = plain_inputs(rng, 4, queries, 70, HEADS[4])
    lengths = np.array([70, 64, 3, 0])
    for b, length in enumerate(lengths):
        padding = slice(70 - length) if side == "left" else slice(length, None)
        k[b, padding] = v[b, padding] = np.nan
    check("attention", q, k, v, causal, lengths=lengths, padding_side=side)


def test_scores_far_apart_across_splits(rng):
    q, k, v = plain_inputs(rng, 1, 2, 700, (1, 1, 1, 8))
    q[0, :, 0, 0], k[0, :, 0, 0] = [1, -1], np.arange(700) * 64
    check("attention", q, k, v)
