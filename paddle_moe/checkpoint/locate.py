"""Finds a model's folder from its name, and downloads the model if it is not on disk."""

import importlib.util
import os
import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from paddle_moe.checkpoint.gguf.parts import SUFFIX, models_among
from paddle_moe.checkpoint.hub_errors import Absent, Unavailable, hub_errors
from paddle_moe.checkpoint.quantized.methods import SIDE_FILES
from paddle_moe.checkpoint.tensors import SINGLE_FILES, index_file, weight_files
from paddle_moe.checkpoint.zoo import read_spec
from paddle_moe.config import GENERATION_FILE, CheckpointError, ModelFolder
from paddle_moe.text.tokenizer import TOKENIZER_FILES, has_tokenizer, optional_tokenizer_files

_SMALL_FILES = ["config.json", GENERATION_FILE, *SIDE_FILES, *TOKENIZER_FILES]
_LISTING_SECONDS = 10
_PATH_STARTS = (".", "/", "~")
Check = Callable[[ModelFolder], object]
CheckSize = Callable[[int], object]


def _first_missing(folder: Path, weights: bool) -> str | None:
    """The first required file that the folder lacks, if there is one."""
    needed = ["config.json", "tokenizer_config.json"]
    if weights:
        needed += weight_files(folder) or SINGLE_FILES
    missing = next((name for name in needed if not (folder / name).exists()), None)
    return missing or (None if has_tokenizer(folder) else "tokenizer")


def _missing_optional_files(folder: Path) -> list[str]:
    """The missing files that a model need not have, but that change its answers if it does."""
    wanted = [GENERATION_FILE, *optional_tokenizer_files(folder)]
    return [name for name in wanted if not (folder / name).exists()]


def _download(fetch: Callable[[Sequence[str]], Path], weights: bool, check: Check) -> Path:
    """`fetch` downloads whichever of the given files the hub has, and returns their folder."""
    folder = fetch(_SMALL_FILES)
    if not (folder / "config.json").exists():
        raise Absent("it has no config.json")
    if not weights:
        return folder
    check(folder)
    for single in SINGLE_FILES:
        for file in (index_file(single), single):
            if files := weight_files(folder) or weight_files(fetch([file])):
                return fetch(files)
    raise Absent(f"it has no {' or '.join(SINGLE_FILES)}, whole or in shards")


def _from_paddlenlp_cache(folder: Path, weights: bool) -> Path:
    if missing := _first_missing(folder, weights):
        raise Absent(f"it has no {missing}" if folder.is_dir() else "not there")
    return folder


def _complete_snapshot(name: str, folder: Path) -> None:
    """Fetches the small files that another program left out of the cache, asking the hub once."""
    import huggingface_hub as hub

    # Hugging Face's cache records here the files that a revision does not have.
    absent = folder.parents[1] / ".no_exist" / folder.name
    unknown = [file for file in _missing_optional_files(folder) if not (absent / file).exists()]
    if not unknown:
        return
    try:
        with hub_errors(name):
            listing = hub.model_info(name, revision=folder.name, timeout=_LISTING_SECONDS)
    except Unavailable as error:
        missed = [GENERATION_FILE, *optional_tokenizer_files(folder, important_only=True)]
        if important := [file for file in missed if file in unknown]:
            warnings.warn(
                f"the cached {name} lacks {' and '.join(important)}, and Hugging Face could not "
                f"be asked whether the model has such a file: {error}",
                RuntimeWarning,
                stacklevel=5,
            )
        return
    listed = {file.rfilename for file in listing.siblings or ()}
    for file in _SMALL_FILES:
        if file in listed:
            with hub_errors(name):
                hub.hf_hub_download(name, file, revision=folder.name)
        else:
            with suppress(OSError):  # the cache may be read-only
                absent.mkdir(parents=True, exist_ok=True)
                (absent / file).touch()


def _refuse_only_gguf(name: str, files: Collection[str]) -> None:
    """Such a folder or repository usually has one model in many sizes, so the user must choose."""
    has_weights = any({single, index_file(single)} & {*files} for single in SINGLE_FILES)
    if not has_weights and (models := models_among(files)):
        choices = "".join(f"\n  {name.rstrip('/')}/{model}" for model in models)
        raise CheckpointError(f"{name} has its weights only as GGUF files; name one:{choices}")


def _listed_files(name: str) -> list[str]:
    import huggingface_hub as hub

    with suppress(Unavailable), hub_errors(name):
        listing = hub.model_info(name, revision="main", timeout=_LISTING_SECONDS)
        return [file.rfilename for file in listing.siblings or ()]
    return []


def _from_hugging_face(name: str, weights: bool, check: Check) -> Path:
    import huggingface_hub as hub

    revision = None

    def fetch(files: Sequence[str]) -> Path:
        nonlocal revision
        with hub_errors(name):
            folder = Path(hub.snapshot_download(name, revision=revision, allow_patterns=[*files]))
        revision = folder.name
        return folder

    with hub_errors(name):
        cached = hub.try_to_load_from_cache(name, "config.json")
    if isinstance(cached, str) and not _first_missing(Path(cached).parent, weights):
        folder = Path(cached).parent
    else:
        try:
            folder = _download(fetch, weights, check)
        except (Absent, CheckpointError):
            _refuse_only_gguf(name, _listed_files(name))
            raise
    _complete_snapshot(name, folder)
    return folder


def _from_paddlenlp_hub(name: str, weights: bool, check: Check) -> Path:
    if not importlib.util.find_spec("paddlenlp"):
        raise Absent("PaddleNLP is not installed")

    def fetch(files: Sequence[str]) -> Path:
        with hub_errors(name):
            from paddle_moe.checkpoint import paddlenlp_hub  # imports PaddleNLP, which is optional

            return paddlenlp_hub.fetch(name, files)

    return _download(fetch, weights, check)


def _starts_like_gguf(path: Path) -> bool:
    """Some model stores name a file by its hash, with no suffix."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _locate_gguf(name: str, path: Path, check_size: CheckSize) -> ModelFolder:
    # The gguf package is slow to import, and other models do not need it.
    from paddle_moe.checkpoint.gguf.folder import GgufFolder

    if path.is_file():
        return GgufFolder(path)
    if name.startswith(_PATH_STARTS) or name.count("/") < 2:
        raise CheckpointError(f"there is no file {name}")
    from paddle_moe.checkpoint.gguf.hub import download

    try:
        return GgufFolder(download(name, check_size))
    except Unavailable as error:
        raise CheckpointError(
            f"{name!r} is not a file, and could not be downloaded from Hugging Face ({error})"
        ) from None


def locate(
    model_name_or_path: str | os.PathLike[str],
    *,
    weights: bool = True,
    check: Check = read_spec,
    check_size: CheckSize = lambda _: None,
) -> ModelFolder:
    """The model's folder. A model that is cached whole is used without asking the network.

    `check` sees the folder before any weights are downloaded, and raises to refuse the model.
    A GGUF file is always downloaded whole, and `check_size` sees its bytes instead.
    """
    name = os.fspath(model_name_or_path)
    path = Path(name).expanduser()
    if name and path.is_dir():
        if weights or not (path / "config.json").exists():
            _refuse_only_gguf(name, [file.name for file in path.glob("*")])
        return path
    if name.endswith(SUFFIX) or _starts_like_gguf(path):
        return _locate_gguf(name, path, check_size)
    if path.is_file():
        raise CheckpointError(f"{name} is a file; give the model's folder, or a GGUF file")
    if not name or name.startswith(_PATH_STARTS) or name.count("/") > 1:
        raise CheckpointError(f"there is no folder {name}")

    cache = Path(os.environ.get("PPNLP_HOME", "~/.paddlenlp"), "models", name).expanduser()
    places = {
        f"PaddleNLP's cache, {cache}": partial(_from_paddlenlp_cache, cache),
        "Hugging Face": partial(_from_hugging_face, name, check=check),
        "PaddleNLP's hub": partial(_from_paddlenlp_hub, name, check=check),
    }
    failed: list[str] = []
    absent: list[str] = []
    for place, look in places.items():
        try:
            return look(weights)
        except Unavailable as error:
            (absent if isinstance(error, Absent) else failed).append(f"{place} ({error})")
    if failed:
        raise CheckpointError(
            f"{name!r} could not be downloaded from: {'; '.join(failed)}. "
            f"It is not a folder, nor in: {'; '.join(absent)}"
        )
    raise CheckpointError(f"{name!r} is not a folder, and was not found in: {'; '.join(absent)}")
