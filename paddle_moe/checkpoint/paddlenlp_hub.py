"""Downloads from PaddleNLP's hub, with its own downloader and into its own cache."""

from collections.abc import Sequence
from pathlib import Path

from paddlenlp.utils.download import resolve_file_path
from paddlenlp.utils.env import MODEL_HOME


def fetch(name: str, files: Sequence[str]) -> Path:
    """Downloads whichever of the files the hub has. Raises LookupError if it lacks the model."""
    if not resolve_file_path(name, "config.json", cache_dir=MODEL_HOME):
        raise LookupError("not there")
    for file in files:
        resolve_file_path(name, file, cache_dir=MODEL_HOME)
    return Path(MODEL_HOME, name)
