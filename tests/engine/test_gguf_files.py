"""GGUF's types against the gguf package's decoders, and files that must be refused."""

import struct

import numpy as np
import pytest

from paddle_moe import LLM
from paddle_moe.checkpoint.gguf.blocks import BLOCK_TYPES
from paddle_moe.checkpoint.gguf.data import open_entries
from paddle_moe.checkpoint.gguf.header import read_header
from paddle_moe.checkpoint.locate import locate
from paddle_moe.checkpoint.tensors import open_tensors
from paddle_moe.config import CheckpointError
from tests.support.gguf_files import convert, random_blocks, write
from tests.support.processes import python

DECODED_TYPES = [
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0")
]


def opened(tmp_path, **tensors):
    path = write(tmp_path / "a.gguf", {"general.architecture": "llama"}, tensors)
    return open_entries(list(read_header(path).tensors.values()))


@pytest.mark.parametrize("type_name", [*BLOCK_TYPES, *DECODED_TYPES])
def test_each_type_has_the_values_that_gguf_decodes(tmp_path, type_name):
    stack, vector = random_blocks(type_name, (3, 50, 512)), random_blocks(type_name, (512,))
    with opened(tmp_path, stack=stack, vector=vector) as tensors:
        assert bool(tensors["stack"].encoding) == (type_name in BLOCK_TYPES)
        np.testing.assert_array_equal(tensors["stack"].read(), stack.values())
        np.testing.assert_array_equal(tensors["vector"].read(), vector.values())
        shard = tensors["stack"].select(np.array([70, 52, 53])).select_columns(range(100, 300))
        np.testing.assert_array_equal(shard.read(), stack.values()[1, [20, 2, 3], 100:300])


def test_nvfp4_takes_each_experts_scale(tmp_path):
    stack, scales = random_blocks("NVFP4", (3, 4, 128)), np.float32([0.1, 2, 3e-4])
    with opened(tmp_path, **{"a.weight": stack, "a.scale": scales, "a.input_scale": scales}) as all:
        assert list(all) == ["a.weight"]
        expected = stack.values() * scales[:, None, None]
        np.testing.assert_allclose(all["a.weight"].read(), expected, rtol=2e-7)


@pytest.mark.parametrize(
    ("type_name", "at", "damage"),
    [
        ("Q8_0", 0, b"\x00\x7c"),
        ("Q4_K", 2, b"\x00\x7e"),
        ("Q6_K", 208, b"\x00\xfc"),
        ("MXFP4", 0, b"\xff"),
        ("NVFP4", 1, b"\x7f"),
        ("IQ2_XS", 0, b"\x00\x7c"),
    ],
)
def test_a_scale_that_is_not_finite(tmp_path, type_name, at, damage):
    blocks = random_blocks(type_name, (4, 256))
    blocks.data[2, at : at + len(damage)] = list(damage)
    with (
        opened(tmp_path, odd=blocks) as tensors,
        pytest.raises(CheckpointError, match="odd has a scale that is not finite"),
    ):
        tensors["odd"].read()


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "a.gguf", *convert("llama"))


def overwrite(path, after, skip, data):
    content = bytearray(path.read_bytes())
    at = content.index(after) + len(after) + skip
    content[at : at + len(data)] = data
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("after", "skip", "data", "message"),
    [
        (b"", 0, b"GGML", "does not start with the letters GGUF"),
        (b"GGUF", 0, struct.pack(">I", 3), "supported are 2 and 3, little-endian"),
        (b"GGUF", 4, struct.pack("<Q", 1 << 60), "claims to have"),
        (b"GGUF", 20, struct.pack("<Q", 1 << 63), "wrong length"),
        (b"tokenizer.ggml.tokens", 0, struct.pack("<I", 99), "99 is not a valid"),
        (b"tokenizer.ggml.tokens", 4, struct.pack("<I", 9), "nested"),
        (b"tokenizer.ggml.tokens", 8, struct.pack("<Q", 1 << 40), "too long"),
        (b"tokenizer.ggml.tokens", 16, struct.pack("<Q", (1 << 64) - 1), "cut short"),
        (b"blk.1.attn_v.weight", 4, struct.pack("<Q", 0), "attn_v.weight has an impossible shape"),
        (b"blk.1.attn_v.weight", 4, struct.pack("<Q", 1 << 62), "attn_v.weight ends after the end"),
        (b"blk.1.attn_v.weight", 20, struct.pack("<I", 999), "attn_v.weight has the unknown type"),
        (b"blk.1.attn_v.weight", 20, struct.pack("<I", 26), "attn_v.weight has the type I32"),
        (b"blk.1.attn_v.weight", 20, struct.pack("<I", 12), "attn_v.weight has 72 columns"),
        (b"blk.1.attn_v.weight", -8, b"k", "blk.1.attn_k.weight is stored twice"),
    ],
)
def test_a_damaged_header(path, after, skip, data, message):
    overwrite(path, after, skip, data)
    with pytest.raises(CheckpointError, match=message):
        LLM(path)


@pytest.mark.parametrize(
    ("size", "message"),
    [
        *((size, "damaged GGUF header") for size in (0, 10, 30, 2000)),
        (-100, r"blk\.1\.\w+\.weight ends after the end of the file"),
    ],
)
def test_a_truncated_file(path, size, message):
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(CheckpointError, match=message):
        LLM(path)


@pytest.mark.parametrize("name", ["llama", pytest.param("qwen3_5", marks=pytest.mark.slow)])
def test_random_damage_to_a_header_gives_our_error_or_none(tmp_path, rng, name):
    path = write(tmp_path / "a.gguf", *convert(name))
    content = np.fromfile(path, np.uint8)
    header_bytes = min(entry.offset for entry in read_header(path).tensors.values())
    for _ in range(200):
        damaged = content.copy()
        damaged[rng.integers(header_bytes)] = rng.integers(256)
        damaged.tofile(path)
        try:
            with open_tensors(folder := locate(path)):
                (folder / "tokenizer.json").read_bytes()
        except CheckpointError:
            pass


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("general.architecture", "rwkv7"),
        ("general.type", "adapter"),
        ("llama.block_count", None),
        ("llama.attention.head_count_kv", [2, 3]),
        ("llama.attention.sliding_window", 64),
        ("llama.attention.causal", False),
        ("llama.attention.value_length", 16),
        ("llama.rope.dimension_count", 6),
        ("llama.rope.scaling.type", "longrope"),
        ("llama.rope.scaling.attn_factor", 1.2),
        ("llama.final_logit_softcapping", 30.0),
        ("llama.a_key_of_the_future", 1),
        ("tokenizer.ggml.model", "t5"),
        ("tokenizer.ggml.pre", "viking"),
        ("tokenizer.ggml.pre", None),
        ("tokenizer.ggml.merges", ["q z"]),
        ("tokenizer.ggml.merges", None),
        ("tokenizer.ggml.token_type", [1]),
        ("tokenizer.ggml.tokens", ["a"] * 261),
        ("tokenizer.ggml.bos_token_id", 261),
        ("tokenizer.ggml.remove_extra_whitespaces", True),
    ],
)
def test_metadata_is_refused_by_name(tmp_path, key, value):
    metadata, tensors = convert("llama")
    with pytest.raises(CheckpointError, match=rf"a\.gguf: {key} "):
        LLM(write(tmp_path / "a.gguf", metadata | {key: value}, tensors))


def test_metadata_that_changes_nothing_is_accepted(tmp_path):
    metadata, tensors = convert("llama")
    neutral = {"attention.causal": True, "expert_count": 0, "expert_group_count": 1}
    neutral |= {"pooling_type": 0, "rope.scaling.type": "none", "rope.scaling.finetuned": True}
    metadata |= {f"llama.{key}": value for key, value in neutral.items()}
    LLM(write(tmp_path / "a.gguf", metadata, tensors))


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("token_embd.weight", None, "lacks the tensor token_embd.weight"),
        ("blk.1.attn_v.weight", None, "lacks the tensor model.layers.1.self_attn.v_proj"),
        ("blk.0.attn_sub_norm.weight", np.ones(6), "attn_sub_norm.weight has no place"),
        ("blk.0.attn_q.weight", np.ones((70, 72)), r"attn_q.weight has shape \[70, 72\]"),
        ("blk.0.ffn_up_exps.weight", np.ones((4, 34, 72)), "but there are 5 experts"),
        ("rope_freqs.weight", np.zeros(6), "must be 6 positive numbers"),
    ],
)
def test_a_wrong_tensor(tmp_path, name, values, message):
    metadata, tensors = convert("mixtral")
    tensors[name] = None if values is None else np.float32(values)
    with pytest.raises(CheckpointError, match=message):
        LLM(write(tmp_path / "a.gguf", metadata, tensors))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3_5", "qwen35.ssm.inner_size", 61),
        ("qwen3_5", "qwen35.attention.recurrent_layers", [True]),
        ("minimax_m2", "minimax-m2.expert_gating_func", 1),
        ("gpt_oss", "gpt-oss.attention.sliding_window_pattern", 3),
        ("gemma4", "gemma4.rope.dimension_count_swa", 4),
        ("gemma4", "gemma4.attention.head_count_kv", [2, 1, 3, 2, 1]),
        ("nemotron_h_latent", "nemotron_h_moe.expert_used_count", [0, 2, 3]),
        ("granitemoehybrid", "granitehybrid.rope.dimension_count", 6),
    ],
)
def test_an_architectures_own_metadata_is_refused_by_name(tmp_path, name, key, value):
    metadata, tensors = convert(name)
    with pytest.raises(CheckpointError, match=rf"a\.gguf: {key} "):
        LLM(write(tmp_path / "a.gguf", metadata | {key: value}, tensors))


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("blk.0.ssm_a", np.ones(6), "ssm_a must be negative"),
        ("blk.0.ssm_dt.bias", np.ones(7), r"ssm_dt.bias has shape \[7\]"),
        ("blk.0.attn_gate.weight", np.ones((59, 72)), r"attn_gate.weight has shape \[59, 72\]"),
        ("blk.0.ssm_out.weight", np.ones((72, 61)), r"ssm_out.weight has shape \[72, 61\]"),
    ],
)
def test_a_wrong_tensor_of_a_delta_net(tmp_path, name, values, message):
    metadata, tensors = convert("qwen3_5")
    with pytest.raises(CheckpointError, match=message):
        LLM(write(tmp_path / "a.gguf", metadata, tensors | {name: np.float32(values)}))


def test_gemma_4_with_other_rope_factors(tmp_path):
    metadata, tensors = convert("gemma4")
    tensors["rope_freqs.weight"][-1] = 2
    with pytest.raises(CheckpointError, match=r"rope_freqs\.weight must be ones, and then 1e30"):
        LLM(write(tmp_path / "a.gguf", metadata, tensors))


def test_a_split_file_needs_all_its_parts_under_their_names(tmp_path):
    first = write(tmp_path / "a.gguf", *convert("llama"), tensors_per_part=11)
    (tmp_path / "a-00002-of-00002.gguf").rename(tmp_path / "b.gguf")
    with pytest.raises(CheckpointError, match=r"cannot read .*a-00002-of-00002\.gguf"):
        LLM(first)
    with pytest.raises(CheckpointError, match="is part 2 of 2, but its name does not say so"):
        LLM(tmp_path / "b.gguf")


def test_a_folder_of_gguf_files_lists_them(tmp_path):
    write(tmp_path / "a.gguf", *convert("llama"), tensors_per_part=11)
    write(tmp_path / "b.gguf", *convert("llama"))
    for companion in ("mmproj-F16", "z.mmproj-f16", "mtp-b", "imatrix"):
        (tmp_path / f"{companion}.gguf").touch()
    with pytest.raises(CheckpointError) as caught:
        LLM(tmp_path)
    assert str(caught.value).split()[-2:] == [
        str(tmp_path / name) for name in ("a-00001-of-00002.gguf", "b.gguf")
    ]
    with pytest.raises(CheckpointError, match="there is no file"):
        LLM(tmp_path / "c.gguf")


def test_other_models_do_not_import_gguf(model_folder):
    code = "import sys, paddle_moe; paddle_moe.LLM(sys.argv[1]); print('gguf' in sys.modules)"
    assert python(code, model_folder("llama")).stdout.strip() == "False"
