"""The scheduler and block managers, against a cache that remembers what each slot holds."""

import itertools
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_moe.decoder.plan import NO_SLOT
from paddle_moe.engine import state_manager
from paddle_moe.engine.block_manager import BlockManager
from paddle_moe.engine.block_pool import BlockPool
from paddle_moe.engine.pacing import Pacer
from paddle_moe.engine.scheduler import Scheduler
from paddle_moe.engine.sequence import Chunk, Sequence
from paddle_moe.engine.speculation import add_drafts
from paddle_moe.engine.state_manager import StateManager

BLOCK = 4
REQUESTS = st.lists(
    st.tuples(
        st.lists(st.integers(0, 1), min_size=1, max_size=18),  # two tokens, so that prefixes repeat
        st.integers(1, 10),  # new tokens
        st.integers(0, 12),  # the step at which it arrives
        st.none() | st.integers(0, 25),  # the step at which its client leaves
        st.integers(0, 2),  # its group
        st.sampled_from("ab"),  # its salt
    ),
    max_size=12,
)


def scheduler_of(blocks, block_size, max_batch_size, max_step_tokens, windows=(None,)):
    managers = [
        BlockManager(BlockPool(blocks, blocks), block_size, window, max_step_tokens)
        for window in windows
    ]
    return Scheduler(managers, block_size, max_batch_size, max_step_tokens)


def slot_of(manager, sequence, position):
    first, blocks = manager.block_table(sequence)
    assert position // BLOCK >= first
    return manager, blocks[position // BLOCK - first], position % BLOCK


def run_recurrent_layer(manager, chunks, states):
    """Each state means the tokens that it has seen."""
    for chunk in chunks:
        manager.prepare(chunk)
    plans = [manager.state_slots(chunk.sequence) for chunk in chunks]
    all_written = [slot for _, written in plans for slot in written.values()]
    assert len(set(all_written)) == len(all_written)
    for (sequence, start, end, drafts), (read, written) in zip(chunks, plans, strict=True):
        assert read not in set(all_written) - set(written.values())
        tokens, salt = [*sequence.tokens[:end], *drafts], sequence.cache_salt
        assert states[read] == (salt, tokens[:start]) if start else read == NO_SLOT
        for length, slot in written.items():
            assert start < length <= len(tokens)
            states[slot] = salt, tokens[:length]


@patch.object(state_manager, "_GENERATION_PROMPT_TOKENS", 2)
@settings(max_examples=800)
@given(
    REQUESTS,
    st.lists(st.none() | st.integers(1, 14), max_size=3, unique=True),
    st.none() | st.integers(2, 12),
    st.integers(7, 16),
    st.integers(0, 9),
    st.integers(1, 6),
    st.integers(1, 20),
    st.randoms(use_true_random=True),
)
def test_every_request_ends_and_sees_only_its_own_prefix(
    requests, windows, state_slots, capacity, idle_limit, batch, budget, random
):
    managers = {
        BlockManager(BlockPool(capacity, idle_limit), BLOCK, window, budget): window
        for window in windows
    }
    recurrent = [StateManager(BlockPool(state_slots, idle_limit), BLOCK)] if state_slots else []
    scheduler = Scheduler([*managers, *recurrent], BLOCK, batch, budget)
    slots, states, active = {}, {}, {}
    for step in range(2000):
        for index, (prompt, new_tokens, arrives, leaves, group, salt) in enumerate(requests):
            if step == arrives:
                length = len(prompt) + new_tokens
                active[index] = Sequence(index, list(prompt), True, salt, group, length)
                scheduler.add(active[index])
            if step == leaves and index in active:
                scheduler.remove(active.pop(index))
        chunks = add_drafts(scheduler.schedule(), RandomDrafter(random), scheduler, budget)
        assert bool(chunks) == bool(active)
        assert len(chunks) <= batch
        assert sum(chunk.rows for chunk in chunks) <= budget
        for manager in recurrent:
            run_recurrent_layer(manager, chunks, states)
        for (manager, window), reading in itertools.product(managers.items(), (False, True)):
            for sequence, start, end, drafts in chunks:
                assert start < end
                tokens = [*sequence.tokens[:end], *drafts]
                first_read = max(start + 1 - window, 0) if window else 0
                for position in range(first_read if reading else start, len(tokens)):
                    slot = slot_of(manager, sequence, position)
                    meaning = sequence.cache_salt, tokens[: position + 1]
                    if not reading:
                        slots[slot] = meaning
                    assert slots[slot] == meaning
            held = [manager.block_table(sequence)[1] for sequence in active.values()]
            assert capacity - manager.pool.available == len(set(itertools.chain(*held)))
            for blocks in held if window else ():
                assert len(blocks) <= -(-(window + budget) // BLOCK) + 1
        for sequence, _, _, drafts in [chunk for chunk in chunks if chunk.reaches_end]:
            for draft in (*drafts, None):
                scheduler.publish(sequence)
                sequence.tokens.append(sum(sequence.tokens) % 2)
                if sequence.tokens[-1] != draft:
                    break
                sequence.num_computed += 1
            if len(sequence.tokens) == sequence.max_length:
                scheduler.remove(active.pop(sequence.id))
        if step > 12 and not active:
            break
    assert not active
    for pool in (manager.pool for manager in scheduler.managers):
        assert sorted(pool.allocate() for _ in range(pool.capacity)) == list(range(pool.capacity))


class RandomDrafter:
    def __init__(self, random):
        self._random = random

    def propose(self, limits):
        counts = {sequence: self._random.randint(0, limit) for sequence, limit in limits.items()}
        return {sequence: self._random.choices((0, 1), k=n) for sequence, n in counts.items()}


def test_a_long_prompt_does_not_hold_up_decoding():
    scheduler = scheduler_of(100, BLOCK, 4, 10)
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
    scheduler = Scheduler([BlockManager(pool, BLOCK)], BLOCK, 4, 100)
    for index in range(500):
        sequence = Sequence(index, [index] * 12)
        scheduler.add(sequence)
        scheduler.schedule()
        scheduler.publish(sequence)
        scheduler.remove(sequence)
    assert 20 <= pool.touched <= 20 + 3


def step(scheduler):
    """The sequences that get a token."""
    chunks = scheduler.schedule()
    answered = [sequence for sequence, _, end, _ in chunks if end == len(sequence.tokens)]
    for sequence in answered:
        scheduler.publish(sequence)
        sequence.tokens.append(0)
    return answered


@pytest.mark.parametrize(
    ("prompt_tokens", "blocks", "head_start"),
    [
        (2000, 10**6, 3),  # the step's tokens are taken
        (5, 10**6, 20),  # the slots
        (2000, 160, 60),  # the blocks
    ],
)
def test_a_short_request_starts_at_once_behind_128_prompts(prompt_tokens, blocks, head_start):
    scheduler = scheduler_of(blocks, 64, 128, 256)
    for index in range(128):
        scheduler.add(Sequence(index, [index] * prompt_tokens))
    for _ in range(head_start):
        step(scheduler)
    scheduler.add(short := Sequence(128, [-1] * 100, group=1))
    assert all(short in step(scheduler) for _ in range(5))


def test_groups_end_up_with_equal_shares_of_the_slots_and_keep_them():
    scheduler = scheduler_of(10**6, BLOCK, 12, 64)
    for group in range(3):
        for index in range(20):
            scheduler.add(Sequence(20 * group + index, [index] * 3, group=group))
        for _ in range(5):
            step(scheduler)
    preemptions = scheduler.preemptions
    for _ in range(20):
        assert sorted(sequence.group for sequence in step(scheduler)) == [0] * 4 + [1] * 4 + [2] * 4
    assert scheduler.preemptions == preemptions


def test_short_prompts_do_not_starve_a_long_one():
    scheduler = scheduler_of(10**6, BLOCK, 128, 20)
    scheduler.add(long := Sequence(0, [0] * 200))
    for index in range(1, 21):
        scheduler.add(Sequence(index, [index] * 20, group=index))
        for sequence in step(scheduler):
            if sequence is not long:
                scheduler.remove(sequence)
    assert len(long.tokens) > 200


@pytest.mark.parametrize("windows", [[None], [10], [None, 10, 3]], ids=str)
def test_requests_that_arrive_together_compute_their_common_start_once(windows):
    scheduler = scheduler_of(10**6, BLOCK, 128, 20, windows)
    sequences = [Sequence(index, [0] * 200 + [index] * 2, group=index) for index in range(8)]
    for sequence in sequences:
        scheduler.add(sequence)
    for _ in range(12):
        step(scheduler)
    assert all(len(sequence.tokens) > 202 for sequence in sequences)
    # The second gets the 18 tokens that the first leaves of its last step.
    assert [sequence.cached_tokens for sequence in sequences] == [0, 182] + [200] * 6


@pytest.mark.parametrize("seconds_a_token", [0.0001, 0.001, 0.004, 0.1])
def test_steps_are_paced_only_while_another_group_decodes(seconds_a_token):
    scheduler, pacer = scheduler_of(10**6, 64, 128, 256), Pacer(0.25)
    scheduler.add(long := Sequence(0, [0] * 100_000))

    def timed_step():
        before, chunks = long.num_computed, scheduler.schedule(pacer.step_tokens)
        seconds = 0.02 + seconds_a_token * sum(chunk.rows for chunk in chunks)
        pacer.record(chunks, seconds)
        return long.num_computed - before, seconds

    assert timed_step()[0] == 256
    scheduler.add(stream := Sequence(1, [1], group=1))
    for _ in range(10):
        tokens, seconds = timed_step()
        assert tokens == 32 if seconds_a_token == 0.1 else seconds < 0.25
        assert tokens == 255 or seconds > 0.25 / 2
        stream.tokens.append(0)


def test_a_short_request_is_not_crowded_out_by_a_long_prompt_and_many_shorter_ones():
    scheduler = scheduler_of(10**6, 64, 128, 256)
    scheduler.add(Sequence(0, [0] * 20_000))
    for index in range(1, 129):
        scheduler.add(Sequence(index, [index] * 200, group=1))
    for _ in range(5):
        step(scheduler)
    scheduler.add(short := Sequence(129, [-1] * 250, group=2))
    assert [short in step(scheduler) for _ in range(2)] == [False, True]


def test_short_requests_overtake_one_that_does_not_fit_and_do_not_delay_it():
    scheduler = scheduler_of(64, 64, 128, 4096)
    scheduler.add(first := Sequence(0, [0] * 2000))
    step(scheduler)
    scheduler.add(long := Sequence(1, [1] * 4000, group=1))
    for index in range(2, 6):
        scheduler.add(short := Sequence(index, [index] * 2, group=index))
        assert short in step(scheduler)
    assert scheduler.preemptions == 0 and not long.num_computed
    scheduler.remove(first)
    assert long in step(scheduler)


def test_nothing_is_preempted_in_vain():
    scheduler = scheduler_of(64, 64, 128, 4096)
    for index in range(8):
        scheduler.add(Sequence(index, [index] * 400))
    step(scheduler)
    scheduler.add(Sequence(8, [8] * 4000, group=1))
    assert len(step(scheduler)) == 8 and scheduler.preemptions == 0


def test_in_paced_steps_a_large_groups_choices_decode_round_robin():
    scheduler = scheduler_of(10**6, 64, 128, 256)
    sequences = [Sequence(index, [1], group=index // 100) for index in range(101)]
    for sequence in sequences:
        scheduler.add(sequence)
    for _ in range(20):
        chunks = scheduler.schedule(paced_tokens=11)
        assert len(chunks) == 11
        for chunk in chunks:
            chunk.sequence.tokens.append(0)
    assert [len(sequence.tokens) for sequence in sequences] == [3] * 100 + [21]


def test_requests_that_overtake_each_other_all_end():
    """Each is (prompt tokens, new tokens, group). They could preempt each other in a circle."""
    requests = [(8, 8, 3), (40, 6, 1), (20, 1, 3), (36, 2, 2)]
    scheduler = scheduler_of(13, BLOCK, 5, 18)
    for index, (length, _, group) in enumerate(requests):
        scheduler.add(Sequence(index, [index] * length, group=group))
    for _ in range(150):
        for sequence in step(scheduler):
            if len(sequence.tokens) == sum(requests[sequence.id][:2]):
                scheduler.remove(sequence)
    assert scheduler.queue_lengths == (0, 0)


def test_blocks_that_a_window_has_left_are_shared_only_once_the_logits_are_finite():
    scheduler = scheduler_of(10**6, BLOCK, 128, 20, [10])

    def cached_tokens(index):
        scheduler.add(sequence := Sequence(index, [0] * 40 + [index], group=index))
        scheduler.schedule()
        scheduler.remove(sequence)
        return sequence.cached_tokens

    scheduler.add(first := Sequence(0, [0] * 200))
    while first.num_computed < 100:
        scheduler.schedule()
    assert cached_tokens(1) == 0
    while first not in step(scheduler):
        pass
    assert cached_tokens(2) == 40


@pytest.mark.parametrize("windows", [[40], [None, 40]], ids=str)
def test_a_prompt_longer_than_the_idle_limit_keeps_its_start_and_its_end(windows):
    managers = [BlockManager(BlockPool(10**6, 60), BLOCK, window, 20) for window in windows]
    scheduler, ids = Scheduler(managers, BLOCK, 4, 20), itertools.count()

    def cached_tokens(prompt):
        scheduler.add(sequence := Sequence(next(ids), list(prompt)))
        while len(sequence.tokens) < len(prompt) + 30:
            step(scheduler)
        scheduler.remove(sequence)
        return sequence.cached_tokens

    system_prompt = [1] * 100
    assert cached_tokens(system_prompt + [2] * 2001) == 0
    assert cached_tokens(system_prompt + [2] * 2001) == 2100
    assert cached_tokens(system_prompt + [3] * 2001) == 100
    assert managers[-1].pool.touched <= 60 + 2 * (40 + 20) // BLOCK


@pytest.fixture
def hybrid():
    """A scheduler for attention beside recurrent layers, its pool of slots, and one request."""
    pool, ids = BlockPool(100, 100), itertools.count()
    managers = [BlockManager(BlockPool(10**6, 10**6), 64), states := StateManager(pool, 64)]
    scheduler = Scheduler(managers, 64, 4, 100)

    def request(prompt, new_tokens, finite=True):
        scheduler.add(sequence := Sequence(next(ids), list(prompt)))
        while len(sequence.tokens) < len(prompt) + new_tokens:
            [chunk] = scheduler.schedule()
            states.prepare(chunk)
            if chunk.reaches_end:
                if finite:
                    scheduler.publish(sequence)
                sequence.tokens.append(0)
        scheduler.remove(sequence)
        return sequence

    return pool, request


def test_a_turn_goes_on_from_the_last_answer_or_else_from_its_prompt(hybrid):
    _, request = hybrid
    first = request([1] * 1000, 300)
    assert request(first.tokens + [2] * 50, 1).cached_tokens == 1280
    assert request([1] * 995 + [3] * 300, 1).cached_tokens == 960
    # The template took back a generation prompt that crossed a block's edge.
    request([4] * 1030, 1)
    assert request([4] * 1020 + [5] * 300, 1).cached_tokens == 960


def test_a_shared_start_gets_a_snapshot_once_two_prompts_have_shown_it(hybrid):
    _, request = hybrid
    hits = [request([1] * 200 + [index] * 500, 1).cached_tokens for index in range(2, 6)]
    assert hits == [0, 0, 192, 192]


def test_a_long_sequence_takes_no_more_slots_than_a_short_one(hybrid):
    pool, request = hybrid
    request([1] * 20_000, 2000)
    assert pool.touched == 4 and len(pool._blocks_by_hash) == 2


def test_a_snapshot_is_dropped_unless_the_logits_were_finite(hybrid):
    pool, request = hybrid
    request([1] * 1000, 1, finite=False)
    assert not pool._blocks_by_hash and pool.available == pool.capacity
