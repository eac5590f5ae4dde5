"""Elements past 2^31, in tensors that take memory only where they are touched."""

import numpy as np
import pytest

from paddle_moe import ops
from paddle_moe.ops import reference
from paddle_moe.ops.memory import reserve
from paddle_moe.ops.reference.cases import tolerances
from tests.support.tensors import assert_close, matrices, normal, run, tensor

pytestmark = pytest.mark.usefixtures("backend")


def vast(*shape):
    assert np.prod(shape) > 2**31
    return reserve(shape, "float16")


def test_the_last_row_of_a_table(rng):
    table = vast(2**21 + 1, 1024)
    table[-1] = tensor(row := normal(rng, 1024, dtype="float16"))
    np.testing.assert_array_equal(run("embedding", np.array([2**21]), table)[0], row)


def test_the_last_expert(rng):
    weight, x = vast(2**13 + 1, 64, 4096), normal(rng, 3, 4096, dtype="float16")
    weight[-1] = tensor(last := matrices(rng, 64, 4096, dtype="float16"))
    offsets = np.append(np.zeros(len(weight), np.int32), np.int32(3))
    assert_close(run("grouped_matmul", x, weight, offsets), reference.linear(x, last))


def test_the_last_cache_block(rng):
    last, qkv = 2**19, normal(rng, 5, 192, dtype="float16")
    caches = [vast(last + 1, 1, ops.CACHE_BLOCK_TOKENS, 64) for _ in range(2)]
    out = run("paged_attention", qkv, *caches, np.array([[last]]), np.array([0, 5]), np.array([5]))
    expected = reference.attention(*np.split(qkv[None, :, None], 3, axis=-1))
    np.testing.assert_allclose(out, expected[0, :, 0], **tolerances("float16", rounds_inside=True))
    assert caches[1][last].numpy().any()
