"""What Gemma needs beyond test_families.py: spellings, shared caches, tables and its tokenizer."""

import json
from dataclasses import replace

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, processors

from paddle_moe import LLM, SamplingParams, ops
from paddle_moe.checkpoint.footprint import Footprint
from paddle_moe.checkpoint.zoo import describe, read_config
from paddle_moe.config import CheckpointError, Config
from paddle_moe.parallel.layout import Layout
from paddle_moe.text.detokenizer import IncrementalDetokenizer
from tests.support import tiny_models
from tests.support.tiny_models import CONFIGS, PROMPT, STORED_POSITIONS

EXPECTED = tiny_models.expectations()
PARAMS = SamplingParams(30, temperature=0.9, seed=5, ignore_eos=True, logprobs=True)


def spec_of(name, **changes):
    return describe(Config(CONFIGS[name] | changes, name))


def test_both_spellings_of_gemma_3s_layers_are_one_model():
    saved_today = spec_of(
        "gemma3",
        **dict.fromkeys(("sliding_window_pattern", "rope_local_base_freq", "rope_scaling")),
        layer_types=["sliding_attention", "full_attention", "sliding_attention"],
        rope_parameters={
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        },
    )
    assert saved_today == spec_of("gemma3")


def test_gemma_3_4b_has_its_published_size_from_a_config_of_few_keys():
    text = {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "sliding_window": 1024,
    }
    config = Config({"model_type": "gemma3", "text_config": text}, "config")
    spec = describe(config)
    assert [mixer.sliding_window for mixer in spec.mixers[4:7]] == [1024, None, 1024]
    assert spec.max_positions == 131072
    size = Footprint(config, None, None, Layout()).weight_bytes()
    assert size == pytest.approx(2 * 3.88e9, rel=2e-3)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gemma3", {"attn_logit_softcapping": 50.0}),
        ("gemma3", {"hidden_activation": "mish"}),
        ("gemma4", {"use_bidirectional_attention": "all"}),
        ("gemma4", {"num_kv_shared_layers": 4}),
        ("gemma4", {"vocab_size_per_layer_input": 256}),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 9}}}),
        ("gemma4", {"per_layer_config": {"5": {"head_dim": 8}}}),
        ("gemma4_unified", {"enable_moe_block": True}),
    ],
)
def test_an_option_that_is_not_implemented_is_refused(name, change):
    with pytest.raises(CheckpointError, match=next(iter(change))):
        spec_of(name, **change)


def test_layers_that_share_a_cache_have_none_and_prefill_one_row(model_folder, monkeypatch):
    llm, attend, rows = LLM(model_folder("gemma4")), ops.paged_attention, []
    assert [len(layer) for layer in llm.client.engine._cache.layers] == [2, 2, 2, 0, 0]

    def counting(qkv, *arguments, **options):
        rows.append(qkv.shape[0])
        return attend(qkv, *arguments, **options)

    monkeypatch.setattr(ops, "paged_attention", counting)
    llm.generate([PROMPT], SamplingParams(1))
    assert rows == [len(PROMPT)] * 3 + [1] * 2


@pytest.mark.parametrize("speculate_method", [None, "inference_with_reference"])
def test_shared_caches_under_chunks_prefix_hits_and_preemption(model_folder, speculate_method):
    prompts = [PROMPT[:5] * 12, PROMPT[9:72], PROMPT[:120], PROMPT[:1], PROMPT[3:60], PROMPT]
    solo = LLM(model_folder("gemma4"), max_batch_size=1, prefix_cache=False)
    options = {"kv_cache_tokens": 320, "max_step_tokens": 37, "speculate_method": speculate_method}
    llm = LLM(model_folder("gemma4"), **options)
    expected = solo.generate([*prompts, PROMPT], PARAMS)
    answers = llm.generate(prompts, PARAMS) + llm.generate([PROMPT], PARAMS)
    assert [replace(each, cached_tokens=0) for each in answers] == expected
    assert llm.status().preemptions > 0 and answers[-1].cached_tokens > 0


def test_the_per_layer_table_keeps_its_stored_precision(model_folder):
    folder = model_folder("gemma4")
    llm = LLM(folder, quant_type="a8w4")
    decoder = llm.client.engine._runner._decoder
    assert decoder.layer_embeddings.table.format == "bfloat16"
    assert Footprint(read_config(folder), "a8w4", None, Layout()).weight_bytes() == decoder.nbytes


def test_experts_may_be_stored_apart_as_quantising_tools_do(model_folder, tmp_path):
    tensors = tiny_models.weights("gemma4")
    for name in [name for name in tensors if ".experts." in name]:
        layer, stacked = name.split(".experts.")
        parts = stacked.removesuffix("_proj").split("_")
        for expert, matrices in enumerate(tensors.pop(name)):
            for part, matrix in zip(parts, np.split(matrices, len(parts)), strict=True):
                tensors[f"{layer}.moe.experts.{expert}.{part}_proj.weight"] = matrix
    apart = LLM(tiny_models.write("gemma4", tmp_path, tensors=tensors))
    np.testing.assert_array_equal(apart.logits(PROMPT), LLM(model_folder("gemma4")).logits(PROMPT))


@pytest.mark.gpu_only
def test_a_float16_checkpoint_does_not_overflow_by_default(tmp_path, backend):
    """Gemma's norms after blocks have weights that take the residual stream far past 65,504."""
    tensors = {name: w.astype(np.float16) for name, w in tiny_models.weights("gemma3").items()}
    tensors["language_model.model.layers.0.post_feedforward_layernorm.weight"][:] = 6e4
    folder = tiny_models.write("gemma3", tmp_path, tensors=tensors)
    exact = LLM(folder, dtype="float32").logits(PROMPT[:9])
    np.testing.assert_allclose(LLM(folder).logits(PROMPT[:9]), exact, atol=0.05 * exact.max())
    with pytest.raises(RuntimeError, match="not finite"):
        LLM(folder, dtype="float16").logits(PROMPT[:9])


@pytest.mark.slow
@pytest.mark.gpu_only
def test_in_bfloat16_gemma_4_loses_no_more_than_in_transformers(model_folder, backend):
    error = LLM(model_folder("gemma4")).logits(PROMPT)[STORED_POSITIONS] - EXPECTED["gemma4.logits"]
    assert 0 < np.median(np.abs(error)) < 1.5 * EXPECTED["gemma4.bfloat16_error"]


def write_tokenizer(folder):
    """Gemma's pipeline, in which all but a space and one letter fall back to bytes."""
    specials = ["<bos>", "<eos>", "<end_of_turn>"]
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *specials, "▁", "a"]
    tokenizer = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.add_special_tokens(specials)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps)
    bos = [("<bos>", tiny_models.BOS)]
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=bos)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "GemmaTokenizer", "bos_token": "<bos>", "eos_token": "<eos>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def test_the_tokenizer_streams_whole_characters_and_a_turn_ends_an_answer(tmp_path):
    write_tokenizer(tiny_models.write("gemma3", tmp_path, tokenizer=False))
    llm, text = LLM(tmp_path), " a  你好🙂 a\n"
    bos, *ids = llm.tokenizer.encode(text)
    stream = IncrementalDetokenizer(llm.tokenizer.decode, (), [bos])
    assert bos == tiny_models.BOS and [*filter(None, map(stream.push, ids))] == [*text]
    [answer] = llm.generate([text], SamplingParams(900, temperature=1e4, seed=1))
    assert (answer.token_ids[-1], answer.finish_reason) == (tiny_models.END_OF_TURN, "stop")
