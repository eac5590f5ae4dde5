import numpy as np
import pytest

from tests.support.tensors import check, normal, run

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"),
    [(0, 4, 2), (1, 1, 1), (17, 7, 7), (129, 32, 8), (9, 385, 6), (2, 90, 70), (2, 2100, 3)],
)
def test_route(rng, tokens, experts, top_k, scoring, renormalize):
    logits = normal(rng, tokens, experts)
    check("route", logits, top_k, scoring, renormalize)
    check("route", logits, top_k, scoring, renormalize, normal(rng, experts, scale=0.1), 2.5)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("group_top", [1, 2])
@pytest.mark.parametrize("offset", [None, 0.0, -5.0])
def test_grouped_routing_even_when_every_biased_score_is_negative(rng, scoring, group_top, offset):
    bias = None if offset is None else normal(rng, 60, scale=0.1) + np.float32(offset)
    weights, ids = check(
        "route",
        normal(rng, 33, 60),
        7,
        scoring,
        bias=bias,
        groups=6,
        top_groups=2,
        group_top=group_top,
    )
    assert (weights > 0).all()
    assert all(len(set(row // 10)) <= 2 for row in ids)


@pytest.mark.parametrize(("groups", "group_size"), [(2, 3), (8, 32), (20, 4), (70, 3), (3, 700)])
def test_groups_of_any_number_and_size(rng, groups, group_size):
    logits = normal(rng, 5, groups * group_size)
    check("route", logits, 3, "sigmoid", groups=groups, top_groups=groups // 2, group_top=2)


def test_the_lower_index_wins_a_tie():
    logits = np.zeros((2, 384), np.float32)
    logits[1, [300, 200, 100, 17]] = [2, 1, 1, 1]
    _, ids = check("route", logits, 3)
    assert ids.tolist() == [[0, 1, 2], [300, 17, 100]]


def test_experts_whose_scores_underflow_are_still_ranked():
    _, ids = run("route", np.float32([[-300, 0, -200, -250]]), 3)
    assert ids.tolist() == [[1, 2, 3]]


@pytest.mark.parametrize(
    "options", [{}, {"scoring": "sigmoid", "groups": 4, "top_groups": 2, "group_top": 2}]
)
def test_rows_that_are_not_finite_get_distinct_ids_and_spare_the_others(rng, options):
    logits = normal(rng, 7, 20)
    clean = run("route", logits, 6, **options)
    logits[1], logits[3], logits[4], logits[5, ::2] = np.nan, -np.inf, np.inf, np.nan
    weights, ids = run("route", logits, 6, **options)
    assert all(len(set(row)) == 6 and row.min() >= 0 and row.max() < 20 for row in ids)
    assert np.isnan(weights[1]).all()
    for actual, expected in zip((weights, ids), clean, strict=True):
        np.testing.assert_array_equal(actual[[0, 2, 6]], expected[[0, 2, 6]])
