"""Whole models in the low-precision formats, FP8 checkpoints, and what fits."""

import json

import ml_dtypes
import numpy as np
import pytest

from paddle_moe import LLM, SamplingParams
from paddle_moe.checkpoint.exported.manifest import matrix_names
from paddle_moe.checkpoint.footprint import Footprint
from paddle_moe.checkpoint.zoo import describe
from paddle_moe.config import CheckpointError, Config
from paddle_moe.decoder.stack import Decoder
from paddle_moe.decoder.weights import Matrix, Precision
from paddle_moe.formats import QUANT_TYPES
from paddle_moe.ops.device import Device
from paddle_moe.parallel import Layout
from paddle_moe.parallel.ranks import Ranks
from tests.support import fp8_models, hubs, tiny_models
from tests.support.exported_models import export
from tests.support.processes import COMMAND, execute
from tests.support.real_models import log_softmax
from tests.support.tiny_models import PROMPT
from tools.benchmarks.support.real_configs import DEEPSEEK_V3

SAMPLED = SamplingParams(5, temperature=1, seed=1, ignore_eos=True, logprobs=True)


@pytest.mark.parametrize(
    ("options", "lowest", "highest"),
    [
        ({"quant_type": "weight_only_int8"}, 2e-3, 0.05),
        ({"quant_type": "weight_only_int4"}, 0.03, 0.4),
        ({"quant_type": "a8w4"}, 0.03, 0.4),
        ({"kv_cache_dtype": "fp8_hybrid"}, 1e-3, 0.08),
        ({"kv_cache_dtype": "int8"}, 1e-3, 0.04),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["granite_aligned", "deepseek_v2_lite"])
def test_each_format_loses_what_it_should(model_folder, backend, name, options, lowest, highest):
    folder, [setting] = model_folder(name), options.values()
    if setting == "a8w4" and Device.named(None).is_gpu:
        with pytest.raises(ValueError, match="nearest on a GPU is weight_only_int4"):
            LLM(folder, **options)
    elif setting == "fp8_hybrid" and "deepseek" in name:
        with pytest.raises(ValueError, match="with MLA use int8"):
            LLM(folder, **options)
    else:
        expected = tiny_models.expectations()[f"{name}.logits"][:6]
        actual = LLM(folder, dtype="float16", **options).logits(PROMPT[:66])[
            tiny_models.STORED_POSITIONS[:6]
        ]
        assert lowest < np.median(np.abs(actual - expected)) / np.median(np.abs(expected)) < highest


@pytest.mark.cpu_only
@pytest.mark.parametrize("quant_type", QUANT_TYPES)
@pytest.mark.parametrize(
    ("name", "cache"), [("granite", "int8"), ("granite", "fp8_hybrid"), ("deepseek_v3", "int8")]
)
def test_decode_has_the_bits_of_prefill(model_folder, backend, name, cache, quant_type):
    options = {"quant_type": quant_type, "kv_cache_dtype": cache}
    llm = LLM(model_folder(name), **options)
    tokens = list(llm.stream_tokens(PROMPT[:62], SAMPLED))
    ids = [token.id for token in tokens]
    prefill = llm.logits(PROMPT[:62] + ids)
    assert [token.logit for token in tokens] == prefill[61:-1][range(5), ids].tolist()
    one_by_one = LLM(model_folder(name), max_step_tokens=1, **options)
    np.testing.assert_array_equal(one_by_one.logits(PROMPT[:62] + ids), prefill)


def formats_of(llm):
    parameters = llm.client.engine._decoder.parameters()
    return {matrix.format for matrix in parameters if isinstance(matrix, Matrix)}


@pytest.mark.parametrize(
    ("block", "format"),
    [([128, 128], "fp8"), ([16, 64], "fp8_by_64"), ([5, 7], "float32")],
    ids=str,
)
@pytest.mark.parametrize("name", ["deepseek_v32", "granite"])
def test_an_fp8_checkpoint_equals_its_values(tmp_path, monkeypatch, backend, name, block, format):
    quantized, exact = fp8_models.write(name, tmp_path, block, monkeypatch)
    llm, expected = LLM(quantized, dtype="float32"), LLM(exact, dtype="float32").logits(PROMPT[:9])
    assert format in formats_of(llm)
    np.testing.assert_allclose(llm.logits(PROMPT[:9]), expected, atol=1e-4 * np.abs(expected).max())


def test_quant_type_applies_to_an_fp8_checkpoint(tmp_path, monkeypatch):
    folders = fp8_models.write("deepseek_v3", tmp_path, [128, 128], monkeypatch)
    np.testing.assert_array_equal(*(LLM(f, quant_type="a8w4").logits(PROMPT) for f in folders))


@pytest.mark.parametrize(
    ("scales", "section", "message"),
    [
        (None, {}, "lacks its .*_scale_inv"),
        ((2, 2), {}, r"scale_inv has shape \[2, 2\]"),
        ((1, 1), {"quant_method": None}, "no quantization_config"),
        ((1, 1), {"weight_block_size": [128]}, "weight_block_size"),
        ((1, 1), {"fmt": "e5m2"}, "e5m2"),
    ],
)
def test_a_faulty_fp8_checkpoint(tmp_path, scales, section, message):
    tensors, name = tiny_models.weights("llama"), "model.layers.0.self_attn.o_proj.weight"
    tensors[name] = tensors[name].astype(ml_dtypes.float8_e4m3fn)
    if scales:
        tensors[f"{name}_scale_inv"] = np.ones(scales, np.float32)
    config = {"quantization_config": fp8_models.section([128, 128]) | section}
    with pytest.raises(CheckpointError, match=message):
        LLM(tiny_models.write("llama", tmp_path, config=config, tensors=tensors))


def test_deepseek_v3_fits_eight_cards_of_64_gib_only_at_4_bits():
    footprint = Footprint(Config(DEEPSEEK_V3, "config.json"), None, None, Layout(8, 1, 8))
    assert 671e9 / 8 < footprint.weight_bytes() < 1.06 * 671e9 / 8
    with pytest.raises(MemoryError, match=r"weight_only_int4 would need 4.*each of 16 cards"):
        footprint.require(footprint.weight_bytes(), 64 << 30, on_gpu=True)


@pytest.mark.parametrize(
    ("option", "message"),
    [([], "GB of memory"), (["--kv_cache_dtype", "fp8_hybrid"], "with MLA use int8")],
)
def test_what_cannot_run_is_refused_before_its_weights_are_downloaded(tmp_path, option, message):
    folder = tiny_models.write("llama", tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(DEEPSEEK_V3 | {"hidden_size": 1 << 17}))
    with hubs.serve(tmp_path, hugging_face={"acme/huge": folder}) as (environment, fetched):
        flags = ["generate", "--model_name_or_path", "acme/huge", "--prompt", "a", *option]
        error = execute([*COMMAND, *flags], env=environment, check=False).stderr
    assert message in error and "not found" not in error
    assert "config.json" in fetched and "model.safetensors" not in fetched


def test_the_accuracy_command(model_folder, tmp_path):
    folder, text = model_folder("granite"), "Some words\nto be scored, twice over."
    (tmp_path / "text").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    flags = ["--model_name_or_path", folder, "--text_file", tmp_path / "text", "--src_length", 16]
    report = execute([*COMMAND, "accuracy", *flags, "--quant_type", "a8w4"]).stdout.splitlines()
    ours, exact = LLM(folder, quant_type="a8w4"), LLM(folder, dtype="float32")
    windows = np.reshape(ours.tokenizer.encode(text)[:32], (2, 16))
    q, p = (
        np.concatenate([log_softmax(m.logits(w))[8:15] for w in windows]) for m in (ours, exact)
    )
    assert report[0].split()[-1] == "14"
    assert float(report[1].split()[-1]) == pytest.approx((np.exp(p) * (p - q)).sum(1).mean(), 0.01)
    flags[1] = export(folder, tmp_path / "exported", "a8w4")
    again = execute([*COMMAND, "accuracy", *flags, "--reference_model", folder])
    assert again.stdout.splitlines() == report
    loss = -q[range(14), windows[:, 9:].ravel()].mean()
    assert float(report[2].split()[1]) == pytest.approx(np.exp(loss), 1e-3)


@pytest.mark.parametrize(
    ("changes", "eight_bits"),
    [
        ({"model_type": "mixtral", "num_local_experts": 8}, {"q_proj", "o_proj"}),
        ({"num_key_value_heads": 8, "intermediate_size": 14336}, {"q_proj"}),
        ({"num_key_value_heads": 32}, set()),
    ],
    ids=["MoE", "grouped-query attention", "multi-head attention"],
)
def test_which_matrices_of_a_4_bit_model_get_8_bits(changes, eight_bits):
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32}
    spec = describe(Config(tiny_models.CONFIGS["llama"] | sizes | changes, "config.json"))
    for layout in (Layout(), Layout(4, 1, 2)):
        decoder = Decoder(spec, Precision(Device.named("cpu"), "a8w4"), Ranks.unconnected(layout))
        wide = {n.split(".")[-3] for m, n in matrix_names(decoder).items() if m.format == "a8w8"}
        assert wide == {"embed_tokens", "lm_head", *eight_bits}
