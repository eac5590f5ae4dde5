"""Which of a folder's tokenizer files to use."""

import re

from paddle_moe.config import CheckpointError
from paddle_moe.text.backend import Codec
from paddle_moe.text.config import (
    ERNIE_CLASSES,
    KIMI_CLASS,
    KIMI_FILE,
    MODEL_FILE,
    PADDLENLP_SENTENCEPIECE_FILE,
    Settings,
)
from paddle_moe.text.files import read_bytes

_JSON = ("tokenizer.json",)
_SENTENCEPIECE = (PADDLENLP_SENTENCEPIECE_FILE,)
_SENTENCEPIECE_OR_TIKTOKEN = (MODEL_FILE,)
_MERGES = ("vocab.json", "merges.txt")
_KIMI = (KIMI_FILE,)
VOCABULARY_FILES = (*_JSON, *_SENTENCEPIECE, *_SENTENCEPIECE_OR_TIKTOKEN, *_MERGES, *_KIMI)

_FORMATS_BY_CLASS: dict[str, list[tuple[str, ...]]] = {
    "LlamaTokenizer": [_SENTENCEPIECE, _SENTENCEPIECE_OR_TIKTOKEN],
    "Llama3Tokenizer": [_SENTENCEPIECE_OR_TIKTOKEN],
    "Qwen2Tokenizer": [_MERGES],
    KIMI_CLASS: [_KIMI],
    **{name: [_SENTENCEPIECE_OR_TIKTOKEN] for name in ERNIE_CLASSES},
}
_TIKTOKEN_START = re.compile(rb"(\xef\xbb\xbf)?\s*[A-Za-z0-9+/]+=* +\d+\s")


def vocabulary_files(settings: Settings) -> tuple[str, ...]:
    """Empty if the folder has no tokenizer that is implemented."""
    name = settings.tokenizer_class
    own = _FORMATS_BY_CLASS.get(name.removesuffix("Fast"), [])
    prefers_own = settings.follows_paddlenlp and not name.endswith("Fast")
    for files in [*own, _JSON] if prefers_own else [_JSON, *own]:
        if all((settings.folder / file).exists() for file in files):
            return files
    return ()


def load_codec(settings: Settings) -> Codec:
    """Imports only the library that the folder's format needs."""
    files = vocabulary_files(settings)
    if not files:
        raise CheckpointError(
            f"{settings.folder} has no tokenizer: it needs tokenizer.json, Llama's "
            "sentencepiece.bpe.model or tokenizer.model, ERNIE's tokenizer.model, "
            "Kimi's tiktoken.model, or Qwen2's vocab.json and merges.txt"
        )
    paths = [settings.folder / file for file in files]
    if files == _JSON:
        from paddle_moe.text.json_backend import JsonCodec

        return JsonCodec(settings, *paths)
    if files == _MERGES:
        from paddle_moe.text.bpe_backend import MergesCodec

        return MergesCodec(settings, *paths)
    if files == _KIMI or _TIKTOKEN_START.match(read_bytes(paths[0])):
        from paddle_moe.text.tiktoken_backend import KimiCodec, Llama3Codec

        return (KimiCodec if files == _KIMI else Llama3Codec)(settings, *paths)
    from paddle_moe.text.sentencepiece_backend import ErnieCodec, LlamaCodec

    return (ErnieCodec if settings.tokenizer_class in ERNIE_CLASSES else LlamaCodec)(
        settings, *paths
    )
