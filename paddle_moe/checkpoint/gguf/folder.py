"""A GGUF file, presented as a model's folder. Its JSON files are made in memory when read."""

import errno
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from paddle_moe.checkpoint.gguf.architectures import ARCHITECTURES, model_config, read_architecture
from paddle_moe.checkpoint.gguf.data import open_entries
from paddle_moe.checkpoint.gguf.header import Header, read_header
from paddle_moe.checkpoint.gguf.layout import in_hugging_face_layout
from paddle_moe.checkpoint.gguf.model_config import LONGROPE_FACTORS, ROPE_FACTORS, Values
from paddle_moe.checkpoint.gguf.vocabulary import Vocabulary, has_vocabulary
from paddle_moe.checkpoint.stored import StoredTensor
from paddle_moe.checkpoint.zoo import describe
from paddle_moe.config import GENERATION_FILE, Config
from paddle_moe.text.config import CONFIG_FILE


@dataclass(frozen=True)
class _JsonFile:
    origin: str
    make: Callable[[], Values] | None

    def __str__(self) -> str:
        return self.origin

    def exists(self) -> bool:
        return self.make is not None

    def read_text(self, encoding: str) -> str:
        if self.make is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        return json.dumps(self.make(), ensure_ascii=False)

    def read_bytes(self) -> bytes:
        return self.read_text("utf-8").encode()


@dataclass(frozen=True)
class GgufFolder:
    path: Path
    """The file, or any part of a split one."""

    def __str__(self) -> str:
        return str(self.path)

    def __reduce__(self) -> tuple[Any, ...]:
        """A rank reads the header itself."""
        return GgufFolder, (self.path,)

    def __truediv__(self, name: str) -> _JsonFile:
        files = {
            "config.json": lambda: self._config,
            GENERATION_FILE: self._vocabulary.generation_config,
        }
        if has_vocabulary(self._header.metadata):
            files[CONFIG_FILE] = self._vocabulary.tokenizer_config
            files["tokenizer.json"] = self._vocabulary.tokenizer_json
        return _JsonFile(f"{self.path} (as {name})", files.get(name))

    def exists(self) -> bool:
        return self.path.exists()

    def absolute(self) -> "GgufFolder":
        return GgufFolder(self.path.absolute())

    @cached_property
    def _header(self) -> Header:
        return read_header(self.path)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._header.metadata)

    @cached_property
    def _config(self) -> Values:
        return model_config(self._header) | self._vocabulary.token_ids()

    @contextmanager
    def open_tensors(self) -> Iterator[dict[str, StoredTensor]]:
        """Leaves out RoPE's factors, which are in the config, and multi-token prediction."""
        config, metadata = Config.read(self / "config.json"), self._header.metadata
        spec, architecture = describe(config), read_architecture(metadata)
        blocks = metadata.count(f"{architecture}.block_count")
        unused = [f"blk.{index}." for index in range(len(spec.layers), blocks)]
        entries = [
            entry
            for entry in self._header.tensors.values()
            if not entry.name.startswith((ROPE_FACTORS, *LONGROPE_FACTORS.values(), *unused))
        ]
        with open_entries(entries) as stored:
            yield in_hugging_face_layout(stored, ARCHITECTURES[architecture], config, spec)
