"""Qwen2's byte-level vocab.json and merges.txt."""

from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from paddle_moe.text.config import Settings
from paddle_moe.text.files import damaged, read_lines, read_token_ids
from paddle_moe.text.patterns import word_pattern
from paddle_moe.text.splitting_backend import SplittingCodec

_DEFAULT_TOKENS = dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>")


def _read_vocabulary(path: Path) -> dict[str, int]:
    ids = read_token_ids(path)
    if set(ids.values()) != set(range(len(ids))):
        raise damaged(path, "the ids must count the tokens from 0")
    if not all(letter in ids for letter in pre_tokenizers.ByteLevel.alphabet()):
        raise damaged(path, "some single bytes have no id")
    return ids


def _read_merges(path: Path, ids: dict[str, int]) -> list[tuple[str, str]]:
    merges: list[tuple[str, str]] = []
    for number, words in read_lines(path):
        if not merges and words[0].startswith("#version:"):
            continue
        if len(words) != 2 or not (words[0] in ids and words[1] in ids and "".join(words) in ids):
            raise damaged(path, f"line {number} is not two tokens that merge into a third")
        merges.append((words[0], words[1]))
    return merges


class MergesCodec(SplittingCodec):
    def __init__(self, settings: Settings, vocabulary_path: Path, merges_path: Path) -> None:
        ids = _read_vocabulary(vocabulary_path)
        merges = _read_merges(merges_path, ids)
        try:
            self._tokenizer = Tokenizer(models.BPE(ids, merges))
        except Exception as error:  # the library raises nothing narrower
            raise damaged(vocabulary_path, error) from None
        self._tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(word_pattern(max_digits=1)), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        self._tokenizer.decoder = decoders.ByteLevel()
        named = settings.named_tokens(_DEFAULT_TOKENS, config_strings_have_flags=True)
        super().__init__(settings, sorted(ids, key=ids.__getitem__), named)
        self.frame = [], []

    def _encode_plain(self, text: str, *, is_start: bool) -> list[int]:
        return self._tokenizer.encode_batch_fast([text])[0].ids

    def _decode_plain(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(token_ids)
