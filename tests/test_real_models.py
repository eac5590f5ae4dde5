"""Real models against what transformers gave for them, and memory at real sizes."""

import json
from functools import cache
from pydoc_data.topics import topics

import numpy as np
import pytest

from paddle_moe import LLM, SamplingParams
from paddle_moe.cli.accuracy import measure
from tests.support import real_models
from tests.support.processes import COMMAND, execute, python
from tests.support.real_models import MODELS
from tests.support.tiny_models import DATA

pytestmark = pytest.mark.slow

EXPECTED = np.load(DATA / "real_models.npz")
MEMORY = """
    import json, sys
    def memory(label):
        words = open("/proc/self/status").read().split()
        return int(words[words.index(label) + 1]) * 1024
    from paddle_moe import LLM, SamplingParams
"""


@cache
def divergence(name, folder=None, **options):
    """A lower bound, as unlikely tokens are stored as one; tools/accuracy.py has them all."""
    with LLM(folder or MODELS[name], **options) as llm:
        passage = llm.tokenizer.encode(real_models.PASSAGE.read_text())[
            : real_models.PASSAGE_TOKENS
        ]
        assert passage == EXPECTED[f"{name}.passage"].tolist()
        logprobs = real_models.log_softmax(llm.logits(passage))
    coarse = real_models.coarsen(logprobs, EXPECTED[f"{name}.likeliest"].astype(int))
    return real_models.mean_kl(EXPECTED[f"{name}.logprobs"], coarse)


@pytest.mark.parametrize("name", MODELS)
def test_kl_divergence_by_default(name):
    assert divergence(name) <= 0.0003


@pytest.mark.parametrize(
    ("options", "highest"),
    [
        ({"quant_type": "a8w8"}, 0.006),
        ({"quant_type": "weight_only_int8"}, 0.006),
        ({"quant_type": "a8w4"}, 0.1),
        ({"quant_type": "weight_only_int4"}, 0.1),
        ({"kv_cache_dtype": "fp8_hybrid"}, 0.003),
        ({"kv_cache_dtype": "int8"}, 0.003),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["granite", "smol"])
def test_kl_divergence_of_each_lossy_format(name, options, highest):
    # The lower bound shows that the format was really used.
    assert 2 * divergence(name) < divergence(name, **options) <= highest


@pytest.mark.parametrize("name", MODELS)
def test_greedy_answers_in_float32(name):
    with LLM(MODELS[name], dtype="float32") as llm:
        for index, messages in enumerate(real_models.chats(name)):
            answer = llm.chat(messages, SamplingParams(real_models.ANSWER_TOKENS, ignore_eos=True))
            assert answer.prompt_token_ids == EXPECTED[f"{name}.chat{index}"].tolist()
            assert answer.token_ids == EXPECTED[f"{name}.answer{index}"].tolist()


@pytest.mark.parametrize(("quant_type", "weight_bytes"), [(None, 2.67e9), ("a8w8", 1.44e9)])
def test_peak_memory_and_that_close_frees_it(quant_type, weight_bytes):
    code = f"""
    llm = LLM({MODELS["granite"]!r}, quant_type={quant_type!r})
    llm.generate([list(range(512))], SamplingParams(8))
    llm.close()
    print(json.dumps([memory("VmHWM:"), memory("VmRSS:")]))
    """
    peak, after = json.loads(python(MEMORY + code).stdout)
    assert weight_bytes < peak < 1.15 * weight_bytes + 0.7e9
    assert after < 0.7e9


def test_calibration_leaves_a_third_of_the_divergence_on_other_text_of_its_kind(tmp_path):
    scored, text, folder = ("formatstrings", "import", "try"), tmp_path / "text", tmp_path / "out"
    # The topic "compound" repeats "try".
    others = (topics[name] for name in topics if name not in (*scored, "compound"))
    text.write_text("".join(others), "utf-8")
    flags = ["--model_name_or_path", MODELS["smol"], "--output_path", folder]
    flags += ["--quant_type", "a8w4", "--calibration_file", text]
    execute([*COMMAND, "export", *flags], timeout=1800)
    exact = LLM(MODELS["smol"], dtype="float32")
    ids = exact.tokenizer.encode("".join(topics[name] for name in scored))[:2048]
    calibrated, plain = (
        measure(llm, exact, ids, 512).divergence
        for llm in (LLM(folder), LLM(MODELS["smol"], quant_type="a8w4"))
    )
    assert calibrated < plain / 3
    # The passage is unlike the calibration text, and must still gain.
    assert divergence("smol", folder) < divergence("smol", quant_type="a8w4")


def test_an_export_holds_one_matrix_at_a_time_and_is_not_read_until_it_is_used(tmp_path):
    code = f"""
    from paddle_moe.cli import main
    flags = ["--model_name_or_path", {MODELS["granite"]!r}, "--output_path", sys.argv[1]]
    assert main(["export", *flags, "--quant_type", "a8w8"]) == 0
    llm = LLM(sys.argv[1])
    print(json.dumps([memory("VmHWM:"), llm.weight_bytes]))
    """
    peak, weight_bytes = json.loads(python(MEMORY + code, tmp_path).stdout)
    assert peak < 0.7e9 and weight_bytes > 1.4e9


def test_a_hundred_thousand_queued_prompts(model_folder):
    code = """
    llm = LLM(sys.argv[1])
    before = memory("VmRSS:")
    prompts = [f"prompt {i}" for i in range(100_000)]
    answers = llm.generate(prompts, SamplingParams(2, ignore_eos=True))
    assert [len(answer.token_ids) for answer in answers] == [2] * 100_000
    print(memory("VmHWM:") - before)
    """
    assert int(python(MEMORY + code, model_folder("granite")).stdout) < 0.4e9


@pytest.mark.parametrize("expert_parallel_degree", [1, 2])
def test_granite_on_two_ranks(expert_parallel_degree):
    degrees = {"tensor_parallel_degree": 2, "expert_parallel_degree": expert_parallel_degree}
    with LLM(MODELS["granite"], dtype="float32", **degrees) as llm:
        assert llm.weight_bytes <= 0.6 * 2.67e9
        for index, messages in enumerate(real_models.chats("granite")):
            answer = llm.chat(messages, SamplingParams(real_models.ANSWER_TOKENS, ignore_eos=True))
            assert answer.token_ids == EXPECTED[f"granite.answer{index}"].tolist()
