import numpy as np
import pytest

from paddle_moe import ops
from tests.ops.test_attention import Paged, expected, use_quantized_caches
from tests.ops.test_formats import make_exactly_cacheable
from tests.ops.test_groupwise import random_stack
from tests.support.op_calls import valid_calls
from tests.support.tensors import matrices, run, tensor

pytestmark = pytest.mark.usefixtures("backend")

LENGTHS = [135, 66, 3]


class Expanded(Paged):
    def __init__(self, rng, heads, nope, rest, latent, v_dim, seq_lens=LENGTHS):
        super().__init__(rng, (1, 1, latent + rest, 0), seq_lens, rotated=rest)
        self.cuts = np.cumsum([heads * nope, heads * rest, latent])
        self.qkv = [rng.standard_normal((n, self.cuts[-1] + rest), np.float32) for n in seq_lens]
        weights = (
            matrices(rng, heads, nope, latent).swapaxes(1, 2).copy(),
            matrices(rng, heads, v_dim, latent),
        )
        self.weights = {run: weights, expected: weights}

    def attend(self, qkv, caches, plan, api, **options):
        parts = [part.copy() for part in np.split(qkv, self.cuts, axis=1)]
        return api("expanded_attention", *parts, *self.weights[api], caches[0], *plan, **options)

    def chunks(self):
        self.step([70, 0, 2], max_blocks=3)
        self.step([64, 65, 0], max_blocks=5)
        self.step([1, 1, 1], scale=0.1)
        self.step([0, 0, 0])


@pytest.mark.parametrize("sizes", [(3, 14, 10, 34, 18), (2, 16, 8, 40, 24)])
def test_chunks_in_ragged_batches(rng, sizes):
    Expanded(rng, *sizes).chunks()


def test_heads_that_are_expanded_in_several_groups(rng):
    paged = Expanded(rng, 34, 6, 2, 8, 3, [7])
    paged.step([5])
    paged.step([2])


def test_an_int8_cache(rng):
    paged = Expanded(rng, 2, 16, 8, 24, 16)
    use_quantized_caches(paged, ["int8"])
    for qkv in paged.qkv:
        make_exactly_cacheable(qkv[:, -32:], 32, paged.frequencies, 24)
    paged.chunks()


@pytest.mark.parametrize("kind", ["Q4_K", "act-order"])
def test_quantized_up_projections(rng, kind):
    paged = Expanded(rng, 2, 32, 8, 64, 16, [9])
    stacks = random_stack(kind, (2, 64, 32)), random_stack(kind, (2, 16, 64))
    paged.weights = dict(zip((run, expected), zip(*stacks, strict=True), strict=True))
    paged.step([9])


def test_too_few_blocks_are_refused(rng):
    with pytest.raises(ValueError, match="expanded_attention: lengths"):
        Expanded(rng, 1, 8, 8, 8, 8).step([65, 1, 0], max_blocks=2)


@pytest.mark.cpu_only
def test_the_cpu_gives_the_bits_of_the_absorbed_form():
    call = {name: tensor(value) for name, value in valid_calls()["expanded_attention"].items()}
    whole = ops.expanded_attention(**call, scale=0.3)
    q_latent, value_up = (
        ops.head_linear(call.pop("q_nope"), call.pop("key_up")),
        call.pop("value_up"),
    )
    absorbed = ops.head_linear(ops.latent_attention(q_latent, **call, scale=0.3), value_up)
    np.testing.assert_array_equal(whole.numpy(), absorbed.numpy())
