"""From a folder or a Hugging Face id to files on disk."""

import os
from collections.abc import Callable
from pathlib import Path

from paddle_moe.checkpoint.config import CheckpointError
from paddle_moe.checkpoint.tensors import INDEX_FILES, weight_files

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    *INDEX_FILES,
]


def _is_complete(folder: Path) -> bool:
    """Files that a model may lack are not looked for: they are downloaded along with these."""
    needed = ("config.json", "tokenizer.json", "tokenizer_config.json", *weight_files(folder))
    return all((folder / name).exists() for name in needed)


def locate(
    model_name_or_path: str | os.PathLike[str], check_config: Callable[[Path], object]
) -> Path:
    """The model's folder. A cached model is used without asking the network.

    `check_config` sees the folder before any weights are downloaded, and may raise.
    """
    name = os.fspath(model_name_or_path)
    path = Path(name).expanduser()
    if name and path.is_dir():
        return path
    if path.is_file():
        raise CheckpointError(f"{name} is a file; give the model's folder")
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise CheckpointError(f"there is no folder {name}")

    import huggingface_hub as hub  # slow to import, and a folder does not need it

    try:
        cached = hub.try_to_load_from_cache(name, "config.json")
        if isinstance(cached, str) and _is_complete(Path(cached).parent):
            return Path(cached).parent
        folder = Path(hub.snapshot_download(name, allow_patterns=_SMALL_FILES))
        check_config(folder)
        hub.snapshot_download(name, revision=folder.name, allow_patterns=weight_files(folder))
    except CheckpointError:
        raise
    except Exception as error:  # the hub's errors come from its HTTP library too, and share no base
        reason = " ".join(str(error).split())
        raise CheckpointError(
            f"{name!r} is not a folder, and could not be fetched from Hugging Face: {reason}"
        ) from None
    return folder
