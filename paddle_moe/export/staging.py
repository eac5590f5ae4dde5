"""Makes an output folder appear only once it is complete."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from paddle_moe.checkpoint.exported.manifest import Manifest
from paddle_moe.config import CheckpointError, Config

_PREFIX = ".paddle-moe-export-"
_STAGE = "model"


def _holds_an_export(folder: Path) -> bool:
    try:
        return Manifest.read(Config.read(folder / "config.json")) is not None
    except CheckpointError:
        return False


def check_output(folder: Path) -> None:
    """The folder must be new, empty, or an earlier export."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise ValueError(f"the output path {folder} is not a folder")
    is_empty = all(path.name.startswith(_PREFIX) for path in folder.iterdir())
    if not is_empty and not _holds_an_export(folder):
        raise ValueError(f"the output path {folder} has other files; give a new or empty folder")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Raises BlockingIOError if another process has the lock."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _remove_abandoned_stages(parent: Path) -> None:
    """A stage that nobody has locked is that of an export that was killed."""
    for stage in parent.glob(f"{_PREFIX}*/{_STAGE}"):
        with suppress(OSError), _locked(stage.parent):
            shutil.rmtree(stage.parent)


def _move_files(stage: Path, folder: Path, obsolete: Collection[str]) -> None:
    """It can be run again after an interruption."""
    # Without config.json the folder does not load, so no reader sees a mix of two models.
    if (stage / "config.json").exists():
        for name in ("config.json", *obsolete):
            (folder / name).unlink(missing_ok=True)
    for path in sorted(stage.iterdir(), key=lambda path: path.name == "config.json"):
        path.rename(folder / path.name)


@contextmanager
def staged(folder: Path, model_files: Collection[str]) -> Iterator[Path]:
    """Yields a folder to fill, whose files then replace any of `model_files` in `folder`.

    Files are renamed into place, so a process that has mapped the earlier ones keeps them.
    """
    folder = folder.resolve()
    # A folder that exists may be a mount point, which can be neither renamed nor renamed into.
    parent = folder if folder.exists() else folder.parent
    parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_stages(parent)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent) as root, ExitStack() as lock:
        with suppress(OSError):  # where nothing can be locked, no stage is taken for abandoned
            lock.enter_context(_locked(Path(root)))
        stage = Path(root, _STAGE)
        stage.mkdir()
        yield stage
        for path in stage.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        if parent != folder:
            stage.rename(folder)
            return
        obsolete = [name for name in model_files if not (stage / name).exists()]
        try:
            _move_files(stage, folder, obsolete)
        except (KeyboardInterrupt, SystemExit):  # the earlier model may be gone already
            _move_files(stage, folder, obsolete)
            raise
