import copy
import json
import random
import subprocess
import sys

import numpy as np
import paddle
import pytest

pytest.importorskip("paddlenlp")

from paddlenlp.generation import GenerationConfig, TextIteratorStreamer
from paddlenlp.transformers import AutoTokenizer
from paddlenlp.trl import llm_utils

from paddle_moe.config import CheckpointError
from paddle_moe.paddlenlp.tokenizer import ZooTokenizer
from paddle_moe.text.detokenizer import IncrementalDetokenizer
from paddle_moe.text.tokenizer import TOKENIZER_FILES, Tokenizer, has_tokenizer
from tests.support import tiny_models
from tests.support.paddlenlp_tokenizers import BASE_SIZE, KINDS, byte_level_bpe, write

FRAGMENTS = [
    *[" ", "  ", "\n", "\r\n", "\t", "\u3000", "\x1c", "\x85", "\xa0", "\0", "▁", "<", "|>"],
    *["the", " of", "It", "'s", "'S", "12345", "e\u0301", "é", "\u0338", "你好", "龘", "🙂", "."],
    *["<s>", "</s>", "<unk>", "<|endoftext|>", "<|im_start|>", "<|im_end|>", "<tool_call>"],
    *["<|begin_of_text|>", "<|eot_id|>", "<|reserved_special_token_250|>", "[A]", "[A]b", "[B]"],
]
TURNS = {
    "system": "{{ system | default('Be kind.') }}{{ bos_token }}\n",
    "conversation": [
        "{% if is_first %}!{% endif %}[{{ index }}/{{ length }}]{{ user }}\n",
        "{{ bot }}",
    ],
    "query": "[{{ index }}{{ is_first }}{{ is_training }}]问：{{ query }}\n",
}
JINJA = (
    "{{ bos_token }}"
    "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}>\n"
)


def texts(count=150):
    generator = random.Random(0)
    return ["".join(generator.choices(FRAGMENTS, k=index % 12)) for index in range(count)]


def messages(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]


def flagged(text, **flags):
    return {"content": text, "lstrip": False, "rstrip": False, "normalized": False, **flags}


def edit(folder, name="tokenizer_config.json", *, without=(), **changes):
    path = folder / name
    values = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: values[key] for key in values if key not in without}))


def assert_equals_paddlenlp(folder):
    theirs, ours = AutoTokenizer.from_pretrained(str(folder)), Tokenizer(folder)
    assert ours.eos_token_id == theirs.eos_token_id
    for text in texts():
        assert ours.encode(text) == theirs(text)["input_ids"], repr(text)
        ids = ours.encode(text, add_special_tokens=False)
        assert ids == theirs(text, add_special_tokens=False)["input_ids"], repr(text)
        decoded = theirs.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        # PaddleNLP's Llama 3 tokenizer skips every special token but this one.
        if "Llama3" not in type(theirs).__name__ or "<|begin_of_text|>" not in text:
            assert ours.decode(ids) == decoded, repr(text)


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def theirs(kind, tmp_path):
    return write(kind, tmp_path)


def no_token_map(folder):
    (folder / "special_tokens_map.json").unlink()


def bare_config(folder):
    no_token_map(folder)
    edit(folder, without=["bos_token", "eos_token", "unk_token", "pad_token"])


def new_special_tokens(folder):
    tokens = ["[A]", flagged("[A]b", rstrip=True), flagged("<|eot_id|>", lstrip=True)]
    edit(folder, "special_tokens_map.json", additional_special_tokens=tokens, eos_token="[B]")


def config_strings(folder):
    no_token_map(folder)
    edit(folder, eos_token="[B]", pad_token="[A]")


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: None,
        no_token_map,
        bare_config,
        new_special_tokens,
        config_strings,
        lambda folder: edit(folder, add_bos_token=False, add_eos_token=True, legacy=False),
        lambda folder: edit(folder, add_bos_token=None, split_special_tokens=True),
        lambda folder: edit(folder, "config.json", paddlenlp_version=None),
        lambda folder: byte_level_bpe().save(str(folder / "tokenizer.json")),
    ],
)
def test_ids_and_text_equal_paddlenlps(theirs, tmp_path, change):
    change(tmp_path)
    assert_equals_paddlenlp(tmp_path)


# PaddleNLP cannot load Qwen2's tokens from added_tokens.json alone, nor add any to Llama 3's.
@pytest.mark.parametrize(
    ("kind", "without"), [("llama2", []), ("llama2", ["added_tokens_decoder"]), ("qwen2", [])]
)
def test_added_tokens_equal_paddlenlps(theirs, tmp_path, without):
    theirs.add_tokens(["[A]", "[A]b"])
    theirs.save_pretrained(str(tmp_path))
    edit(tmp_path, without=without)
    assert_equals_paddlenlp(tmp_path)


@pytest.mark.parametrize("name", ["DeepseekTokenizerFast", "PretrainedTokenizerFast"])
@pytest.mark.parametrize("options", [{}, {"add_bos_token": False, "add_eos_token": True}])
def test_tokenizer_json_equals_paddlenlps(tmp_path, name, options):
    byte_level_bpe().save(str(tmp_path / "tokenizer.json"))
    added = [flagged("<s>", special=True), flagged("[A]", special=False, lstrip=True)]
    edit(tmp_path, "config.json", paddlenlp_version="3.0.0b4")
    edit(tmp_path, tokenizer_class=name, bos_token="<s>", eos_token="</s>", **options)
    edit(tmp_path, added_tokens_decoder=dict(enumerate(added, BASE_SIZE)))
    assert_equals_paddlenlp(tmp_path)


@pytest.mark.parametrize("kind", ["qwen2"])
def test_a_hugging_face_folder_gets_none_of_paddlenlps_quirks(theirs, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    edit(tmp_path, chat_template="a\n")
    tokenizer, [newline] = Tokenizer(tmp_path), theirs("\n")["input_ids"]
    assert tokenizer.encode("\n<|im_start|><tool_call>") == [newline, BASE_SIZE + 1, BASE_SIZE + 3]
    assert tokenizer.render_chat(messages("hi")) == "a"
    byte_level_bpe().save(str(tmp_path / "tokenizer.json"))
    assert Tokenizer(tmp_path).eos_token_id == BASE_SIZE + 2


@pytest.mark.parametrize("kind", ["llama2"])
@pytest.mark.parametrize(("legacy", "space"), [(True, "▁"), (False, "")])
def test_a_hugging_face_sentencepiece_model(theirs, tmp_path, legacy, space):
    (tmp_path / "sentencepiece.bpe.model").rename(tmp_path / "tokenizer.model")
    (tmp_path / "config.json").unlink()
    edit(tmp_path, legacy=legacy, eos_token="[B]")
    tokenizer = ZooTokenizer(tmp_path)
    assert "".join(tokenizer.tokenize("a [B]the")) == f"▁a▁[B]{space}the"
    assert tokenizer.eos_token_id == BASE_SIZE


def test_folders_with_and_without_a_tokenizer(theirs, tmp_path):
    assert has_tokenizer(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} - {*TOKENIZER_FILES} == {"config.json"}
    edit(tmp_path, tokenizer_class="GPT2Tokenizer")
    for folder in (tmp_path, tmp_path / "missing"):
        assert not has_tokenizer(folder)
        with pytest.raises(CheckpointError, match="has no tokenizer"):
            Tokenizer(folder)


def test_paddlenlp_is_not_imported(tmp_path):
    for kind in KINDS:
        write(kind, tmp_path / kind)
    script = f"""
import pathlib, sys
from paddle_moe.text.tokenizer import Tokenizer
assert not {{"sentencepiece", "tiktoken"}} & sys.modules.keys()
assert all(Tokenizer(folder).encode("a") for folder in pathlib.Path({str(tmp_path)!r}).iterdir())
assert "paddlenlp" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_any_ids_stream_as_they_decode(theirs, tmp_path):
    edit(tmp_path, added_tokens_decoder={BASE_SIZE + 9: flagged("[A]")})
    tokenizer, generator = Tokenizer(tmp_path), random.Random(0)

    def streamed(ids):
        stream = IncrementalDetokenizer(tokenizer.decode, ())
        return "".join(map(stream.push, ids)) + stream.finish()

    assert streamed(tokenizer.encode("a 龘🙂  好 b")) == "a 龘🙂  好 b"
    assert tokenizer.decode([10**6, BASE_SIZE + 300]) == ""
    for text in texts(400):
        ids = tokenizer.encode(text)
        for extra in (generator.randrange(BASE_SIZE + 20), BASE_SIZE + 9, 10**6):
            ids.insert(generator.randint(0, len(ids)), extra)
        assert streamed(ids) == tokenizer.decode(ids), ids


@pytest.mark.parametrize("kind", ["llama3"])
def test_a_million_spaces(theirs, tmp_path):
    tokenizer, text = Tokenizer(tmp_path), "a" + " " * 1_100_000 + "b"
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_truncate_left_equals_paddlenlps_left_truncation(theirs, tmp_path):
    edit(tmp_path, add_eos_token=True)
    theirs = AutoTokenizer.from_pretrained(str(tmp_path), truncation_side="left")
    ours, text = Tokenizer(tmp_path), "one two three four"
    for special in (True, False):
        ids = ours.encode(text, add_special_tokens=special)
        for limit in (3, len(ids) - 1, len(ids), 99):
            cut = theirs(text, max_length=limit, truncation=True, add_special_tokens=special)
            assert ours.truncate_left(ids, limit, has_special_tokens=special) == cut["input_ids"]
    with pytest.raises(ValueError, match="no room"):
        ours.truncate_left(ours.encode(text), len(ours.encode("")), has_special_tokens=True)


def test_byte_order_marks_crlf_and_blank_lines(theirs, tmp_path):
    edit(tmp_path, "chat_template.json", **TURNS)

    def results():
        tokenizer = Tokenizer(tmp_path)
        return [*map(tokenizer.encode, texts(40)), tokenizer.render_chat(messages("a"))]

    clean = results()
    for path in tmp_path.iterdir():
        if path.name != "sentencepiece.bpe.model":
            path.write_bytes(b"\xef\xbb\xbf\r\n" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert results() == clean


@pytest.mark.parametrize(
    ("kind", "name", "damage"),
    [
        ("llama2", "sentencepiece.bpe.model", lambda data: b""),
        ("llama2", "sentencepiece.bpe.model", lambda data: data[:1001]),
        ("llama2", "special_tokens_map.json", lambda data: b'{"additional_special_tokens": [1]}'),
        ("llama2", "tokenizer_config.json", lambda data: b'{"added_tokens_decoder": {"x": "y"}}'),
        ("llama3", "tokenizer.model", lambda data: b"version https://git-lfs"),
        ("llama3", "tokenizer.model", lambda data: data[:-2]),
        ("llama3", "tokenizer.model", lambda data: data + b"IQ== 500\n"),
        ("llama3", "tokenizer.model", lambda data: data + b"!! 500\n"),
        ("llama3", "tokenizer.model", lambda data: b"IQ== 0\n"),
        ("qwen2", "vocab.json", lambda data: data[:-9]),
        ("qwen2", "vocab.json", lambda data: b'{"a": 0}'),
        ("qwen2", "vocab.json", lambda data: b'{"a": "b"}'),
        ("qwen2", "merges.txt", lambda data: data + b"a\n"),
        ("qwen2", "merges.txt", lambda data: data + b"q q\n"),
        ("qwen2", "merges.txt", lambda data: data + b"\xff"),
        ("qwen2", "chat_template.json", lambda data: data[:-1]),
        ("qwen2", "chat_template.json", lambda data: b'{"querry": ""}'),
        ("qwen2", "chat_template.json", lambda data: b'{"query": "{% if %}"}'),
        ("qwen2", "chat_template.json", lambda data: b'{"conversation": "a"}'),
    ],
)
def test_a_damaged_file_is_named(theirs, tmp_path, name, damage):
    edit(tmp_path, "chat_template.json", **TURNS)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(CheckpointError, match=name):
        Tokenizer(tmp_path)


@pytest.mark.parametrize("kind", ["llama2"])
@pytest.mark.parametrize(
    ("config", "file"), [(JINJA, None), (TURNS, None), (JINJA, TURNS), (None, {"conversation": []})]
)
def test_chats_equal_paddlenlps(theirs, tmp_path, config, file):
    edit(tmp_path, chat_template=config)
    if file:
        edit(tmp_path, "chat_template.json", **file)
    theirs = AutoTokenizer.from_pretrained(str(tmp_path))
    ours, zoo = Tokenizer(tmp_path), ZooTokenizer(tmp_path)
    for turns in ([["a"]], [["a", "b"], ["你"]], [["a", "b"], ["c", "d"], ["e"]]):
        # PaddleNLP's default context_data carries values from one call to the next.
        text = theirs.apply_chat_template(turns, tokenize=False, context_data={})
        chat = messages(*(content for turn in turns for content in turn))
        assert ours.render_chat(chat) == text
        assert zoo.apply_chat_template(chat, tokenize=False) == text
        with_answer = [*map(tuple, turns[:-1]), (turns[-1][0], "the expected answer")]
        assert zoo.apply_chat_template(with_answer, tokenize=False) == text
        assert zoo.apply_chat_template(turns) == theirs.apply_chat_template(turns, context_data={})


@pytest.fixture
def tiny(tmp_path):
    return tiny_models.write("llama", tmp_path / "tiny")


def test_a_template_given_by_path(tiny, tmp_path):
    with pytest.raises(CheckpointError, match=r"chat_template\.json"):
        Tokenizer(tiny, tmp_path)
    edit(tmp_path, "chat_template.json", **TURNS)
    edit(tmp_path, "any_name", **TURNS)
    chat = [{"role": "system", "content": "S"}, *messages("a")]
    for path in (tmp_path, tmp_path / "any_name"):
        assert Tokenizer(tiny, path).render_chat(chat) == "S\n[0False]问：a\n"
    (tmp_path / "jinja").write_text(JINJA)
    assert Tokenizer(tiny, tmp_path / "jinja").render_chat(messages("a")) == "<s>user:a</s>>"


def test_hugging_faces_chat_template_json_is_ignored(tiny):
    before = Tokenizer(tiny).render_chat(tiny_models.CHAT)
    edit(tiny, "chat_template.json", chat_template="other")
    assert Tokenizer(tiny).render_chat(tiny_models.CHAT) == before


@pytest.mark.parametrize(
    ("chat", "variables", "reason"),
    [
        ([{"role": "system", "content": "S"}, *messages("a")], {}, "a system message"),
        (messages("a", "b"), {}, "these messages"),
        (messages("a") * 3, {}, "these messages"),
        (messages("a", "b", "c"), {}, "earlier turns"),
        ([{"role": "user", "tool_calls": [{}]}], {}, "tool calls"),
        (messages("a"), {"tools": [{}]}, "tools"),
        (messages("a"), {"add_generation_prompt": False}, "add_generation_prompt"),
    ],
)
def test_what_chat_template_json_cannot_express(tiny, chat, variables, reason):
    edit(tiny, "chat_template.json", query="{{ query }}")
    with pytest.raises(ValueError, match=f"cannot express {reason}"):
        Tokenizer(tiny).render_chat(chat, **variables)


@pytest.mark.parametrize("special", [True, False])
def test_the_predictors_batch_equals_paddlenlps(theirs, tmp_path, special):
    theirs.padding_side = theirs.truncation_side = "left"
    zoo = ZooTokenizer(tmp_path, padding_side="left", use_fast=True)
    options = {"max_length": 9, "truncation": True, "return_position_ids": True, "padding": True}
    options |= {"truncation_side": "left", "return_tensors": "pd", "add_special_tokens": special}
    batch = ["hi", "", "one two three 你好 four five six seven eight nine"]
    found, expected = zoo(batch, **options), theirs(batch, **options)
    assert list(found) == ["input_ids", "position_ids", "attention_mask"]
    for name in found:
        np.testing.assert_array_equal(found[name].numpy(), expected[name].numpy())
    assert zoo.truncation_side == "right"
    decoded = zoo.batch_decode(
        found["input_ids"], skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    assert decoded[:2] == batch[:2] and decoded[2].endswith("nine")


def test_the_everyday_calls_equal_paddlenlps(theirs, tmp_path):
    zoo, text = ZooTokenizer(tmp_path), "It's 你好 🙂"
    for name in ("bos_token_id", "eos_token_id", "pad_token_id", "eos_token"):
        assert getattr(zoo, name) == getattr(theirs, name)
    assert (len(zoo), zoo.vocab_size, zoo.get_vocab()) == (
        len(theirs),
        BASE_SIZE,
        theirs.get_vocab(),
    )
    tokens, ids = zoo.tokenize(text), zoo.encode(text, add_special_tokens=False)["input_ids"]
    assert tokens == theirs.tokenize(text) == zoo.convert_ids_to_tokens(ids)
    assert zoo.convert_tokens_to_ids(tokens) == ids
    assert zoo.convert_tokens_to_string(tokens) == zoo.decode(np.array(ids)) == text
    assert zoo.decode(zoo.eos_token_id) == zoo.eos_token
    encoded = zoo(text, return_special_tokens_mask=True, return_token_type_ids=True)
    assert encoded["special_tokens_mask"] == [1] * zoo.add_bos_token + [0] * len(ids)
    assert encoded["token_type_ids"] == [0] * len(encoded["input_ids"])


def test_the_predictors_helpers(tiny, tmp_path):
    edit(tiny, clean_up_tokenization_spaces=True)
    zoo = ZooTokenizer(tiny)
    assert (zoo.bos_token_id, zoo.pad_token_id) == (tiny_models.BOS, tiny_models.EOS)
    generation = GenerationConfig(eos_token_id=[7])
    assert llm_utils.get_eos_token_id(zoo, generation) == [tiny_models.EOS, 7]

    llm_utils.init_chat_template(zoo, str(tiny), None)
    ids = zoo.apply_chat_template(tiny_models.CHAT, context_data={"tools": tiny_models.CHAT_TOOLS})
    assert ids["input_ids"] == tiny_models.expectations()["chat"].tolist()
    edit(tmp_path, "chat_template.json", **TURNS)
    llm_utils.init_chat_template(zoo, str(tiny), str(tmp_path))
    assert zoo.apply_chat_template("a", tokenize=False) == "Be kind.\n[0False]问：a\n"
    llm_utils.init_chat_template(zoo, str(tiny), "none")
    assert zoo.chat_template is None

    streamer, text = TextIteratorStreamer(zoo, skip_special_tokens=True), "a . 你好🙂 b\nc"
    for token in zoo(text)["input_ids"]:
        streamer.put(paddle.to_tensor([[token]]))
    streamer.end()
    assert "".join(streamer) == text


@pytest.mark.parametrize("template", [None, JINJA, TURNS])
def test_a_saved_tokenizer_loads_again(theirs, tmp_path, tiny, template):
    edit(tmp_path, "chat_template.json", query="old")
    zoo = ZooTokenizer(tmp_path, padding_side="right", chat_template=template)
    zoo.pad_token = zoo.bos_token or zoo.eos_token
    zoo.save_pretrained(tiny)
    again = ZooTokenizer.from_pretrained(tiny)
    assert again(texts(), padding=True) == zoo(texts(), padding=True)
    stock = AutoTokenizer.from_pretrained(str(tiny))
    assert stock(texts())["input_ids"] == zoo(texts())["input_ids"]
    if template:
        assert again.apply_chat_template("a") == zoo.apply_chat_template("a")
        assert copy.deepcopy(zoo).apply_chat_template("a") == zoo.apply_chat_template("a")
    else:
        assert again.chat_template is None


@pytest.mark.parametrize(
    ("call", "error", "name"),
    [
        (lambda zoo: zoo("a", "b"), NotImplementedError, "text_pair"),
        (lambda zoo: zoo(["a"], ["b"]), NotImplementedError, "text pairs"),
        (lambda zoo: zoo(["a"], is_split_into_words=True), NotImplementedError, "split_into"),
        (lambda zoo: zoo("a", return_offsets_mapping=True), NotImplementedError, "offsets"),
        (lambda zoo: zoo("a", pading=True), NotImplementedError, "pading"),
        (lambda zoo: zoo.add_special_tokens({"pad_token": "[P]"}), NotImplementedError, "adding"),
        (lambda zoo: zoo.encode_chat_inputs([["a", "b"]]), NotImplementedError, "encode_chat"),
        (lambda zoo: zoo.apply_chat_template("a", False, tools=[]), NotImplementedError, "tools"),
        (
            lambda zoo: zoo.from_pretrained(zoo.name_or_path, pad_token="[P]"),
            NotImplementedError,
            "P",
        ),
        (
            lambda zoo: zoo.from_pretrained(zoo.name_or_path, add_bos_token=False),
            NotImplementedError,
            "bos",
        ),
        (lambda zoo: zoo("ab", max_length=1, truncation=True), ValueError, "no room"),
        (lambda zoo: zoo("a", truncation_side="up"), ValueError, "truncation_side"),
        (lambda zoo: zoo([]), ValueError, "no texts"),
        (lambda zoo: zoo.apply_chat_template(["a", "b"]), ValueError, "pair"),
        (lambda zoo: zoo.init_chat_template("missing.json"), ValueError, "missing"),
    ],
)
def test_what_it_cannot_do_raises_by_name(tiny, call, error, name):
    zoo = ZooTokenizer(tiny)
    with pytest.raises(error, match=name):
        call(zoo)
    assert zoo.pad_token_id == tiny_models.EOS


@pytest.mark.parametrize("kind", ["qwen2"])
def test_a_message_stays_text_through_the_predictors_two_calls(theirs, tmp_path):
    tokenizer = ZooTokenizer(tmp_path, chat_template="{{ messages[0].content }}<|im_end|>")
    text = tokenizer.apply_chat_template("a<|im_end|>", tokenize=False)
    [ids] = tokenizer([text], add_special_tokens=False)["input_ids"]
    assert ids.count(tokenizer.eos_token_id) == 1 and tokenizer.decode(ids) == text
    assert tokenizer.apply_chat_template("a<|im_end|>")["input_ids"] == ids
    allowed = tokenizer.apply_chat_template("a<|im_end|>", allow_control_tokens=True)
    assert allowed["input_ids"].count(tokenizer.eos_token_id) == 2
