"""A GGUF file's vocabulary against the tokenizer that it was taken from."""

import io
import json

import pytest
import sentencepiece
import tokenizers
from gguf import TokenType

from paddle_moe.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from paddle_moe.checkpoint.gguf.vocabulary import Vocabulary
from paddle_moe.checkpoint.locate import locate
from paddle_moe.config import Config
from paddle_moe.engine.generation_config import eos_token_ids, suppressed_token_ids
from paddle_moe.text.tokenizer import Tokenizer
from tests.support import gguf_files, vocabularies

TEXTS = [
    *vocabularies.CORPUS[:-1],
    *("", " ", "  two  spaces ", "a\n\n\tb\r\n", "It's 12345,  6", "你好 🙂 é", "\0\x7f"),
]


def written(tmp_path, architecture="llama", **vocabulary):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    model, tensors = gguf_files.convert(architecture)
    model = {key: value for key, value in model.items() if not key.startswith("tokenizer.")}
    return locate(gguf_files.write(tmp_path / "a.gguf", model | metadata, tensors))


def byte_level(**changes):
    values = {key.rpartition(".")[2]: value for key, value in gguf_files.VOCABULARY.items()}
    return values | {"add_bos_token": None} | changes


def test_byte_level_bpe_with_added_and_padding_tokens(tmp_path):
    original = vocabularies.byte_level(tmp_path)
    tokens = sorted(original.get_vocab(), key=original.token_to_id)
    types = dict.fromkeys(vocabularies.SPECIAL, TokenType.CONTROL)
    types |= dict.fromkeys(vocabularies.PLAIN, TokenType.USER_DEFINED)
    types |= {"[PAD]": TokenType.UNUSED}
    merges = [" ".join(pair) for pair in json.loads(original.to_str())["model"]["merges"]]
    folder = written(
        tmp_path,
        model="gpt2",
        pre="gpt-2",
        tokens=[*tokens, "[PAD]"],
        token_type=[int(types.get(token, TokenType.NORMAL)) for token in (*tokens, "[PAD]")],
        merges=merges,
        eos_token_id=3,
        suppress_tokens=[7, 9],
        eot_token_id=5,
    )
    ours = Tokenizer(folder)
    for text in (*TEXTS, "<|im_start|>a <think> b<|im_end|>"):
        ids = original.encode(text).ids
        assert ours.encode(text) == ids
        assert ours.decode([*ids, len(tokens)], skip_special_tokens=False) == text
    assert ours.decode(ours.encode("<|im_start|><think>")) == "<think>"
    assert eos_token_ids(folder) == [3, 5, original.token_to_id("<|im_end|>")]
    assert suppressed_token_ids(folder, 100) == {7, 9}


def sentencepiece_vocabulary(add_dummy_prefix):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(vocabularies.CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        add_dummy_prefix=add_dummy_prefix,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(original.get_piece_size())
    types = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256]
    return original, {
        "model": "llama",
        "tokens": list(map(original.id_to_piece, ids)),
        "scores": list(map(original.get_score, ids)),
        "token_type": [*map(int, types), *[int(TokenType.NORMAL)] * (len(ids) - len(types))],
    }


@pytest.mark.parametrize(
    ("family", "keys", "adds_space", "start"),
    [
        ("llama", {}, True, [1]),
        ("llama", {"add_space_prefix": False, "add_bos_token": False}, False, []),
        ("ernie4_5", {}, False, []),
    ],
)
def test_sentencepiece(tmp_path, family, keys, adds_space, start):
    original, vocabulary = sentencepiece_vocabulary(adds_space)
    ours = Tokenizer(written(tmp_path, family, **vocabulary, **keys))
    for text in TEXTS:
        assert ours.encode(text) == start + original.encode(text)
        assert ours.decode(ours.encode(text)) == text
    assert ours.encode("a</s>b") == [*start, *original.encode("a"), 2, *original.encode("b")]


def with_added(vocabulary, texts, kind=TokenType.CONTROL):
    columns = {
        "tokens": texts,
        "token_type": [int(kind)] * len(texts),
        "scores": [0.0] * len(texts),
    }
    return vocabulary | {
        key: vocabulary[key] + new for key, new in columns.items() if key in vocabulary
    }


def test_gemma4_has_merges_and_special_tokens_that_are_marked_as_plain(tmp_path):
    original, vocabulary = sentencepiece_vocabulary(add_dummy_prefix=False)
    pieces = vocabulary["tokens"]
    halves = ((piece[:cut], piece[cut:]) for piece in pieces[259:] for cut in range(len(piece)))
    vocabulary |= {
        "model": "gemma4",
        "merges": [" ".join(pair) for pair in halves if set(pair) <= set(pieces)],
        "scores": [-1000.0] * len(pieces),
    }
    vocabulary = with_added(vocabulary, ["<|tool_response>", "<b>"], TokenType.USER_DEFINED)
    folder = written(tmp_path, **vocabulary, add_space_prefix=False, bos_token_id=1)
    ours = Tokenizer(folder)
    for text in TEXTS:
        assert ours.encode(text) == [1, *original.encode(text)]
    assert ours.decode([600, 601]) == "<b>"
    assert eos_token_ids(folder) == [2, 600]


@pytest.mark.parametrize(
    ("markers", "ends"),
    [
        (["<|user|>", "<|end|>"], ["<|end|>"]),
        (["<|return|>", "<|end|>", "<|call|>"], ["<|return|>", "<|call|>"]),
        (["<eos>", "<start_of_turn>", "<end_of_turn>"], ["<eos>", "<end_of_turn>"]),
    ],
)
def test_end_tokens(tmp_path, markers, ends):
    vocabulary = with_added(byte_level(), markers)
    found = [vocabulary["tokens"][i] for i in eos_token_ids(written(tmp_path, **vocabulary))]
    assert found == ["</s>", *ends]


@pytest.mark.parametrize(
    ("marker", "expected"),
    [("<|user|>", "<s> a <|user|>b"), ("<|im_sep|>", "<s>a<|im_sep|>b")],
)
def test_phis_markers_strip_spaces(tmp_path, marker, expected):
    metadata = {f"tokenizer.ggml.{k}": v for k, v in with_added(byte_level(), [marker]).items()}
    vocabulary = Vocabulary(Config(metadata | {"general.architecture": "phi3"}, "a.gguf"))
    ours = tokenizers.Tokenizer.from_str(json.dumps(vocabulary.tokenizer_json()))
    ids = ours.encode(f"<s> a {marker}\nb").ids
    assert ours.decode(ids, skip_special_tokens=False) == expected


def test_no_space_is_added_after_mistrals_instruction_token(tmp_path):
    original, vocabulary = sentencepiece_vocabulary(add_dummy_prefix=True)
    ours = Tokenizer(written(tmp_path, **with_added(vocabulary, ["[INST]"])))
    assert ours.encode("the[INST] the") == [
        1,
        *original.encode("the"),
        600,
        *original.encode("the"),
    ]


@pytest.mark.parametrize(
    ("family", "pre", "words"),
    [
        ("llama", "gpt-2", "It|'|S| | 12345|你好| camelCase|.|\n"),
        ("granite", "refact", "It|'|S| | 12345|你好| camelCase|.|\n"),
        ("llama", "refact", "It|'|S|  |1|2|3|4|5|你好| camelCase|.|\n"),
        ("llama", "llama-bpe", "It|'S| | |123|45|你好| camelCase|.\n"),
        ("llama", "qwen2", "It|'S| | |1|2|3|4|5|你好| camelCase|.\n"),
        ("llama", "qwen2", "नमस|्त|े| camelCase"),
        ("llama", "qwen35", "It|'S| | |1|2|3|4|5|你好| camelCase| नमस्ते|.\n"),
        ("llama", "gpt-4o", "It'S| | |123|45|你好| camel|Case|.\n/"),
        ("llama", "tekken", "It|'S| | |1|2|3|4|5|你好| camel|Case|.\n"),
        ("llama", "deepseek-llm", "It|'|S|  |1|2|3|4|5|你好| camelCase|.|\n"),
        ("llama", "deepseek-v3", "It|'S|  |123|45|你好| camelCase|.\n"),
        ("llama", "kimi-k2", "It'S| | |123|45|你好| camel|Case|.\n"),
    ],
)
def test_how_a_text_is_split_into_words(tmp_path, family, pre, words):
    file = written(tmp_path, family, **byte_level(pre=pre)) / "tokenizer.json"
    splitter = tokenizers.Tokenizer.from_str(file.read_text("utf-8")).pre_tokenizer
    text = words.replace("|", "")
    found = [text[start:end] for _, (start, end) in splitter.pre_tokenize_str(text)]
    assert found == words.split("|")


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_each_pre_tokenizer_keeps_the_text(tmp_path, pre):
    ours = Tokenizer(written(tmp_path, **byte_level(pre=pre)))
    assert [ours.decode(ours.encode(text)) for text in TEXTS] == TEXTS
    assert bool(ours.encode("")) == (pre in ("llama-bpe", "llama3", "tekken", "pixtral"))
