"""From a model's name to its files on disk."""

import importlib
import importlib.util
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from paddle_moe.checkpoint.config import CheckpointError
from paddle_moe.checkpoint.tensors import INDEX_FILES, SINGLE_FILES, weight_files
from paddle_moe.engine.zoo import read_spec
from paddle_moe.text.tokenizer import TOKENIZER_FILES, has_tokenizer

_SMALL_FILES = ["config.json", "generation_config.json", *TOKENIZER_FILES, *INDEX_FILES]
# Found at run time, as the core does not import the plug-in.
_PADDLENLP_DOWNLOADER = "paddle_moe.paddlenlp.hub"
Check = Callable[[Path], object]


def _lacking(folder: Path, weights: bool) -> str | None:
    """Files that a model may lack are not looked for: they are downloaded along with these."""
    needed = ["config.json", "tokenizer_config.json"]
    if weights:
        needed += weight_files(folder) or SINGLE_FILES
    missing = next((name for name in needed if not (folder / name).exists()), None)
    return missing or (None if has_tokenizer(folder) else "tokenizer")


def _download(fetch: Callable[[Sequence[str]], Path], weights: bool, check: Check) -> Path:
    """`fetch` gets those of the given files that the hub has, and says where they are."""
    folder = fetch(_SMALL_FILES)
    if not (folder / "config.json").exists():
        raise LookupError("it has no config.json")
    if not weights:
        return folder
    check(folder)
    for single in SINGLE_FILES:
        if not weight_files(folder):
            fetch([single])
    if not weight_files(folder):
        raise LookupError("it has no safetensors or .pdparams weights")
    return fetch(weight_files(folder))


def _from_paddlenlp_cache(folder: Path, weights: bool) -> Path:
    if missing := _lacking(folder, weights):
        raise LookupError(f"it has no {missing}" if folder.is_dir() else "not there")
    return folder


def _from_hugging_face(name: str, weights: bool, check: Check) -> Path:
    import huggingface_hub as hub  # slow to import, and a folder does not need it

    cached = hub.try_to_load_from_cache(name, "config.json")
    if isinstance(cached, str) and not _lacking(Path(cached).parent, weights):
        return Path(cached).parent
    revision = None

    def fetch(files: Sequence[str]) -> Path:
        nonlocal revision
        folder = Path(hub.snapshot_download(name, revision=revision, allow_patterns=list(files)))
        revision = folder.name
        return folder

    return _download(fetch, weights, check)


def _from_paddlenlp_hub(name: str, weights: bool, check: Check) -> Path:
    if not importlib.util.find_spec("paddlenlp"):
        raise LookupError("PaddleNLP is not installed")
    return _download(
        partial(importlib.import_module(_PADDLENLP_DOWNLOADER).fetch, name), weights, check
    )


def locate(
    model_name_or_path: str | os.PathLike[str], *, weights: bool = True, check: Check = read_spec
) -> Path:
    """The model's folder. A cached model is used without asking the network.

    `check` sees the folder before any weights are downloaded, and raises to refuse the model.
    """
    name = os.fspath(model_name_or_path)
    path = Path(name).expanduser()
    if name and path.is_dir():
        return path
    if path.is_file():
        raise CheckpointError(f"{name} is a file; give the model's folder")
    if not name or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise CheckpointError(f"there is no folder {name}")

    cache = Path(os.environ.get("PPNLP_HOME", "~/.paddlenlp"), "models", name).expanduser()
    places = {
        f"PaddleNLP's cache, {cache}": partial(_from_paddlenlp_cache, cache),
        "Hugging Face": partial(_from_hugging_face, name, check=check),
        "PaddleNLP's hub": partial(_from_paddlenlp_hub, name, check=check),
    }
    reasons = []
    for place, look in places.items():
        try:
            return look(weights)
        except (CheckpointError, MemoryError):
            raise
        except (
            Exception
        ) as error:  # the hubs' errors come from several libraries, and share no base
            reasons.append(f"{place} ({' '.join(str(error).split())})")
    raise CheckpointError(f"{name!r} is not a folder, and was not found in: {'; '.join(reasons)}")
