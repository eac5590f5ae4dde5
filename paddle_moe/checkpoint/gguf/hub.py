"""Downloads one GGUF file of a Hugging Face repository, with all its parts."""

import glob
import re
from collections.abc import Callable
from pathlib import Path

import huggingface_hub as hub

from paddle_moe.checkpoint.gguf.architectures import read_architecture
from paddle_moe.checkpoint.gguf.model_config import ARCHITECTURE_KEY
from paddle_moe.checkpoint.gguf.parts import models_among, part_names
from paddle_moe.checkpoint.hub_errors import Absent, hub_errors
from paddle_moe.config import Config

# Writers put the architecture first. The key is followed by a type and a length, of 12 bytes.
_PEEK_BYTES = 4096
_ARCHITECTURE = re.compile(re.escape(ARCHITECTURE_KEY.encode()) + rb"\x08\0{3}(.)\0{7}", re.DOTALL)


def _cached(repository: str, parts: list[str]) -> Path | None:
    paths = [hub.try_to_load_from_cache(repository, part) for part in parts]
    return Path(str(paths[0])) if all(isinstance(path, str) for path in paths) else None


def _check_architecture(name: str) -> None:
    with hub_errors(name), hub.HfFileSystem().open(name, block_size=0) as stream:
        start = stream.read(_PEEK_BYTES)
    if found := _ARCHITECTURE.search(start):
        architecture = start[found.end() :][: ord(found[1])].decode(errors="replace")
        read_architecture(Config({ARCHITECTURE_KEY: architecture}, name))


def download(name: str, check_size: Callable[[int], object]) -> Path:
    """`name` is owner/repository/path. `check_size` gets the bytes to download, and may raise."""
    owner, model, file = name.split("/", 2)
    repository, parts = f"{owner}/{model}", part_names(file)
    with hub_errors(name):
        if cached := _cached(repository, parts):
            return cached
        listing = hub.model_info(repository, revision="main", files_metadata=True)
    sizes = {each.rfilename: each.size or 0 for each in listing.siblings or ()}
    if missing := [part for part in parts if part not in sizes]:
        others = ", ".join(models_among(sizes)) or "none"
        raise Absent(f"{repository} has no {missing[0]}; its GGUF files are: {others}")
    _check_architecture(f"{repository}/{parts[0]}")
    check_size(sum(sizes[part] for part in parts))
    with hub_errors(name):
        snapshot = hub.snapshot_download(repository, allow_patterns=[*map(glob.escape, parts)])
    return Path(snapshot, parts[0])
