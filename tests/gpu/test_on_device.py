"""The whole GPU path, Python included, on a device whose memory the host cannot touch."""

import json
import signal
from dataclasses import replace

import numpy as np
import pytest

from paddle_moe import LLM, SamplingParams, ops
from paddle_moe.ops import reference
from paddle_moe.ops.device import Device, gpu_place
from paddle_moe.ops.native import paddle
from tests.emulator.device import counting
from tests.ops.test_graphs import MoeBlock
from tests.support import quantized_models
from tests.support.exported_models import export
from tests.support.processes import python
from tests.support.tensors import assert_close, normal, tensor
from tests.support.tiny_models import PROMPT
from tools.benchmarks.support.server_process import Server

pytestmark = pytest.mark.device

# By default, one model's cache would fill the card.
SMALL = {"dtype": "float32", "kv_cache_tokens": 512}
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


def assert_answers_as_on_cpu(folder, prompts=PROMPTS, params=PARAMS, **options):
    answers = []
    for device in ("gpu", "cpu"):
        with LLM(folder, device=device, **SMALL | options) as llm:
            assert llm.device.place.is_custom_place() == (device == "gpu")
            answers.append(llm.generate(prompts, params))
    assert_same_answers(*answers)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama_aligned", {}),
        ("granite_aligned", {"max_step_tokens": 8, "count_expert_tokens": True}),
        ("granite_aligned", {"quant_type": "weight_only_int8"}),
        ("qwen2_moe", {"use_graphs": False}),
        ("deepseek_v2_lite", {}),
        ("glm_moe_dsa", {}),
    ],
)
def test_a_model_answers_as_on_cpu(model_folder, name, options):
    assert_answers_as_on_cpu(model_folder(name), **options)


@pytest.mark.parametrize("format", ["gptq_act_order", "compressed_nvfp4", "fp8_tensor"])
def test_a_quantized_checkpoint_answers_as_on_cpu(tmp_path, format):
    folder, _ = quantized_models.write("granite", tmp_path, quantized_models.FORMATS[format])
    assert_answers_as_on_cpu(folder, PROMPTS[1:])


def test_an_exported_folder_answers_as_on_cpu(model_folder, tmp_path):
    assert_answers_as_on_cpu(export(model_folder("granite"), tmp_path / "out", "weight_only_int8"))


def test_drafts_and_penalties(model_folder):
    params = replace(PARAMS, max_tokens=8, temperature=0, frequency_penalty=0.01, top_logprobs=2)
    speculating = {"speculate_method": "inference_with_reference", "speculate_max_ngram_size": 1}
    assert_answers_as_on_cpu(model_folder("granite"), [PROMPT[:3] * 3], params, **speculating)


@pytest.mark.parametrize(
    "name", ["llama_aligned", "granite_aligned", "deepseek_v2_lite", "glm_moe_dsa"]
)
def test_a_decode_step_is_one_graph_and_reads_back_only_its_tokens(model_folder, name):
    totals = []
    options = {"dtype": "bfloat16", "kv_cache_dtype": "int8", "prefix_cache": False}
    with LLM(model_folder(name), **SMALL | options) as llm:
        for tokens in (2, 2, 4):  # the first call records the step
            with counting() as counts:
                llm.generate([[1, 2]], SamplingParams(tokens, ignore_eos=True))
            totals.append(counts.as_dict())
    step = {key: (totals[2][key] - totals[1][key]) / 2 for key in totals[0]}
    assert (step["graph_launches"], step["read_backs"], step["blocking_uploads"]) == (1, 1, 0)


def test_the_server_answers_as_on_cpu(model_folder):
    folder, request = model_folder("granite"), {"prompt": "hi", "max_tokens": 4, "temperature": 0}
    flags = [word for name, value in SMALL.items() for word in (f"--{name}", value)]
    with Server("--model_name_or_path", folder, "--device", "gpu", *flags) as server:
        status, body = server.ask("/v1/completions", request | {"model": str(folder)})
    [expected] = LLM(folder, device="cpu", **SMALL).generate("hi", SamplingParams(4))
    assert status == 200 and json.loads(body)["choices"][0]["text"] == expected.text != ""


def test_a_saved_program_loads_and_predicts(rng, tmp_path):
    block, x, path = MoeBlock(rng), normal(rng, 13, 24), str(tmp_path / "block")
    paddle.jit.save(block, path, [paddle.static.InputSpec([None, 24])])
    config = paddle.inference.Config(f"{path}.json", f"{path}.pdiparams")
    config.enable_custom_device("emulator")
    predictor, loaded = paddle.inference.create_predictor(config), paddle.jit.load(path)
    for run in (loaded, lambda x: predictor.run([x])[0]):
        with counting() as counts:
            y = run(tensor(x))
        assert counts.launches >= 3
        assert_close(y.numpy(), block.expected(x))


def test_a_graph_may_pass_a_value_that_paddle_keeps_on_the_cpu(rng):
    def forward(q):
        return ops.attention(q, q, q, lengths=paddle.shape(q)[1:2])

    q, spec = normal(rng, 1, 5, 2, 8), paddle.static.InputSpec([1, None, 2, 8])
    actual = paddle.jit.to_static(forward, [spec], full_graph=True)(tensor(q))
    assert_close(actual.numpy(), reference.attention(q, q, q))


@pytest.mark.parametrize("trains", [False, True])
def test_an_eager_call_refuses_a_tensor_on_the_cpu(trains):
    x, bias = paddle.ones([1, 8]), paddle.ones([1]).cpu()
    x.stop_gradient = not trains
    with pytest.raises(ValueError, match=r"bias is on Place\(cpu\)"):
        ops.linear(x, x, bias)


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
