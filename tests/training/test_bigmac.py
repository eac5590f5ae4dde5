"""The `bigmac` family, the script that trains one, and the formulas in the docs."""

import json
import shutil
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from paddle_moe import LLM
from paddle_moe.config import CheckpointError
from paddle_moe.ops.native import paddle
from tests.support.processes import COMMAND, ROOT, execute
from tests.support.tiny_models import DATA
from tests.training import formulas
from tools.bigmac_model import LanguageModel

# It stays as it is, to show that what version 1 wrote still opens.
VERSION_1 = DATA / "bigmac_version_1"
IDS = [3, 1, 4, 1, 5, 9, 2, 6]


def tiny_model(latent_size, gated):
    sizes = {"vocab_size": 11, "hidden_size": 12, "intermediate_size": 7, "num_hidden_layers": 2}
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "gated_experts": gated}
    return LanguageModel(
        sizes | experts | {"num_attention_heads": 2, "moe_latent_size": latent_size}
    )


@pytest.mark.parametrize(("latent_size", "gated"), [(5, False), (5, True), (None, False)])
def test_the_engine_serves_what_was_trained(backend, tmp_path, latent_size, gated):
    model = tiny_model(latent_size, gated)
    model.save(tmp_path)
    expected = model(paddle.to_tensor([IDS]))[0][0].numpy()
    np.testing.assert_allclose(LLM(tmp_path, dtype="float32").logits(IDS), expected, atol=1e-4)


def test_version_1_opens_and_a_later_one_is_refused(tmp_path):
    expected = load_file(VERSION_1 / "logits")["logits"]
    np.testing.assert_allclose(LLM(VERSION_1, dtype="float32").logits(IDS), expected, atol=1e-4)
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"format_version": 2}))
    with pytest.raises(CheckpointError, match="format_version 2 needs a later"):
        LLM(tmp_path)


def test_the_script_trains_both_twins_for_generate(tmp_path):
    (tmp_path / "text").write_text("one two three four five six seven eight\n" * 400)
    arguments = [tmp_path / "text", tmp_path, "--steps", 30, "--seeds", 1]
    execute([sys.executable, "-m", "tools.train_bigmac", *arguments], cwd=ROOT)
    assert "<svg" in (tmp_path / "loss.svg").read_text()
    for name in ("fine_grained", "bigmac"):
        flags = ["--model_name_or_path", tmp_path / name, "--prompt", "one two", "--max_length", 3]
        assert execute([*COMMAND, "generate", *flags]).stdout == " three four five\n"


def test_the_formulas_reproduce_the_papers_table_4():
    hidden, layers, vocabulary, tokens = 2048, 24, 50257, 2**19
    sizes = [
        layers * formulas.layer_parameters(hidden, 64, 0.25, bigmac=b) + vocabulary * hidden
        for b in (False, True)
    ]
    assert [round(size / 1e9, 2) for size in sizes] == [3.73, 3.78]
    flops = [
        layers * formulas.layer_flops(hidden, 8, 0.25, 2048, bigmac=b) + 6 * vocabulary * hidden
        for b in (False, True)
    ]
    assert round(100 * (flops[1] / flops[0] - 1), 2) == 4.54
    traffic = [layers * formulas.step_traffic(tokens, width, 8, 32, 2) for width in (hidden, 512)]
    assert [size / 2**30 for size in traffic] == [1488, 372]
