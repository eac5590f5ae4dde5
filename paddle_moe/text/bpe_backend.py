"""The backend for Qwen2's byte-level BPE files, vocab.json and merges.txt."""

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from paddle_moe.config import ModelFile
from paddle_moe.text.config import TokenizerConfig
from paddle_moe.text.files import damaged, read_lines, read_token_ids
from paddle_moe.text.patterns import pre_tokenizer_pattern
from paddle_moe.text.splitting_backend import SplittingBackend


def _read_vocabulary(path: ModelFile) -> dict[str, int]:
    ids = read_token_ids(path)
    if set(ids.values()) != set(range(len(ids))):
        raise damaged(path, "the ids must be consecutive from 0")
    if not all(letter in ids for letter in pre_tokenizers.ByteLevel.alphabet()):
        raise damaged(path, "some single bytes have no id")
    return ids


def _read_merges(path: ModelFile, ids: dict[str, int]) -> list[tuple[str, str]]:
    merges: list[tuple[str, str]] = []
    for number, fields in read_lines(path):
        if not merges and fields[0].startswith("#version:"):
            continue
        if len(fields) != 2 or not ids.keys() >= {*fields, "".join(fields)}:
            raise damaged(path, f"line {number} is not two tokens that merge into a third")
        merges.append((fields[0], fields[1]))
    return merges


class BpeBackend(SplittingBackend):
    default_tokens = dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>")
    applies_nfc = True

    def __init__(
        self, config: TokenizerConfig, vocabulary_path: ModelFile, merges_path: ModelFile
    ) -> None:
        ids = _read_vocabulary(vocabulary_path)
        merges = _read_merges(merges_path, ids)
        try:
            self._tokenizer = Tokenizer(models.BPE(ids, merges))
        except Exception as error:  # the library raises nothing narrower
            raise damaged(vocabulary_path, error) from None
        self._tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(pre_tokenizer_pattern(max_digits=1)), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        self._tokenizer.decoder = decoders.ByteLevel()
        super().__init__(config, sorted(ids, key=ids.__getitem__))

    def _encode_plain(self, text: str, *, is_start: bool) -> list[int]:
        return self._tokenizer.encode_batch_fast([text])[0].ids

    def _decode_plain(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(token_ids)
