"""How the GPU's attention divides its work, and the paths that only its 16-bit kernels have."""

import numpy as np
import pytest

from paddle_moe.ops import reference
from tests.emulator.device import counting
from tests.ops.test_attention import Latent, Paged, expected, plain_inputs, use_quantized_caches
from tests.ops.test_formats import make_exactly_cacheable
from tests.support.tensors import assert_close, check, run

pytestmark = [pytest.mark.gpu_only, pytest.mark.usefixtures("backend")]


def step(paged, counts, **options):
    """A step in float16, whose kernels round inside. Returns nothing that was not compared."""

    def attend(qkv, caches, plan, api, **keywords):
        out = type(paged).attend(paged, qkv, caches, plan, api, **keywords)
        wanted = type(paged).attend(paged, qkv, paged.expected_caches, plan, expected, **keywords)
        assert_close(out, wanted, rounds_inside=True)

    paged.attend, paged.qkv = attend, [rows.astype(np.float16) for rows in paged.qkv]
    paged.step(counts, compare=False, **options)


def prefill(paged, counts):
    """Fills the caches at a small cost, as a window of one key needs no attention to speak of."""
    step(paged, counts, window=1)


def fill_exactly(paged, head_dim, types):
    """Gives one KV head caches of these types, and keys and values that they hold exactly."""
    use_quantized_caches(paged, types)
    for qkv in paged.qkv:
        _, k, v = np.hsplit(qkv, [-2 * head_dim, -head_dim])
        if types[1] != "float16":
            v[:] = reference.as_cached(v, types[1])
        if types[0] == "int8":
            make_exactly_cacheable(k, head_dim, paged.frequencies)


@pytest.mark.parametrize(
    ("counts", "launches", "blocks"),
    [([1, 1], 3, 17), ([5, 4], 4, 9), ([1, 20], 4, 17)],
    ids=["decode", "drafts", "mixed"],
)
def test_few_queries_split_their_keys(rng, backend, counts, launches, blocks):
    paged = Paged(rng, (5, 1, 16, 16), [2055, 30], "float16", rotated=0)
    prefill(paged, [2050, 10])
    with counting(backend) as counted:
        step(paged, counts)
    assert counted.busy_blocks > blocks and counted.launches <= launches


def test_without_its_variant_only_decode_splits_its_keys(rng, backend, choose_variants):
    choose_variants("none")
    paged = Paged(rng, (5, 1, 16, 16), [1030], "float16", rotated=0)
    prefill(paged, [1024])
    with counting(backend) as drafts:
        step(paged, [5])
    with counting(backend) as decode:
        step(paged, [1])
    assert (drafts.launches, decode.launches) == (2, 3)  # the third merges the splits


def test_sinks_in_split_keys(rng):
    paged = Paged(rng, (6, 2, 16, 16), [1040, 30], "float16", rotated=0)
    prefill(paged, [1024, 10])
    for counts in ([1, 1], [12, 1]):
        step(paged, counts, sinks=np.float32([5, 7, 300, -np.inf, 8, 6]))


@pytest.mark.parametrize("variants", ["none", "wgmma_attention"])
@pytest.mark.parametrize(
    ("head_dims", "window"), [((72, 128), 600), ((64, 40), None), ((192, 128), None)], ids=str
)
def test_a_prefill_through_every_stage(rng, choose_variants, variants, head_dims, window):
    """Without splits, one block reuses each stage. The window starts in an odd block."""
    choose_variants(variants)
    paged = Paged(rng, (3, 1, *head_dims), [730], "float16", rotated=0)
    prefill(paged, [700])
    step(paged, [30], window=window, sinks=np.float32([4, 7, 9]) if window else None)


def test_more_sequences_and_jobs_than_a_planning_block_has_threads(rng):
    paged = Paged(rng, (2, 1, 8, 8), [2] * 290 + [601] + [2] * 9, "float16", rotated=0)
    prefill(paged, [0] * 290 + [600] + [0] * 9)
    step(paged, [1] * 300)


def test_overlapping_query_starts_cannot_overflow_the_jobs(rng):
    qkv, caches = np.zeros((600, 24), np.float16), np.zeros((2, 10, 1, 64, 8), np.float16)
    plan = np.tile(np.arange(10), (41, 1)), np.array([0, 600] * 21), np.full(41, 600)
    with pytest.raises(ValueError, match="query_starts"):
        run("paged_attention", qkv, *caches, *plan)


@pytest.mark.parametrize(
    "types", [("int8", "int8"), ("float16", "uint8"), ("int8", "float16")], ids=str
)
@pytest.mark.parametrize("head_dim", [24, 128])
def test_8_bit_caches_through_every_stage(rng, head_dim, types):
    """A split of 255 keys has four tiles, and the many rows of the first step see six."""
    paged = Paged(rng, (2, 1, head_dim, head_dim), [381, 255], "float16", rotated=0)
    fill_exactly(paged, head_dim, types)
    prefill(paged, [360, 254])
    step(paged, [20, 0])
    step(paged, [1, 1])


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_small_values_keep_their_precision_in_an_8_bit_cache(rng, dtype):
    """Their scale alone would be a subnormal float16, of a few bits."""
    paged = Paged(rng, (1, 1, 8, 8), [1], "float16", rotated=0)
    use_quantized_caches(paged, ["float16", dtype])
    paged.qkv[0] = (paged.qkv[0] * 2e-4).astype(np.float16)
    wanted = reference.as_cached(paged.qkv[0][:, -8:].astype(float), dtype)
    np.testing.assert_allclose(paged.step([1], compare=False), wanted, rtol=2**-10, atol=2**-24)


@pytest.mark.parametrize("cache_type", ["float16", "int8"])
@pytest.mark.parametrize("heads", [3, 20])
def test_latent_tiles_of_few_and_many_rows(rng, heads, cache_type):
    paged = Latent(rng, heads, 24, 8, [9, 4], "float16")
    use_quantized_caches(paged, [cache_type])
    for qkv in paged.qkv if cache_type == "int8" else []:
        make_exactly_cacheable(qkv[:, -32:], 32, paged.frequencies, 24)
    step(paged, [8, 1])
    step(paged, [1, 1])


@pytest.mark.parametrize(
    ("head_dim", "types"),
    [(512, ("float16",) * 2), (264, ("int8", "float16")), (260, ("float16", "uint8"))],
    ids=str,
)
def test_wide_heads_in_tiles_of_few_and_many_rows(rng, head_dim, types):
    """Rows of 260 channels are not aligned, and so take the float32 kernel."""
    paged = Paged(rng, (4, 1, head_dim, head_dim), [81, 3], "float16", rotated=0)
    fill_exactly(paged, head_dim, types)
    prefill(paged, [70, 1])
    step(paged, [10, 1], window=75)
    step(paged, [1, 1])


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("scale", [0.03, -0.03, 0.2])
def test_scores_that_keep_rising(rng, queries, scale):
    """The row max is updated only once it lags by 2^8. At 0.2 a missed update overflows float16."""
    q, k, v = plain_inputs(rng, 1, queries, 250, (1, 1, 8, 8), "float16")
    q[..., 0], k[0, :, 0, 0] = np.sign(scale), np.arange(250)
    check("attention", q, k, v, scale=scale)
