"""The engine's sampler on a device whose copies are counted."""

import numpy as np
import pytest

from paddle_moe import SamplingParams
from paddle_moe.engine import sampler
from paddle_moe.engine.logits_processors import LogitChanges
from paddle_moe.ops.device import Device
from tests.emulator.device import counting
from tests.support.tensors import normal

pytestmark = pytest.mark.device

SAMPLED = {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3}


def sample(logits, options, changes, device):
    rows = [sampler.Row(SamplingParams(**options), 7, i, changes) for i in range(len(logits))]
    on_device = device.tensor(logits)
    with counting() as counts:
        return sampler.sample(on_device, rows, device), counts


@pytest.mark.parametrize(
    ("options", "repeated", "uploads", "launches"),
    [({}, [], 0, 2), ({"temperature": 1}, [], 1, 2), (SAMPLED, [3, 4], 1, 4)],
)
def test_one_asynchronous_upload_and_one_read_back(rng, options, repeated, uploads, launches):
    arguments = normal(rng, 5, 50), options, LogitChanges(frozenset(repeated))
    sampled, counts = sample(*arguments, Device.named("gpu"))
    assert sampled == sample(*arguments, Device.named("cpu"))[0]
    assert (counts.blocking_uploads, counts.async_uploads, counts.read_backs) == (0, uploads, 1)
    assert counts.launches == launches


def test_biases_and_logprobs_are_those_of_the_cpu(rng):
    logits, options = normal(rng, 5, 50), SAMPLED | {"logprobs": True, "top_logprobs": 3}
    changes = LogitChanges(frozenset({3, 4}), {4: 3.0, 9: -np.inf})
    on_gpu, on_cpu = (sample(logits, options, changes, Device.named(x))[0] for x in ("gpu", "cpu"))
    for actual, expected in zip(on_gpu, on_cpu, strict=True):
        assert actual.token == expected.token and type(actual.token) is int
        np.testing.assert_allclose(actual[1:3], expected[1:3], atol=1e-5)
        np.testing.assert_allclose(actual.top_logprobs, expected.top_logprobs, atol=1e-5)
