"""Whole tiny models through `LLM` on the GPU kernels. test_families.py has them in float32."""

import numpy as np
import pytest

from paddle_moe import LLM, SamplingParams, ops
from paddle_moe.decoder import latent_attention
from paddle_moe.ops.native import library
from tests.emulator.device import counting
from tests.support import tiny_models
from tests.support.op_calls import valid_calls
from tests.support.real_models import log_softmax
from tests.support.tensors import run, tensor
from tests.support.tiny_models import PROMPT, STORED_POSITIONS

pytestmark = pytest.mark.gpu_only

EXPECTED = tiny_models.expectations()
PARAMS = SamplingParams(6, temperature=0.9, top_p=0.9, seed=5, ignore_eos=True, logprobs=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "name",
    [
        "llama_aligned",
        "granite_aligned",
        "llama_biased",
        "deepseek_v2_lite",
        "qwen3",
        "qwen3_5",
        "granitemoehybrid_dense",
    ],
)
def test_16_bit_models_lose_no_more_than_transformers_does_in_that_type(
    model_folder, backend, name, dtype
):
    llm = LLM(model_folder(name), dtype=dtype, max_step_tokens=100)
    error = llm.logits(PROMPT)[STORED_POSITIONS] - EXPECTED[f"{name}.logits"]
    assert 0 < np.median(np.abs(error)) < 1.5 * EXPECTED[f"{name}.{dtype}_error"]


@pytest.mark.parametrize("name", ["llama_aligned", "granite_aligned", "deepseek_v2_lite"])
def test_decode_agrees_with_prefill_in_float16(model_folder, backend, name):
    llm = LLM(model_folder(name), dtype="float16")
    for prompt, answer in zip(
        (PROMPT, PROMPT[:3]), llm.generate([PROMPT, PROMPT[:3]], PARAMS), strict=True
    ):
        logprobs = log_softmax(llm.logits(prompt + answer.token_ids))[len(prompt) - 1 : -1]
        np.testing.assert_allclose(
            answer.logprobs, logprobs[np.arange(6), answer.token_ids], atol=0.03
        )


def test_decode_is_replayed_as_graphs_unless_switched_off(model_folder, backend):
    prompts, folder = [PROMPT[:62], PROMPT[5:9]], model_folder("granite_aligned")
    with counting(backend) as counts:
        plain = LLM(folder, use_graphs=False).generate(prompts, PARAMS)
    assert counts.graph_launches == 0
    with counting(backend) as counts:
        assert LLM(folder).generate(prompts, PARAMS) == plain
    assert counts.graph_launches == 4  # after the prefill, and the step that is recorded


def test_a_runtime_without_graphs_still_decodes(model_folder, backend, monkeypatch):
    expected = LLM(model_folder("llama")).generate([[1]], PARAMS)
    monkeypatch.setenv("EMULATED_NO_GRAPHS", "1")
    with pytest.warns(RuntimeWarning, match="starting a graph failed"):
        assert LLM(model_folder("llama")).generate([[1]], PARAMS) == expected


def test_preemption_and_the_prefix_cache(model_folder, backend):
    prompts, folder = (
        [PROMPT[:126], PROMPT[:64] + PROMPT[:63], PROMPT[9:80]],
        model_folder("granite"),
    )
    crowded = LLM(folder, dtype="float32", kv_cache_tokens=256, max_step_tokens=130)
    answers = crowded.generate(prompts, PARAMS)
    assert crowded.client.engine.scheduler.preemptions > 0
    answers += crowded.generate(prompts[-1:], PARAMS)
    prompts += prompts[-1:]
    assert answers[-1].cached_tokens == 64
    library.override_cpu_backend("")
    for answer, on_cpu in zip(
        answers, LLM(folder, dtype="float32").generate(prompts, PARAMS), strict=True
    ):
        assert answer.token_ids == on_cpu.token_ids
        np.testing.assert_allclose(answer.logprobs, on_cpu.logprobs, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"dtype": "float32"}, 1e-4),
        ({"dtype": "float16", "quant_type": "weight_only_int8", "kv_cache_dtype": "int8"}, 0.03),
    ],
    ids=["float32", "quantised"],
)
def test_an_expanded_prefill_answers_as_an_absorbed_one(
    model_folder, backend, monkeypatch, options, tolerance
):
    """The steps have chunks, a prefix hit, and two expanded parts beside an absorbed one."""

    def answers():
        llm = LLM(model_folder("deepseek_v2_lite"), max_step_tokens=70, **options)
        params = SamplingParams(2, temperature=0, ignore_eos=True, logprobs=True)
        first = llm.generate([PROMPT[:75]], params)
        return first + llm.generate([PROMPT[:90], PROMPT[9:30], PROMPT[3:6]], params)

    absorbed, expand, blocks = answers(), ops.expanded_attention, set()

    def watched(*arguments, max_blocks, **keywords):
        blocks.add((arguments[0].shape[0], max_blocks))
        return expand(*arguments, max_blocks=max_blocks, **keywords)

    monkeypatch.setattr(latent_attention, "MIN_EXPANDED_QUERIES", 16)
    monkeypatch.setattr(latent_attention, "MAX_PART_KEYS", 128)
    monkeypatch.setattr(ops, "expanded_attention", watched)
    for answer, expected in zip(answers(), absorbed, strict=True):
        assert answer.token_ids == expected.token_ids
        np.testing.assert_allclose(answer.logprobs, expected.logprobs, atol=tolerance)
    assert blocks == {(70, 2), (26, 2), (21, 1)}


def test_the_cache_follows_free_device_memory(model_folder, tmp_path, backend):
    llm = LLM(tiny_models.write("llama", tmp_path, config={"max_position_embeddings": 10**8}))
    assert 0.5 < llm.client.engine._cache.nbytes / llm.device.free_memory() < 0.9
    with pytest.raises(MemoryError, match="a KV cache"):
        LLM(model_folder("llama"), kv_cache_tokens=2_000_000)


def test_what_a_gpu_lacks_is_refused(model_folder, backend):
    with pytest.raises(ValueError, match="a8w8 is for CPU only"):
        LLM(model_folder("llama"), quant_type="a8w8")
    wide = np.zeros((1, 1, 1, 264), np.float16)
    with pytest.raises(ValueError, match="at most 256 channels"):
        run("attention", wide, wide, wide)
    call = valid_calls(1)["latent_attention"]
    shapes = {"q_latent": (1, 3 * 520), "latent": (1, 520), "cache": (3, 1, 64, 524)}
    with pytest.raises(ValueError, match="an MLA latent has at most 512 channels"):
        run(
            "latent_attention",
            **call | {name: np.zeros(s, np.float32) for name, s in shapes.items()},
        )


def test_a_weight_packed_for_the_gpu_is_not_misread_on_cpu(backend):
    square = np.ones((64, 64), np.float32)
    packed = ops.pack(tensor(square))
    library.override_cpu_backend("")
    with pytest.raises(ValueError, match="packing it on this device"):
        run("linear", square, packed)
