"""Whole GGUF models, against transformers' logits or against the same model in safetensors."""

import json
import pickle
import re

import numpy as np
import pytest
from safetensors.numpy import save_file

from paddle_moe import LLM, SamplingParams, cli
from paddle_moe.checkpoint.gguf.architectures import ARCHITECTURES
from paddle_moe.checkpoint.locate import locate
from paddle_moe.checkpoint.tensors import open_tensors
from paddle_moe.checkpoint.zoo import families, family_of, read_spec
from paddle_moe.config import GENERATION_FILE, Config
from paddle_moe.text.tokenizer import TOKENIZER_FILES
from tests.support import gguf_files, gguf_metadata, tiny_models
from tests.support.exported_models import export
from tests.support.gguf_files import Blocks, convert, random_blocks, write
from tests.support.tiny_models import CONFIGS, PROMPT, STORED_POSITIONS

EXPECTED = tiny_models.expectations()
SLOW = pytest.mark.slow
_NO_WINDOW = {"use_sliding_window": False, "sliding_window": None, "layer_types": None}
_ONE_MSCALE = {"rope_scaling": CONFIGS["deepseek_v2"]["rope_scaling"] | {"mscale": 0.707}}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
# These take out of a tiny model what a GGUF file does not record.
CHANGES = {
    "llama_biased": {"hidden_act": "silu"},
    "llama_yarn_tuned": {
        "rope_scaling": _YARN | {"beta_fast": 8, "beta_slow": 2, "attention_factor": 1.3}
    },
    **dict.fromkeys(("mistral", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe"), _NO_WINDOW),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "kimi_k25"), _ONE_MSCALE),
    "deepseek_v2_lite": _ONE_MSCALE | {"n_group": 1, "topk_group": 1},
    "qwen3_next": {"norm_topk_prob": True},
    "nemotron_h": {"hybrid_override_pattern": "M-*M-"},
    "deepseek_v32": _ONE_MSCALE,
    "gemma3": {"num_hidden_layers": 7, "sliding_window_pattern": 6, "query_pre_attn_scalar": 10},
    "gpt_oss": {"swiglu_limit": 7.0},
}
# Without Mamba, the converter gives these the architectures of Granite 3.
GRANITE_4 = [
    (name, {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"})
    for name in ("granitemoehybrid", "granitemoehybrid_dense")
]
UNCHANGED = [
    *("llama", "llama_linear", "llama3", "llama_yarn", "granite", "mixtral", "olmoe"),
    *("glm4_moe", "glm4_moe_grouped", "smollm3", "ernie4_5", "ernie4_5_moe"),
    *("minimax_m2", "phi3", "qwen3_5", "qwen3_5_moe", "nemotron_h_latent", "granitemoehybrid"),
    *("granitemoehybrid_dense", "gemma4", "glm4_moe_lite", "glm_moe_dsa"),
]
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 64}
WIDE_LATENT = {
    **_ONE_MSCALE,
    **dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 256),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank"), 256),
    **{"num_attention_heads": 4, "qk_nope_head_dim": 32, "v_head_dim": 64},
}
# As in Qwen3.5, a block of 256 inputs spans two value heads, which the converter has taken apart.
WIDE_DELTA_NET = {
    **WIDE,
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_value_head_dim": 128},
}
WIDE_EXPERTS = {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}
WIDE_GEMMA = {
    **WIDE,
    "global_head_dim": 128,
    "hidden_size_per_layer_input": 256,
    "moe_intermediate_size": 256,
}
WIDE_MAMBA = {**WIDE, "shared_intermediate_size": 256, "mamba_d_head": 64}


def logits(model, **options):
    with LLM(model, dtype="float32", **options) as llm:
        return llm.logits(PROMPT)[STORED_POSITIONS]


def assert_close(actual, expected):
    assert np.abs(actual - expected).max() < 1e-4 * np.abs(expected).max()


def test_every_architecture_and_family_is_tested():
    configs = [CONFIGS[name] | changes for name, changes in (*CHANGES.items(), *GRANITE_4)]
    configs += [CONFIGS[name] for name in UNCHANGED]
    assert set(map(gguf_metadata.architecture_of, configs)) == set(ARCHITECTURES)
    covered = {family_of(Config(config, "")) for config in configs}
    # llama.cpp lacks the first. The others are converted as kimi_k2 and gemma4 are.
    assert covered | {"bigmac", "kimi_k25", "gemma4_unified"} == set(families())


@pytest.mark.parametrize("name", UNCHANGED)
def test_logits_are_those_of_transformers(tmp_path, name):
    assert_close(logits(write(tmp_path / "a.gguf", *convert(name))), EXPECTED[f"{name}.logits"])


@pytest.mark.parametrize(("name", "changes"), [*CHANGES.items(), *GRANITE_4])
def test_logits_are_those_of_the_folder(tmp_path, name, changes):
    weights = tiny_models.weights(name, changes)
    folder = tiny_models.write(name, tmp_path / "folder", config=changes, tensors=weights)
    assert_close(logits(write(tmp_path / "a.gguf", *convert(name, changes))), logits(folder))


def test_qwen3_next_with_the_fused_projection_of_its_first_files(tmp_path):
    metadata, tensors = convert("qwen3_next")
    expected = logits(write(tmp_path / "a.gguf", metadata, tensors))
    fused = tiny_models.weights("qwen3_next")["model.layers.0.linear_attn.in_proj_qkvz.weight"]
    tensors |= dict.fromkeys(("blk.0.attn_qkv.weight", "blk.0.attn_gate.weight"))
    tensors["blk.0.ssm_in.weight"] = fused
    assert_close(logits(write(tmp_path / "b.gguf", metadata, tensors)), expected)


@pytest.mark.parametrize("keeps_the_halves", [False, True])
def test_latent_attention_with_a_whole_up_projection(tmp_path, keeps_the_halves):
    metadata, tensors = convert("deepseek_v3", _ONE_MSCALE)
    expected, weights = logits(write(tmp_path / "a.gguf", metadata, tensors)), {}
    for layer in range(2):
        whole = tiny_models.weights("deepseek_v3")[
            f"model.layers.{layer}.self_attn.kv_b_proj.weight"
        ]
        weights[f"blk.{layer}.attn_kv_b.weight"] = whole
    if not keeps_the_halves:
        tensors = {name: t for name, t in tensors.items() if not re.search("_[kv]_b", name)}
        for key in ("deepseek2.attention.key_length", "deepseek2.attention.value_length"):
            metadata[key] = metadata.pop(f"{key}_mla")
    assert_close(logits(write(tmp_path / "b.gguf", metadata, tensors | weights)), expected)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_5_moe"])
def test_fused_projections(tmp_path, name):
    metadata, tensors = convert(name)
    parts = [tensors.pop(f"blk.1.attn_{part}.weight") for part in "qkv"]
    tensors["blk.1.attn_qkv.weight"] = np.concatenate(parts)
    for layer in ("blk.0", "blk.1"):
        parts = [tensors.pop(f"{layer}.ffn_{part}_exps.weight") for part in ("gate", "up")]
        tensors[f"{layer}.ffn_gate_up_exps.weight"] = np.concatenate(parts, axis=1)
    assert_close(logits(write(tmp_path / "a.gguf", metadata, tensors)), EXPECTED[f"{name}.logits"])


def test_a_tensor_for_each_expert(tmp_path):
    metadata, tensors = convert("mixtral")
    for name in [name for name in tensors if "_exps" in name]:
        tensors |= {name.replace("_exps", f".{i}"): t for i, t in enumerate(tensors.pop(name))}
    assert_close(logits(write(tmp_path / "a.gguf", metadata, tensors)), EXPECTED["mixtral.logits"])


def test_phi3_with_its_long_factors(tmp_path):
    changes = {"original_max_position_embeddings": 64}
    folder = tiny_models.write("phi3", tmp_path / "folder", config=changes)
    path = write(tmp_path / "a.gguf", *convert("phi3", changes))
    assert_close(logits(path, total_max_length=200), logits(folder, total_max_length=200))


@pytest.mark.parametrize(("context", "expected"), [(202752, "FFFFFFFF"), (1 << 20, "FFFSSSFS")])
def test_glm_5_files_that_do_not_say_which_layers_share_an_indexer(tmp_path, context, expected):
    metadata, tensors = convert("glm_moe_dsa")
    changes = {"attention.indexer.types": None, "block_count": 8, "context_length": context}
    metadata |= {f"glm-dsa.{key}": value for key, value in changes.items()}
    mixers = read_spec(locate(write(tmp_path / "a.gguf", metadata, tensors))).mixers
    assert "".join("F" if mixer.indexer else "S" for mixer in mixers) == expected


def test_gemma_3_27b_scales_its_scores_by_the_hidden_size(tmp_path):
    metadata, tensors = convert("gemma3")
    path = write(tmp_path / "a.gguf", metadata | {"gemma3.block_count": 62}, tensors)
    assert {mixer.scale for mixer in read_spec(locate(path)).mixers} == {(42 / 6) ** -0.5}


def test_multi_token_prediction_layers_are_skipped(tmp_path):
    metadata, tensors = convert("glm4_moe")
    metadata |= {"glm4moe.block_count": 3, "glm4moe.nextn_predict_layers": 1}
    tensors |= {name.replace("blk.1.", "blk.2."): values for name, values in tensors.items()}
    tensors["blk.2.nextn.enorm.weight"] = tensors["output_norm.weight"]
    assert_close(logits(write(tmp_path / "a.gguf", metadata, tensors)), EXPECTED["glm4_moe.logits"])


def test_any_part_of_a_split_file(tmp_path):
    write(tmp_path / "a.gguf", *convert("llama3"), tensors_per_part=8)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    for part in parts:
        assert_close(logits(part), EXPECTED["llama3.logits"])
    assert sorted(tmp_path.iterdir()) == parts


def test_a_file_with_no_suffix_and_its_own_alignment(tmp_path):
    metadata, tensors = convert("llama")
    path = write(tmp_path / "sha256-0a1b", metadata | {"general.alignment": 4096}, tensors)
    assert_close(logits(path), EXPECTED["llama.logits"])


def quantized_pair(tmp_path, name, changes, type_of):
    """A file with random blocks, and one with the float32 values that gguf decodes from them."""
    metadata, tensors = convert(name, changes)
    for seed, (tensor, values) in enumerate(tensors.items()):
        is_matrix = values.ndim > 1 and not re.search(
            r"gate_inp|bias$|ssm_(a|d|conv1d|norm)\b", tensor
        )
        if is_matrix and (type_name := type_of(tensor)):
            tensors[tensor] = random_blocks(type_name, values.shape, seed, (0.01, 0.15))
    decoded = {n: t.values() if isinstance(t, Blocks) else t for n, t in tensors.items()}
    return write(tmp_path / "a.gguf", metadata, tensors), write(
        tmp_path / "b.gguf", metadata, decoded
    )


def like_q4_k_m(tensor):
    if "attn_k_b" in tensor:  # its rows are too short for a K type
        return "Q5_0"
    return "Q6_K" if re.search(r"attn_v\.|blk\.0\.ffn_down|^output", tensor) else "Q4_K"


@pytest.mark.parametrize(
    "type_name",
    [
        *("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
        *("IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4", "IQ3_S"),
    ],
)
def test_a_model_of_each_type(tmp_path, type_name):
    changes = WIDE | {"intermediate_size": 256, "num_hidden_layers": 1}
    quantized, decoded = quantized_pair(tmp_path, "mixtral", changes, lambda _: type_name)
    assert_close(logits(quantized), logits(decoded))


@pytest.mark.parametrize(
    ("name", "changes", "options"),
    [
        ("llama", WIDE, {}),
        ("deepseek_v3", WIDE_LATENT, {}),
        ("qwen3_5_moe", WIDE_DELTA_NET | WIDE_EXPERTS, {}),
        pytest.param("qwen3_5", WIDE_DELTA_NET, {"tensor_parallel_degree": 2}, marks=SLOW),
        ("granitemoehybrid", WIDE_MAMBA, {}),
        ("gemma4", WIDE_GEMMA, {}),
        ("granite", WIDE, {"tensor_parallel_degree": 2}),
        ("granite", WIDE, {"expert_parallel_degree": 2}),
    ],
)
def test_a_mix_of_types(tmp_path, name, changes, options):
    quantized, decoded = quantized_pair(tmp_path, name, changes, like_q4_k_m)
    assert_close(logits(quantized, **options), logits(decoded))


def test_reordered_value_heads_stay_quantised_and_are_exported(tmp_path):
    path, _ = quantized_pair(tmp_path, "qwen3_5", WIDE_DELTA_NET, like_q4_k_m)
    assert LLM(path).weight_bytes < 1.2 * path.stat().st_size
    np.testing.assert_array_equal(logits(export(locate(path), tmp_path / "out")), logits(path))


def test_gemma_4_whose_expert_scales_are_those_of_nvfp4(tmp_path):
    changes = {"moe_intermediate_size": 64}
    files = quantized_pair(
        tmp_path, "gemma4", changes, lambda name: "down_exps" in name and "NVFP4"
    )
    assert_close(*map(logits, files))


def test_gpt_oss_with_its_experts_in_mxfp4(tmp_path):
    changes = {"hidden_size": 96, "intermediate_size": 160}
    files = quantized_pair(tmp_path, "gpt_oss", changes, lambda name: "_exps" in name and "MXFP4")
    assert_close(*map(logits, files))


def test_chat_and_defaults_come_from_the_file(tmp_path, model_folder):
    metadata, tensors = convert("llama")
    sampling = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    llm = LLM(write(tmp_path / "a.gguf", metadata | sampling, tensors), dtype="float32")
    assert llm.sampling_defaults == {"temperature": 0.6, "top_k": 20}
    chat = llm.tokenizer.encode_chat(
        tiny_models.CHAT, {"tools": tiny_models.CHAT_TOOLS, "add_generation_prompt": True}
    )
    assert chat == EXPECTED["chat"].tolist()
    params = SamplingParams(8, temperature=0)
    original = LLM(model_folder("llama"), dtype="float32")
    assert llm.generate("The", params)[0].token_ids == original.generate("The", params)[0].token_ids


def test_a_file_without_a_vocabulary_takes_token_ids(tmp_path):
    metadata, tensors = convert("llama")
    path = write(tmp_path / "a.gguf", metadata | dict.fromkeys(gguf_files.VOCABULARY), tensors)
    assert LLM(path).tokenizer is None


def test_its_files_and_tensors_make_a_folder_that_stands_alone(tmp_path):
    source = pickle.loads(pickle.dumps(locate(write(tmp_path / "a.gguf", *convert("llama3")))))
    (folder := tmp_path / "copy").mkdir()
    for name in ("config.json", GENERATION_FILE, *TOKENIZER_FILES):
        if (source / name).exists():
            (folder / name).write_bytes((source / name).read_bytes())
    with open_tensors(source) as tensors:
        save_file({name: t.read() for name, t in tensors.items()}, folder / "model.safetensors")
    assert_close(logits(folder), EXPECTED["llama3.logits"])


def test_the_predict_command(tmp_path):
    path, output = write(tmp_path / "a.gguf", *convert("granite")), tmp_path / "out.json"
    flags = ["--model_name_or_path", path, "--output_file", output, "--max_length", 4]
    cli.main(["predict", "--src_length", "100", *map(str, flags)])
    assert "output" in json.loads(output.read_text().splitlines()[0])
