"""Exported and quantised folders through PaddleNLP's Auto classes."""

import numpy as np
import pytest
from paddlenlp.transformers import AutoConfig, AutoModelForCausalLM

from paddle_moe.paddlenlp import disable, enable
from tests.support import quantized_models
from tests.support.exported_models import PROMPT, export, logits


@pytest.mark.parametrize("kind", ["exported", "gptq_act_order", "awq", "w4a16"])
def test_logits_are_those_of_the_engine(model_folder, tmp_path, kind):
    if kind == "exported":
        folder = export(model_folder("llama"), tmp_path / "out", "weight_only_int4")
    else:
        folder, _ = quantized_models.write("llama", tmp_path, quantized_models.FORMATS[kind])
    enable()
    try:
        config = AutoConfig.from_pretrained(str(folder))
        model = AutoModelForCausalLM.from_pretrained(str(folder), config=config, dtype="float32")
    finally:
        disable()
    actual = model(np.array([PROMPT]), return_dict=True).logits.numpy()[0]
    np.testing.assert_array_equal(actual, logits(folder))
