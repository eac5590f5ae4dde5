"""Small tokenizers in each of PaddleNLP's formats, trained on the spot and saved by PaddleNLP."""

import base64
import functools
import io
import json
import tempfile
from pathlib import Path

import sentencepiece
from paddlenlp.transformers import Llama3Tokenizer, LlamaTokenizer, Qwen2Tokenizer
from paddlenlp.transformers.qwen2.tokenizer import bytes_to_unicode
from tokenizers import AddedToken, ByteLevelBPETokenizer

KINDS = ("llama2", "llama3", "qwen2")
# With the added tokens, Llama 3's has 256 more ids and Qwen2's has 4 more.
BASE_SIZE = 500

_PASSAGE = Path(__file__).parents[1] / "data" / "passage.txt"
_EXTRA_LINES = ["你好，世界。今天天气很好，我们去公园。", "It's 2024, 12345   café\n\n  ok"]


def _corpus():
    return [*_PASSAGE.read_text(encoding="utf-8").splitlines(), *_EXTRA_LINES * 4]


@functools.cache
def _sentencepiece_model():
    """Trains a model with Llama 2's options."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_corpus()),
        model_writer=model,
        model_type="bpe",
        vocab_size=BASE_SIZE,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def byte_level_bpe():
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(_corpus(), BASE_SIZE, min_frequency=1, show_progress=False)
    return tokenizer


def _llama2(scratch):
    (scratch / "model").write_bytes(_sentencepiece_model())
    return LlamaTokenizer(str(scratch / "model"), pad_token="<unk>")


def _llama3(scratch):
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    lines = (
        f"{base64.b64encode(bytes(map(byte_of.get, piece))).decode()} {rank}\n"
        for piece, rank in sorted(byte_level_bpe().get_vocab().items(), key=lambda item: item[1])
    )
    (scratch / "model").write_text("".join(lines))
    return Llama3Tokenizer(str(scratch / "model"))


def _qwen2(scratch):
    texts = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<tool_call>"]
    return Qwen2Tokenizer(
        *byte_level_bpe().save_model(str(scratch)),
        eos_token="<|im_end|>",
        additional_special_tokens=texts[1:3],
        added_tokens_decoder={
            BASE_SIZE + index: AddedToken(text, special="|" in text, normalized=False)
            for index, text in enumerate(texts)
        },
    )


def write(kind, folder):
    """Returns PaddleNLP's tokenizer as loaded from `folder`.

    A folder without a config.json gets one that only marks it as PaddleNLP's.
    """
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer = {"llama2": _llama2, "llama3": _llama3, "qwen2": _qwen2}[kind](Path(scratch))
        tokenizer.save_pretrained(str(folder))
    if not (folder / "config.json").exists():
        (folder / "config.json").write_text(json.dumps({"paddlenlp_version": "3.0.0b4"}))
    return type(tokenizer).from_pretrained(str(folder))
