"""Tokenizer files that disagree with each other, and the tokenizers of ERNIE and Kimi."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import processors

from paddle_moe.text.patterns import any_of
from paddle_moe.text.tokenizer import Tokenizer
from tests.support import vocabularies
from tests.support.processes import ROOT
from tests.support.vocabularies import listed, write_json


@pytest.mark.parametrize("file", ["tokenizer_config.json", "added_tokens.json"])
def test_a_token_that_tokenizer_json_lacks(tmp_path, file):
    plain = vocabularies.byte_level(tmp_path, added=False)
    size, config = plain.get_vocab_size(), {"eos_token": "<end>"}
    if file == "added_tokens.json":
        write_json(tmp_path, file, **{"<tag>": size + 1, "<end>": size})
    else:
        config["added_tokens_decoder"] = listed(size, ["<end>"], ["<tag>"])
    write_json(tmp_path, "tokenizer_config.json", **config)
    tokenizer = Tokenizer(tmp_path)
    ids = tokenizer.encode("a<tag><end>")
    assert ids == [plain.token_to_id("a"), size + 1, size]
    assert (tokenizer.eos_token_id, tokenizer.decode(ids)) == (size, "a<tag>")


@pytest.mark.parametrize(
    ("config", "winner"), [({}, "<|im_end|>"), ({"added_tokens_decoder": {}}, "<|im_start|>")]
)
def test_the_token_map_wins_over_an_old_config_only(tmp_path, config, winner):
    hf_tokenizer = vocabularies.byte_level(tmp_path)
    write_json(tmp_path, "tokenizer_config.json", eos_token="<|im_start|>", **config)
    write_json(tmp_path, "special_tokens_map.json", eos_token={"content": "<|im_end|>"})
    assert Tokenizer(tmp_path).eos_token_id == hf_tokenizer.token_to_id(winner)


def test_every_list_of_additional_special_tokens_counts(tmp_path):
    size = vocabularies.byte_level(tmp_path).get_vocab_size()
    lists = {"additional_special_tokens": ["<x>"], "extra_special_tokens": {"image_token": "<z>"}}
    write_json(tmp_path, "tokenizer_config.json", **lists)
    write_json(tmp_path, "special_tokens_map.json", additional_special_tokens=["<y>"])
    assert Tokenizer(tmp_path).encode("<x><y><z>") == [size, size + 1, size + 2]


@pytest.mark.parametrize("json_adds_bos", [False, True])
@pytest.mark.parametrize("wanted", [None, False, True])
def test_add_bos_token(tmp_path, json_adds_bos, wanted):
    hf_tokenizer = vocabularies.byte_level(tmp_path)
    bos = hf_tokenizer.token_to_id("<|im_start|>")
    if json_adds_bos:
        hf_tokenizer.post_processor = processors.TemplateProcessing(
            "b $A", special_tokens=[("b", bos)]
        )
        hf_tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = {"tokenizer_class": "LlamaTokenizerFast", "bos_token": "<|im_start|>"}
    write_json(tmp_path, "tokenizer_config.json", add_bos_token=wanted, **config)
    count = json_adds_bos if wanted is None else wanted
    assert Tokenizer(tmp_path).encode("a") == [bos] * count + [hf_tokenizer.token_to_id("a")]


def test_ernies_tokenizer_adds_and_strips_nothing(tmp_path):
    model = vocabularies.ernie(tmp_path)
    write_json(tmp_path, "config.json", paddlenlp_version="3.0.0b4")
    tokenizer, text = Tokenizer(tmp_path), "the </s> of 龘 <think>\n"
    ids = tokenizer.encode(text)
    assert ids == [*model.encode("the "), model.eos_id(), *model.encode(" of 龘 <think>\n")]
    assert (tokenizer.eos_token_id, tokenizer.decode(ids)) == (2, text.replace("</s>", ""))


def test_kimis_tokenizer(tmp_path):
    words = ["你好", "camel", "Case", "HTTPServer's", " of", "123", "4"]
    wrong_splits = ["你好camel", "camelCase", "1234", "'s"]
    vocabularies.kimi(tmp_path, words[:-1] + wrong_splits)
    tokenizer, text = (
        Tokenizer(tmp_path),
        "".join(words) + "<think><|im_end|><|reserved_token_500|>",
    )
    ids = tokenizer.encode(text)
    assert ids == [*range(256, 262), ord("4"), 270, 269, 500]
    assert (tokenizer.eos_token_id, tokenizer.decode(ids)) == (267, "".join(words) + "<think>")


@given(st.sets(st.text("ab|", min_size=1, max_size=4)), st.text("ab|"))
def test_any_of_matches_the_longest(texts, text):
    plain = "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
    assert re.findall(any_of(texts), text) == re.findall(plain, text)


def test_only_the_loader_and_the_compatibility_package_name_paddlenlp():
    text = ROOT / "paddle_moe" / "text"
    naming = [path for path in text.rglob("*.py") if "paddlenlp" in path.read_text("utf-8").lower()]
    assert {path.relative_to(text).parts[0] for path in naming} == {
        "loading.py",
        "paddlenlp_compat",
    }
