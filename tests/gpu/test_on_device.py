"""The whole GPU path, Python included, on a device whose memory the host cannot touch."""

import signal

import numpy as np
import pytest

from paddle_moe import LLM, SamplingParams, ops
from paddle_moe.ops.device import Device, gpu_place
from paddle_moe.ops.native import paddle
from tests.emulator.device import counting
from tests.support.processes import python
from tests.support.tiny_models import PROMPT

pytestmark = pytest.mark.device

PROMPTS = [PROMPT[:20], PROMPT[5:8]]
PARAMS = SamplingParams(4, temperature=0.9, top_p=0.9, seed=5, ignore_eos=True, logprobs=True)


def assert_same_answers(answers, expected):
    for answer, on_cpu in zip(answers, expected, strict=True):
        assert answer.token_ids == on_cpu.token_ids
        np.testing.assert_allclose(answer.logprobs, on_cpu.logprobs, atol=1e-4)


def test_the_host_cannot_read_a_tensor():
    code = """
        import ctypes, paddle, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        x = paddle.to_tensor([7])
        print(x.item(), flush=True)
        ctypes.string_at(x.data_ptr(), 1)
        """
    done = python(code, check=False)
    assert done.stdout.startswith("7\n") and done.returncode == -signal.SIGSEGV


def test_copies_and_launches_are_counted():
    device, values = Device.named(None), np.ones((2, 8), np.float32)
    with counting() as counts:
        x = device.tensor(values)
    assert (counts.blocking_uploads, counts.read_backs) == (1, 0) and counts.synchronizations
    with counting() as counts:
        device.refresh(x, values)
        y = ops.rms_norm(x, x[0])
    assert (counts.async_uploads, counts.launches) == (1, 1)
    with counting() as counts:
        y.numpy()
    assert (counts.read_backs, counts.launches) == (1, 0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama_aligned", {}),
        ("granite_aligned", {}),
        ("deepseek_v2_lite", {}),
        ("granite_aligned", {"quant_type": "weight_only_int8"}),
    ],
)
def test_a_model_answers_as_on_cpu(model_folder, name, options):
    llm, on_cpu = (
        LLM(model_folder(name), device=device, dtype="float32", kv_cache_tokens=512, **options)
        for device in (None, "cpu")
    )
    assert llm.device.place.is_custom_place()
    assert_same_answers(llm.generate(PROMPTS, PARAMS), on_cpu.generate(PROMPTS, PARAMS))


def test_an_op_runs_on_the_card_of_its_tensors():
    first, second = (paddle.ones([1, 8], device=gpu_place(card)) for card in (0, 1))
    for x in (second, first, second):
        y = ops.linear(x, x)
        assert y.item() == 8 and str(y.place) == str(x.place)
    with pytest.raises(ValueError, match=r"weight is on .*:1.* but x is on .*:0"):
        ops.linear(first, second)


@pytest.mark.skipif(paddle.__version__ < "3.3", reason="needs graphs on a custom device")
def test_the_first_op_may_be_inside_the_callers_own_graph_capture():
    python(
        """
        import paddle
        from paddle.device.cuda.graphs import CUDAGraph
        from paddle_moe import ops
        x, graph = paddle.ones([1, 8]), CUDAGraph()
        graph.capture_begin()
        y = ops.linear(x, x)
        graph.capture_end()
        for value in (2, 3):
            x.fill_(value)
            graph.replay()
            assert y.item() == 8 * value * value
        graph.reset()
        """
    )
