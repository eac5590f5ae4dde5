"""Other tools' quantised safetensors checkpoints, against the same values in float32."""

import json

import numpy as np
import pytest

from paddle_moe import LLM
from paddle_moe.checkpoint import stored as stored_tensors
from paddle_moe.checkpoint.quantized import transposed
from paddle_moe.checkpoint.quantized.methods import join_quantized, read_method
from paddle_moe.checkpoint.tensors import open_tensors
from paddle_moe.checkpoint.zoo import read_config
from paddle_moe.config import CheckpointError, Config
from tests.engine.test_downloads import look_up
from tests.support import hubs, quantized_models, tiny_models
from tests.support.quantized_models import FORMATS, FP8, save, write

PROMPT = tiny_models.PROMPT[:20]
MODULE = "model.layers.1.mlp.down_proj"
LIBRARIES = np.load(tiny_models.DATA / "quantized_models.npz")
# NVFP4's two scales are multiplied in an order that differs between libraries.
NVFP4_ROUNDING = 2 * np.finfo(np.float32).eps


def logits(folder, **options):
    return LLM(folder, dtype="float32", **options).logits(PROMPT)


def assert_same_model(quantized, exact, **options):
    np.testing.assert_allclose(logits(quantized, **options), logits(exact), rtol=0, atol=1e-4)


def assert_decodes_to(folder, config, expected):
    with open_tensors(folder) as stored:
        joined = join_quantized(stored, config)
        assert joined.keys() == expected.keys()
        for name, tensor in joined.items():
            is_nvfp4 = tensor.encoding and tensor.encoding.multipliers
            rounding = NVFP4_ROUNDING if is_nvfp4 else 0
            np.testing.assert_allclose(tensor.read(), expected[name], rtol=rounding, err_msg=name)


@pytest.mark.parametrize("format", sorted({key.partition(".")[0] for key in LIBRARIES}))
def test_a_matrix_equals_what_its_own_library_decodes(tmp_path, format):
    (tmp_path / "model.safetensors").write_bytes(LIBRARIES[f"{format}.file"].tobytes())
    config = Config({"quantization_config": json.loads(LIBRARIES[f"{format}.settings"].item())}, "")
    assert_decodes_to(tmp_path, config, {"matrix.weight": LIBRARIES[f"{format}.values"]})


@pytest.mark.parametrize("format", FORMATS)
def test_pieces_that_cut_words_blocks_and_stacks(tmp_path, monkeypatch, format):
    monkeypatch.setattr(stored_tensors, "_PIECE_BYTES", 27 * 192)
    monkeypatch.setattr(transposed, "_BAND_WORDS", 5 * 192)
    values = np.random.default_rng(0).standard_normal((3, 136, 192), np.float32)
    parts, exact = FORMATS[format].pack("stack.weight", values)
    parts = {name: np.array(part, order="C") for name, part in parts.items()}
    folder = save("llama", tmp_path, parts, FORMATS[format].settings)
    assert_decodes_to(folder, read_config(folder), {"stack.weight": exact})


@pytest.mark.parametrize(
    ("name", "format"),
    [
        *(("qwen2_moe", format) for format in FORMATS),
        *(("llama", format) for format in ("gptq_act_order", "awq")),
        *(("mixtral", format) for format in ("gptq_act_order", "compressed_nvfp4")),
        *(
            ("granite", f)
            for f in ("gptq", "awq", "w4a16_act_order", "fp8_tensor", "modelopt_nvfp4")
        ),
        ("granite_stacked_names", "mxfp4"),
        ("kimi_k25", "w4a16"),
        ("gemma3", "awq"),
        *(("gemma4", format) for format in ("w4a16", "compressed_fp8_channel", "modelopt_nvfp4")),
        *(("glm_moe_dsa", format) for format in ("awq", "modelopt_nvfp4")),
        *(("qwen3_5_moe", format) for format in ("fp8_block", "gptq")),
        *(("qwen3_next", format) for format in ("fp8_block", "awq", "modelopt_nvfp4")),
        *(("nemotron_h", format) for format in ("fp8_tensor", "modelopt_nvfp4")),
        ("granitemoehybrid", "compressed_fp8_channel"),
        *(("phi3", format) for format in ("gptq_act_order", "awq")),
        *(
            ("deepseek_v3", f)
            for f in ("gptq_act_order", "awq", "w8a8", "float_groups", "fp8_tensor")
        ),
    ],
)
def test_a_checkpoint_equals_its_values(tmp_path, name, format):
    assert_same_model(*write(name, tmp_path, FORMATS[format]))


def test_minimaxs_spelling_of_fp8(tmp_path):
    blocks = FORMATS["fp8_block"]
    spelled = blocks._replace(settings=blocks.settings | {"fmt": "float8_e4m3fn"})
    assert_same_model(*write("minimax_m2", tmp_path, spelled))


@pytest.mark.parametrize("format", ["gptq_act_order", "w4a16", "compressed_fp8_channel"])
def test_a_quantized_embedding_head_and_router(tmp_path, format):
    assert_same_model(*write("qwen2_moe", tmp_path, FORMATS[format], r"embed|lm_head|gate\."))


@pytest.mark.parametrize(
    ("name", "format", "expert_degree"),
    [
        ("qwen2_moe", "gptq_act_order", 1),
        ("deepseek_v3", "awq_by_96", 1),
        ("granite", "gptq_partial_group", 2),
    ],
)
def test_two_ranks_whose_shards_cut_groups(tmp_path, name, format, expert_degree):
    layout = {"tensor_parallel_degree": 2, "expert_parallel_degree": expert_degree}
    assert_same_model(*write(name, tmp_path, FORMATS[format]), **layout)


@pytest.mark.parametrize(("format", "reordered"), [("gptq", False), ("gptq_act_order", True)])
def test_only_a_real_order_is_kept(tmp_path, format, reordered):
    folder, _ = write("llama", tmp_path, FORMATS[format])
    with open_tensors(folder) as stored:
        tensor = join_quantized(stored, read_config(folder))[f"{MODULE}.weight"]
        assert bool(tensor.read_groups) == reordered


def test_only_biases_that_are_zero_and_have_no_place_are_dropped(tmp_path):
    stored, exact = quantized_models.tensors("qwen2", FORMATS["gptq"])
    for tensors in (stored, exact):
        tensors["model.layers.0.self_attn.q_proj.bias"] = np.zeros(128, np.float16)
    stored[f"{MODULE}.bias"] = np.zeros(128, np.float16)
    settings = FORMATS["gptq"].settings
    assert_same_model(
        save("qwen2", tmp_path / "a", stored, settings), save("qwen2", tmp_path / "b", exact)
    )
    stored[f"{MODULE}.bias"][5] = 1
    with pytest.raises(CheckpointError, match=f"{MODULE}.bias has no place"):
        LLM(save("qwen2", tmp_path / "c", stored, settings))


@pytest.mark.parametrize(
    ("format", "file", "settings"),
    [
        ("gptq_act_order", "quantize_config.json", {"bits": 4, "group_size": 64, "desc_act": True}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
        ("modelopt_nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
    ],
)
def test_a_method_that_only_a_side_file_announces(tmp_path, format, file, settings):
    quantized, exact = write("llama", tmp_path, FORMATS[format]._replace(settings=None))
    (quantized / file).write_text(json.dumps(settings))
    assert_same_model(quantized, exact)


@pytest.mark.parametrize(
    "settings",
    [
        {
            "quant_method": "compressed-tensors",
            "format": "dense",
            "kv_cache_scheme": {"num_bits": 8},
        },
        {"quant_method": "modelopt", "quant_algo": None, "kv_cache_quant_algo": "FP8"},
    ],
)
def test_the_kv_caches_scales_are_ignored(tmp_path, model_folder, settings):
    scales = ("k_scale", "v_scale", "k_proj.k_scale", "k_proj.output_scale")
    tensors = {f"model.layers.0.self_attn.{name}": np.array(2, np.float32) for name in scales}
    tensors |= tiny_models.weights("llama")
    folder = tiny_models.write(
        "llama", tmp_path, config={"quantization_config": settings}, tensors=tensors
    )
    np.testing.assert_array_equal(logits(folder), logits(model_folder("llama")))


def method_of(settings, key="quantization_config"):
    return read_method(Config({key: settings}, "config.json"))


def with_weights(format, **changes):
    weights = FORMATS[format].settings["config_groups"]["group_0"]["weights"] | changes
    return {"config_groups": {"group_0": {"weights": weights}}}


def transform(location):
    return {"transform_config": {"config_groups": {"u": {"apply": [{"location": location}]}}}}


def test_settings_that_are_accepted():
    settings = FORMATS["w4a16"].settings
    assert method_of({"quant_method": "paddle_moe", "quant_type": "a8w4"}) is None
    assert method_of(settings, "compression_config").typical_encoding.group == 32
    assert method_of(
        settings | transform("weight_input") | {"sparsity_config": {"format": "dense"}}
    )


@pytest.mark.parametrize(
    ("format", "change", "message"),
    [
        ("gptq", {"quant_method": "bitsandbytes"}, "'bitsandbytes'.*supported: gptq, awq"),
        ("gptq", {"bits": 3}, "bits 3 is not supported"),
        ("gptq", {"dynamic": {"+:.*": {"bits": 2}}}, "bits 2 is not supported"),
        ("gptq", {"group_size": 0}, "group_size must be"),
        ("gptq", {"checkpoint_format": "marlin"}, "'marlin' is not supported"),
        ("gptq", {"format": "bitblas"}, "'bitblas' is not supported"),
        ("gptq", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        ("awq", {"version": "GEMV"}, "'GEMV' is not supported"),
        ("awq", {"backend": "llm-awq"}, "'llm-awq' is not supported"),
        ("awq", {"bits": 8}, "bits 8 is not supported"),
        ("w4a16", {"format": "marlin-24"}, "'marlin-24' is not supported"),
        ("w4a16", {"format": "dense"}, "'dense' is not supported"),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("w4a16", transform("input"), "transform_config.*'input' is not supported"),
        ("w4a16", with_weights("w4a16", num_bits=3), "num_bits 3 is not supported"),
        ("compressed_nvfp4", with_weights("compressed_nvfp4", group_size=64), "16 or 32"),
        ("compressed_nvfp4", with_weights("compressed_nvfp4", symmetric=False), "symmetric"),
        ("modelopt_nvfp4", {"quant_algo": "NVFP4_AWQ"}, "'NVFP4_AWQ' is not supported"),
    ],
)
def test_an_unsupported_setting_is_named(format, change, message):
    with pytest.raises(CheckpointError, match=message):
        method_of(FORMATS[format].settings | change)


def test_only_a_supported_checkpoint_is_downloaded(tmp_path):
    folder, _ = write("llama", tmp_path, FORMATS["gptq"]._replace(settings=None))
    models = {"acme/three": folder, "acme/four": folder}
    with hubs.serve(tmp_path, hugging_face=models) as (environment, fetched):
        (folder / "quantize_config.json").write_text('{"bits": 3}')
        assert "bits 3 is not supported" in look_up(environment, "acme/three")
        assert not any("safetensors" in name for name in fetched)
        (folder / "quantize_config.json").write_text('{"bits": 4}')
        assert look_up(environment, "acme/four").split() == sorted(p.name for p in folder.iterdir())


def last_is(value):
    def change(array):
        array.flat[-1] = value
        return array

    return change


def shortened(array):
    return array[:-1]


NOT_FINITE = f"{MODULE}.weight has a scale that is not finite"


@pytest.mark.parametrize(
    ("format", "part", "change", "message"),
    [
        ("gptq", "qzeros", None, f"lacks its {MODULE}.qzeros"),
        ("gptq", "qweight", None, f"{MODULE}.(qzeros|g_idx) is int32"),
        ("gptq", "qweight", np.ravel, f"{MODULE}.qweight has shape"),
        ("gptq", "scales", shortened, rf"{MODULE}.scales has shape \[2, 128\].*\[3, 128\]"),
        ("gptq", "scales", last_is(np.inf), NOT_FINITE),
        ("gptq", "g_idx", last_is(3), f"{MODULE}.g_idx must hold groups from 0 to 2"),
        ("gptq", "g_idx", last_is(-1), f"{MODULE}.g_idx must hold groups"),
        ("gptq_act_order", "g_idx", None, f"lacks its {MODULE}.g_idx"),
        ("awq", "qzeros", np.float32, f"{MODULE}.qzeros is float32, but must be int32"),
        ("awq", "qweight", np.int16, f"{MODULE}.qweight is I16"),
        ("w4a16", "weight_shape", last_is(100), f"{MODULE}.weight_shape is"),
        ("w4a16", "weight_scale", last_is(np.nan), NOT_FINITE),
        ("w4a16_act_order", "weight_zero_point", None, f"lacks its {MODULE}.weight_zero_point"),
        (
            "w4a16_act_order",
            "weight_zero_point",
            shortened,
            f"{MODULE}.weight_zero_point has shape",
        ),
        ("w8a8", "weight", lambda codes: codes.astype(FP8), f"{MODULE}.weight fits none"),
        ("integer_groups", "weight_scale", shortened, f"{MODULE}.weight_scale has shape"),
        ("compressed_nvfp4", "weight_global_scale", last_is(0), NOT_FINITE),
        ("compressed_nvfp4", "weight_global_scale", last_is(np.inf), NOT_FINITE),
        ("modelopt_nvfp4", "weight_scale", last_is(np.nan), NOT_FINITE),
        ("modelopt_nvfp4", "weight_scale_2", None, f"lacks its {MODULE}.weight_scale_2"),
        ("mxfp4", "weight_scales", last_is(255), NOT_FINITE),
        ("fp8_tensor", "weight_scale", None, f"lacks its {MODULE}.weight_scale"),
    ],
)
def test_a_faulty_tensor_is_named(tmp_path, format, part, change, message):
    stored, _ = quantized_models.tensors("llama", FORMATS[format])
    array = stored.pop(f"{MODULE}.{part}")
    if change:
        stored[f"{MODULE}.{part}"] = change(array)
    with pytest.raises(CheckpointError, match=message):
        LLM(save("llama", tmp_path, stored, FORMATS[format].settings))


def test_a_stack_has_one_order(tmp_path):
    stored, _ = quantized_models.tensors("granite", FORMATS["gptq_act_order"])
    name = "model.layers.0.block_sparse_moe.input_linear.g_idx"
    stored[name] = np.stack([np.roll(stored[name], expert) for expert in range(7)])
    with pytest.raises(CheckpointError, match=f"{name} has an order for each matrix"):
        LLM(save("granite", tmp_path, stored, FORMATS["gptq_act_order"].settings))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-5], "cut short in second"),
        (lambda data: data[:-17], "cut short in first"),
        (lambda data: data.replace(b'"I32"', b'"Q4K"', 1), "first is Q4K"),
        (lambda data: data[:20], "damaged or unreadable"),
    ],
)
def test_the_tensor_at_fault_in_a_damaged_file_is_named(tmp_path, damage, message):
    tensors = dict.fromkeys(("first", "second"), np.zeros(4, np.int32))
    path = tiny_models.write("llama", tmp_path, tensors=tensors) / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(CheckpointError, match=message):
        LLM(tmp_path)
