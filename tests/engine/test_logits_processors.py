import math

import numpy as np

from paddle_moe import SamplingParams
from paddle_moe.engine import sampler
from paddle_moe.engine.logits_processors import (
    LogitChanges,
    changes_per_row,
    make_processors,
)
from paddle_moe.ops.device import Device

PARAMS = SamplingParams(
    repetition_penalty=2, presence_penalty=1, frequency_penalty=0.25, min_tokens=3
)


def test_draft_tokens_count_for_later_rows_and_are_rolled_back():
    processors = make_processors(PARAMS, prompt=[1], stop_token_ids=[9])
    for processor in processors:
        processor.advance(2)
    now = LogitChanges(frozenset({1, 2}), {2: -1.25, 9: -math.inf})
    assert changes_per_row(processors, (2, 3)) == [
        now,
        LogitChanges(frozenset({1, 2}), {2: -1.5, 9: -math.inf}),
        LogitChanges(frozenset({1, 2, 3}), {2: -1.5, 3: -1.25}),
    ]
    assert changes_per_row(processors, ()) == [now]


def test_only_a_repeated_token_is_penalised_and_before_its_bias():
    device, logits = Device.named("cpu"), np.array([[3, 4]] * 4, np.float32)
    changes = [
        LogitChanges(frozenset({1})),  # 3 against 2
        LogitChanges(frozenset({1}), {1: 1.5}),  # 3 against 3.5
        LogitChanges(frozenset({1}), {1: 0.5}),  # 3 against 2.5
        LogitChanges(frozenset({0}), {1: -2}),  # 1.5 against 2
    ]
    rows = [sampler.Row(PARAMS, 0, 0, each) for each in changes]
    sampled = sampler.sample(device.tensor(logits), rows, device)
    assert [each.token for each in sampled] == [0, 1, 0, 1]
