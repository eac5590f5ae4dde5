"""Chooses how to read a folder's tokenizer. Only this module reaches `paddlenlp_compat`."""

import re
from collections.abc import Mapping
from pathlib import Path

from paddle_moe.config import CheckpointError, Config, ModelFolder, read_bytes
from paddle_moe.text import config as names
from paddle_moe.text.backend import TokenizerBackend
from paddle_moe.text.chat_template import ChatTemplate
from paddle_moe.text.config import TokenizerConfig
from paddle_moe.text.files import read_text
from paddle_moe.text.paddlenlp_compat.chat_template import TEMPLATE_FILE, find_template, template_at
from paddle_moe.text.paddlenlp_compat.config import PaddleNlpTokenizerConfig, follows_paddlenlp

_JSON = ("tokenizer.json",)
_BPE = ("vocab.json", "merges.txt")
_FILES_BY_CLASS: dict[str, list[tuple[str, ...]]] = {
    "LlamaTokenizer": [(names.SENTENCEPIECE_FILE,), (names.MODEL_FILE,)],
    "Qwen2Tokenizer": [_BPE],
    names.KIMI_CLASS: [(names.KIMI_FILE,)],
    **{name: [(names.MODEL_FILE,)] for name in ("Llama3Tokenizer", *names.ERNIE_CLASSES)},
}
TOKENIZER_FILES = (
    *(*_JSON, names.SENTENCEPIECE_FILE, names.MODEL_FILE, *_BPE, names.KIMI_FILE),
    *(names.CONFIG_FILE, names.SPECIAL_TOKENS_FILE, names.ADDED_TOKENS_FILE),
    *(names.JINJA_FILE, TEMPLATE_FILE),
)
# tokenizer.model is either a SentencePiece model or a tiktoken file, which starts like this.
_TIKTOKEN_START = re.compile(rb"(\xef\xbb\xbf)?\s*[A-Za-z0-9+/]+=* +\d+\s")


def load_config(folder: ModelFolder) -> TokenizerConfig:
    values = Config.read(folder / names.CONFIG_FILE, optional=True)
    inputs = folder, values, Config.read(folder / "config.json", optional=True)
    return (PaddleNlpTokenizerConfig if follows_paddlenlp(*inputs) else TokenizerConfig)(*inputs)


def vocabulary_files(config: TokenizerConfig) -> tuple[str, ...]:
    """The files to load the vocabulary from, or none if the folder has no supported tokenizer."""
    own = _FILES_BY_CLASS.get(config.tokenizer_class.removesuffix("Fast"), [])
    for files in [_JSON, *own] if config.prefers_tokenizer_json else [*own, _JSON]:
        if all((config.folder / file).exists() for file in files):
            return files
    return ()


def load_backend(config: TokenizerConfig) -> TokenizerBackend:
    """Imports only the library that the folder's format needs."""
    files = vocabulary_files(config)
    if not files:
        raise CheckpointError(
            f"{config.folder} has no tokenizer: it needs tokenizer.json, Llama's "
            "sentencepiece.bpe.model or tokenizer.model, ERNIE's tokenizer.model, "
            "Kimi's tiktoken.model, or Qwen2's vocab.json and merges.txt"
        )
    paths = [config.folder / file for file in files]
    if files == _JSON:
        from paddle_moe.text.json_backend import JsonBackend

        return JsonBackend(config, *paths)
    if files == _BPE:
        from paddle_moe.text.bpe_backend import BpeBackend

        return BpeBackend(config, *paths)
    if (is_kimi := names.KIMI_FILE in files) or _TIKTOKEN_START.match(read_bytes(paths[0])):
        from paddle_moe.text.tiktoken_backend import KimiBackend, Llama3Backend

        return (KimiBackend if is_kimi else Llama3Backend)(config, *paths)
    from paddle_moe.text.sentencepiece_backend import ErnieBackend, LlamaBackend

    is_ernie = config.tokenizer_class in names.ERNIE_CLASSES
    return (ErnieBackend if is_ernie else LlamaBackend)(config, *paths)


def load_chat_template(
    config: TokenizerConfig, special_tokens: Mapping[str, str], path: Path | None = None
) -> ChatTemplate | None:
    """The template at `path` if one is given, and otherwise the model's own."""
    if path:
        return template_at(path) or ChatTemplate(read_text(path), special_tokens)
    return find_template(config.folder) or config.chat_template(special_tokens)
