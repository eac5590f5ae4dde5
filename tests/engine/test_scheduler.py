"""The scheduler and block pool, against a cache that remembers what each slot was written for."""

from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_moe.engine.block_pool import BlockPool
from paddle_moe.engine.scheduler import Chunk, Scheduler, Sequence

BLOCK = 4
REQUESTS = st.lists(
    st.tuples(
        st.lists(st.integers(0, 1), min_size=1, max_size=18),  # two tokens, so that prefixes repeat
        st.integers(1, 10),  # new tokens
        st.integers(0, 12),  # the step at which it arrives
        st.none() | st.integers(0, 25),  # the step at which its client leaves
    ),
    max_size=12,
)


@settings(max_examples=300)
@given(REQUESTS, st.integers(7, 16), st.integers(0, 9), st.integers(1, 6), st.integers(1, 20))
def test_every_request_ends_and_sees_only_its_own_prefix(
    requests, capacity, idle_limit, batch, budget
):
    pool = BlockPool(capacity, idle_limit)
    scheduler = Scheduler(pool, BLOCK, batch, budget)
    slots, active = {}, {}
    for step in range(2000):
        for index, (prompt, _, arrives, leaves) in enumerate(requests):
            if step == arrives:
                active[index] = Sequence(index, list(prompt))
                scheduler.add(active[index])
            if step == leaves and index in active:
                scheduler.remove(active.pop(index))
        chunks = scheduler.schedule()
        assert bool(chunks) == bool(active)
        assert len(chunks) <= batch
        assert sum(end - start for _, start, end, _ in chunks) <= budget
        for sequence, start, end, _ in chunks:
            assert start < end
            for position in range(start, end):
                slots[sequence.blocks[position // BLOCK], position % BLOCK] = sequence.tokens[
                    : position + 1
                ]
        for sequence, _, end, _ in chunks:
            for position in range(end):
                assert (
                    slots[sequence.blocks[position // BLOCK], position % BLOCK]
                    == sequence.tokens[: position + 1]
                )
        assert capacity - pool.available == len({b for s in active.values() for b in s.blocks})
        for sequence, _, end, _ in chunks:
            if end == len(sequence.tokens):
                scheduler.publish(sequence)
                sequence.tokens.append(sum(sequence.tokens) % 2)
                prompt, new_tokens, *_ = requests[sequence.id]
                if len(sequence.tokens) == len(prompt) + new_tokens:
                    scheduler.remove(active.pop(sequence.id))
        if step > 12 and not active:
            break
    assert not active
    assert sorted(pool.take() for _ in range(capacity)) == list(range(capacity))


def test_a_long_prompt_does_not_hold_up_decoding():
    scheduler = Scheduler(BlockPool(100, 0), BLOCK, 4, 10)
    short, long = Sequence(0, [1]), Sequence(1, [2] * 200)
    scheduler.add(short)
    scheduler.add(long)
    for step in range(5):
        assert scheduler.schedule() == [
            Chunk(short, step, step + 1),
            Chunk(long, 9 * step, 9 * step + 9),
        ]
        short.tokens.append(0)


def test_ended_requests_touch_no_more_memory_than_the_idle_limit():
    pool = BlockPool(10**6, idle_limit=20)
    scheduler = Scheduler(pool, BLOCK, 4, 100)
    for index in range(500):
        sequence = Sequence(index, [index] * 12)
        scheduler.add(sequence)
        scheduler.schedule()
        scheduler.publish(sequence)
        scheduler.remove(sequence)
    assert 20 <= pool.touched <= 20 + 3
