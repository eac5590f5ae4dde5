import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_moe import LLM, parallel
from paddle_moe.engine import startup
from paddle_moe.parallel.layout import Layout, choose_layout, rank_count, split, split_heads
from tests.support.processes import ROOT
from tests.test_architecture import imported_modules


@given(st.integers(0, 5000), st.integers(1, 40), st.sampled_from([1, 64]))
def test_split_gives_each_index_to_one_shard(count, parts, unit):
    shards = split(count, parts, unit)
    assert [index for shard in shards for index in shard] == list(range(count))
    unit = unit if count >= unit * parts else 1
    blocks = [-(-len(shard) // unit) for shard in shards]
    assert len(shards) == parts and max(blocks) - min(blocks) <= 1
    assert all(shard.start % unit == 0 for shard in shards)


@given(st.integers(1, 12), st.integers(1, 9), st.data())
def test_each_rank_has_query_heads_and_just_their_kv_heads(kv_heads, ratio, data):
    parts = data.draw(st.integers(1, kv_heads * ratio))
    shards = split_heads(kv_heads * ratio, kv_heads, parts)
    assert [head for heads, _ in shards for head in heads] == list(range(kv_heads * ratio))
    assert len(shards) == parts
    for heads, kv in shards:
        assert heads and {head // ratio for head in heads} == set(kv)


@pytest.mark.parametrize(
    ("degrees", "launched", "expected"),
    [
        ((None, None, None), 1, (1, 1, 1)),
        ((2, 3, None), 1, (2, 3, 6)),
        ((None, None, 4), 1, (4, 1, 4)),
        ((None, None, None), 4, (4, 1, 4)),
        ((None, 2, 1), 4, (2, 2, 1)),
        ((1, None, None), 4, (1, 4, 4)),
        ((1, 1, None), 4, (1, 1, 1)),
    ],
)
def test_degrees_that_are_not_given(degrees, launched, expected):
    assert choose_layout(rank_count(*degrees, launched), *degrees) == Layout(*expected)


@pytest.mark.parametrize(
    ("size", "degrees", "reason"),
    [
        (8, (8, None, None), "6 attention heads"),
        (4, (4, None, 3), "must divide the 4 ranks"),
        (4, (3, None, None), "launcher has started 4"),
        (4, (2, 4, None), "launcher has started 4"),
    ],
)
def test_a_refusal_names_layouts_that_work(size, degrees, reason):
    with pytest.raises(ValueError, match=reason) as refusal:
        choose_layout(size, *degrees, heads=6)
    offers = str(refusal.value).partition("These can: ")[2].split(";")
    assert len(offers) == 3
    for offer in offers:
        assert choose_layout(size, *map(int, re.findall(r"\d+", offer)), heads=6).size == size


def test_a_layout_is_refused_before_any_rank_starts(model_folder, monkeypatch):
    monkeypatch.delattr(startup, "create_executor")
    with pytest.raises(ValueError, match="tensor_parallel_degree=4 data_parallel_degree=2"):
        LLM(model_folder("llama"), tensor_parallel_degree=8)


def test_join_without_a_launcher():
    assert parallel.join().tensor.size == 1
    with pytest.raises(ValueError, match="mpiexec -n 2"):
        parallel.join(2)


def test_layouts_and_collectives_import_nothing_of_the_supervision():
    for path in (ROOT / "paddle_moe/parallel").glob("[!_]*.py"):
        assert not [name for name in imported_modules(path) if ".launch" in name], path
