"""Small vocabularies in the formats that need no PaddleNLP to write."""

import base64
import io
import json

import sentencepiece
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.support.tiny_models import DATA

CORPUS = [*(DATA / "passage.txt").read_text("utf-8").splitlines(), "你好 <|im_end|> <think>"]
SPECIAL = ["<|im_start|>", "<|im_end|>"]
# As in Qwen3 and DeepSeek-V3, these are added and not special.
PLAIN = ["<think>", "</think>", "<｜User｜>", "<unused>"]


def write_json(folder, name, **values):
    (folder / name).write_text(json.dumps(values))


def listed(first_id, special=SPECIAL, plain=PLAIN):
    """Builds an `added_tokens_decoder`."""
    return {
        first_id + index: {"content": text, "special": text in special, "normalized": False}
        for index, text in enumerate([*special, *plain])
    }


def _save(tokenizer, folder, added):
    if added:
        tokenizer.add_special_tokens(SPECIAL)
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in PLAIN])
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def byte_level(folder, *, added=True):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(CORPUS * 2, trainer)
    return _save(tokenizer, folder, added)


def unigram(folder):
    """Its model has the special tokens as pieces, and it adds a prefix space only at the start."""
    characters = [chr(code) for code in range(33, 127)] + [*"▁\n｜你好"]
    pieces = [("<unk>", 0.0), *((text, 0.0) for text in SPECIAL), *((c, -5.0) for c in characters)]
    tokenizer = Tokenizer(models.Unigram(pieces, 0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    return _save(tokenizer, folder, added=True)


def ernie(folder):
    """As in ERNIE's own, the added tokens are pieces of the SentencePiece model too."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        add_dummy_prefix=False,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        user_defined_symbols=SPECIAL + PLAIN,
        num_threads=1,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    write_json(
        folder, "added_tokens.json", **{t: processor.piece_to_id(t) for t in SPECIAL + PLAIN}
    )
    config = {"tokenizer_class": "Ernie4_5_Tokenizer", "additional_special_tokens": SPECIAL}
    write_json(folder, "tokenizer_config.json", **config)
    return processor


def kimi(folder, words=()):
    """The vocabulary is the 256 bytes, followed by `words`."""
    pieces = [bytes([byte]) for byte in range(256)] + [word.encode() for word in words]
    lines = (f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(pieces))
    (folder / "tiktoken.model").write_text("".join(lines))
    added = listed(len(pieces), ["[BOS]", "[EOS]", *SPECIAL])
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added}
    write_json(folder, "tokenizer_config.json", **config)
