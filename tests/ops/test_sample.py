import numpy as np
import pytest

from paddle_moe.ops import reference
from tests.support.tensors import check, normal, run

pytestmark = pytest.mark.usefixtures("backend")

PARAMETERS = [
    {"temperature": 0.0},
    {"temperature": 0.7},
    {"temperature": 1.0, "top_k": 5},
    {"temperature": 1e6, "top_k": 3},
    {"temperature": 1.3, "top_p": 0.6},
    {"temperature": 1.0, "top_p": 0.0},
    {"temperature": 0.9, "top_k": 40, "top_p": 0.8},
    {"temperature": 1e-30, "top_k": 10**6},
]


def per_row(rows, parameters):
    arrays = {
        name: np.full(rows, value, np.int32 if name == "top_k" else np.float32)
        for name, value in parameters.items()
    }
    return arrays | {"seeds": np.stack([np.full(rows, -7), np.arange(rows)], axis=1)}


@pytest.mark.parametrize("parameters", PARAMETERS)
@pytest.mark.parametrize(("rows", "vocab_size"), [(0, 5), (3, 1), (40, 101), (10, 3000)])
def test_each_draw_matches_the_reference(rng, rows, vocab_size, parameters):
    check("sample", normal(rng, rows, vocab_size, scale=3) - 20, **per_row(rows, parameters))


@pytest.mark.parametrize("parameters", PARAMETERS[1:])
@pytest.mark.cpu_only  # a GPU's draws are the same ones, as the test above shows
def test_frequencies_match_the_distribution(rng, parameters):
    draws, logits = 4000, normal(rng, 50, scale=2)
    logits[[4, 9]] = -np.inf
    ids, _ = run("sample", np.tile(logits, (draws, 1)), **per_row(draws, parameters))
    expected = reference.sample_probabilities(logits, **parameters) * draws
    counts = np.bincount(ids, minlength=50)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected) + 2).all()


@pytest.mark.parametrize("parameters", [{"top_k": 3}, {"top_p": 0.009}])
def test_a_tie_at_the_cut_off_keeps_the_lower_indices(parameters):
    ids, _ = check(
        "sample", np.zeros((60, 300), np.float32), **per_row(60, {"temperature": 1.0, **parameters})
    )
    assert set(ids) == {0, 1, 2}


def test_greedy_tells_neighbouring_floats_apart():
    logits = np.zeros((2, 70), np.float32)
    logits[:, [3, 66]] = 1
    logits[0, 66] = np.nextafter(np.float32(1), np.float32(2))
    assert check("sample", logits)[0].tolist() == [66, 3]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_repetition_penalty_counts_a_token_once(rng, temperature):
    logits = normal(rng, 50, 12) - np.float32([[0], [9]] * 25)
    history = rng.integers(-1, 12, size=(50, 9))
    ids, _ = check(
        "sample",
        logits,
        history=history,
        **per_row(50, {"temperature": temperature, "repetition_penalty": 1.4}),
    )
    assert (ids != run("sample", logits, **per_row(50, {"temperature": temperature}))[0]).any()


@pytest.mark.parametrize("parameters", PARAMETERS[:2])
def test_a_row_that_is_not_finite_gets_minus_one(rng, parameters):
    logits = normal(rng, 4, 33)
    clean, _ = run("sample", logits, **per_row(4, parameters))
    logits[0, 32], logits[1, 5], logits[2] = np.nan, np.inf, -np.inf
    assert run("sample", logits, **per_row(4, parameters))[0].tolist() == [-1, -1, -1, clean[3]]


LONG_ROWS = {
    "peaked": lambda x: x * 4,
    "flat": lambda x: x / 1000,
    "ties": lambda x: np.round(x * 2),
    "masked": lambda x: np.where(np.arange(x.shape[1]) // 4096 == 1, -np.inf, x),
    "few allowed": lambda x: np.where(x > 3, x, -np.inf),
    "rising": np.sort,
}


@pytest.mark.parametrize("kind", LONG_ROWS)
def test_long_rows_with_different_settings(rng, kind):
    """A GPU cuts such rows into slices."""
    settings = [(0, 0, 1), (1, 0, 1), (2, 50, 1), (1, 0, 0.9), (1, 0, 0.999), (0.8, 0, 0.3)]
    settings += [(1, 40, 0.95), (1, 5000, 0.7), (0.1, 9000, 1), (0.1, 9000, 0.9), (1e6, 7, 0.6)]
    temperature, top_k, top_p = np.float32(settings * 2).T
    logits = LONG_ROWS[kind](normal(rng, len(top_k), 13001))
    options = {"temperature": temperature, "top_k": top_k.astype(np.int32), "top_p": top_p}
    check("sample", logits, **options, **per_row(len(logits), {}))
    history = np.argsort(-logits)[:, :600:2]
    penalty = per_row(len(logits), {"repetition_penalty": 1.3})
    check("sample", logits, history=history, **options, **penalty)


@pytest.mark.parametrize(
    "parameters", [{"top_k": 700}, {"top_p": 0.5}, {"top_k": 900, "top_p": 0.9}]
)
def test_the_last_token_kept_can_be_drawn_and_the_next_cannot(rng, parameters):
    """Each of the two is put first in a row, where a draw near 0 finds it if it is kept."""
    logits, parameters = normal(rng, 9000), {"temperature": 1.0, **parameters}
    kept = np.count_nonzero(reference.sample_probabilities(logits, **parameters))
    ranked = np.argsort(-logits)
    rows = np.stack([np.roll(logits, -token) for token in ranked[kept - 1 : kept + 1]])
    draw = next(i for i in range(10**6) if reference.sampling.uniform(0, i) < 1e-4)
    ids, _ = check("sample", rows, **per_row(2, parameters) | {"seeds": np.array([[0, draw]] * 2)})
    assert ids[0] == 0 and ids[1] > 0


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_bad_logit_late_in_a_long_row(rng, value):
    logits = normal(rng, 2, 9000)
    logits[0, 8500] = value
    options = per_row(2, {"temperature": 1.0, "top_k": 50, "top_p": 0.9})
    ids, logprobs = run("sample", logits, **options)
    assert ids[0] == -1 and np.isnan(logprobs[0]) and ids[1] >= 0
