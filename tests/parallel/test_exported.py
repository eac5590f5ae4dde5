"""One exported folder serves every rank layout."""

import numpy as np
import pytest

from tests.support import quantized_models, tiny_models
from tests.support.exported_models import export, logits

# Every shard of these sizes starts at a multiple of 64 inputs.
ALIGNED = {"hidden_size": 128, "head_dim": 64, "intermediate_size": 200, "num_attention_heads": 4}
LAYOUTS = pytest.mark.parametrize(
    "layout",
    [{"tensor_parallel_degree": 2, "expert_parallel_degree": 1}, {"expert_parallel_degree": 2}],
    ids=["sharded experts", "whole experts"],
)
pytestmark = [
    pytest.mark.parametrize("spawned", [("shared", 2)], indirect=True, ids=str),
    pytest.mark.usefixtures("executor"),
]


@LAYOUTS
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("granite", None),
        ("llama_biased", None),
        ("granite", "weight_only_int4"),
        ("ernie4_5_moe", "weight_only_int4"),
        ("deepseek_v3", "weight_only_int8"),
        ("olmoe", "weight_only_int8"),
        ("mixtral", "gptq_act_order"),
        ("deepseek_v3", "awq"),
        ("deepseek_v3", "fp8_block"),
    ],
)
def test_two_ranks_equal_one(model_folder, tmp_path, name, kind, layout):
    source = model_folder(name)
    if format := quantized_models.FORMATS.get(kind):
        source, kind = quantized_models.write(name, tmp_path, format)[0], None
    folder = export(source, tmp_path / "out", kind)
    expected = logits(folder)
    np.testing.assert_allclose(
        logits(folder, **layout), expected, atol=1e-4 * np.abs(expected).max()
    )


@LAYOUTS
@pytest.mark.parametrize("sizes", [{}, ALIGNED], ids=["cut blocks", "whole blocks"])
@pytest.mark.parametrize("quant_type", ["a8w8", "a8w4"])
def test_with_int8_activations_only_their_rounding_differs(tmp_path, quant_type, sizes, layout):
    sizes = sizes | {"num_experts_per_tok": 5}  # every expert, so that no choice can flip
    tensors = tiny_models.weights("mixtral", sizes)
    source = tiny_models.write("mixtral", tmp_path / "source", config=sizes, tensors=tensors)
    folder = export(source, tmp_path / "out", quant_type)
    expected = logits(folder)
    assert np.std(logits(folder, **layout) - expected) < 0.05 * np.std(expected)
