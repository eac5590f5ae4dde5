"""Has the variants tried at a card's first use, and caches the verdicts for that card and build."""

import contextlib
import ctypes
import hashlib
import json
import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from paddle_moe.ops.device import Device
from paddle_moe.ops.native import library, paddle

SETTING = "PADDLE_MOE_GPU_VARIANTS"
# A smaller gain is within the noise of the timing.
_MIN_SPEEDUP = 1.02
_CHILD_SECONDS = 180
_CHILD = """import json, sys
sys.path[:], *arguments = json.loads(sys.argv[1])
from paddle_moe.ops.tuning.trials import main
main(*arguments)"""

_lock = threading.Lock()


class Verdict(NamedTuple):
    speedup: float | None
    """Over the plain kernels; None if the variant did not agree with them."""
    failure: str = ""

    @property
    def is_chosen(self) -> bool:
        return self.speedup is not None and self.speedup >= _MIN_SPEEDUP


class _NotTried(Exception):
    """The trials could not run, as on a full card, so nothing is known about the variants."""


verdicts_by_card: dict[int, dict[str, Verdict]] = {}
_names_by_card: dict[int, set[str]] = {}


def load_blas() -> None:
    """Loads the cuBLASLt that was installed with Paddle, which is not on the loader's path."""
    for path in Path(paddle.__file__).parent.parent.glob("nvidia/*/lib/libcublasLt.so.*"):
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(path))


def _run_child(card: int, verdicts: dict[str, Verdict]) -> bool:
    """Adds at least one verdict, unless none is missing. Returns whether every variant has one."""
    with tempfile.TemporaryFile() as lines:
        arguments = json.dumps([list(map(str, sys.path)), card, list(verdicts), lines.fileno()])
        try:
            child = subprocess.run(
                [sys.executable, "-c", _CHILD, arguments],
                env=os.environ | {SETTING: "none"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                pass_fds=[lines.fileno()],
                timeout=_CHILD_SECONDS,
            )
            ending, messages = f"crashed with status {child.returncode}", child.stderr
        except subprocess.TimeoutExpired:
            ending, messages = f"did not finish in {_CHILD_SECONDS} s", ""
        except OSError as error:
            raise _NotTried(error) from None
        lines.seek(0)
        reports = [json.loads(line) for line in lines]
    found = {each["variant"]: Verdict(*each["verdict"]) for each in reports if "verdict" in each}
    last = reports[-1] if reports else {}
    # A variant is blamed only if it ran first, and so had all the time and an unspoilt card.
    if not found and "running" in last:
        found[last["running"]] = Verdict(None, ending)
    if not found and "finished" not in last:
        raise _NotTried(messages.strip().rpartition("\n")[2] or ending)
    verdicts.update(found)
    return "finished" in last


def _try_variants(card: int) -> dict[str, Verdict]:
    logging.getLogger("paddle_moe").warning(
        "Trying the kernel variants on this GPU. This is done only once."
    )
    verdicts: dict[str, Verdict] = {}
    while not _run_child(card, verdicts):
        pass
    return verdicts


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paddle_moe"


def forget_verdicts() -> None:
    for path in _cache_folder().glob("variants-*.json"):
        with contextlib.suppress(OSError):
            path.unlink()


def _cached_verdicts(card: int, description: str) -> dict[str, Verdict]:
    build = Path(library.__file__).stat()
    identity = f"{description} {paddle.__version__} {build.st_size} {build.st_mtime_ns}"
    path = _cache_folder() / f"variants-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"
    began, excuse = time.time(), path.with_suffix(".untried")
    with contextlib.ExitStack() as held:
        # Ranks start together, and one tries for all. A read-only folder costs only the caching.
        with contextlib.suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(path.with_suffix(".lock")))
        with contextlib.suppress(OSError, ValueError):
            return {name: Verdict(*each) for name, each in json.loads(path.read_bytes()).items()}
        with contextlib.suppress(OSError):
            if excuse.stat().st_mtime > began:  # another rank failed to try while this one waited
                raise _NotTried(excuse.read_text())
        try:
            verdicts = _try_variants(card)
        except _NotTried as error:
            with contextlib.suppress(OSError):
                excuse.write_text(str(error))
            raise
        with contextlib.suppress(OSError):
            path.write_text(json.dumps(verdicts))
        return verdicts


def choose_variants(on_device: paddle.Tensor, card: int) -> None:
    """The library calls this before a card's first op. Other threads wait until it is done."""
    with _lock:
        if card in verdicts_by_card:
            return
        verdicts: dict[str, Verdict] = {}
        if (names := os.environ.get(SETTING)) is None:
            try:
                verdicts = _cached_verdicts(card, library.describe_device(on_device))
            except _NotTried as error:
                message = f"the faster GPU kernels could not be tried ({error}), and are not used"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            names = ",".join(name for name, verdict in verdicts.items() if verdict.is_chosen)
        if {"blas", "all"} & set(names.split(",")):
            load_blas()
        _use(on_device, card, library.list_variants(on_device) if names == "all" else names)
        verdicts_by_card[card] = verdicts


def _use(on_device: paddle.Tensor, card: int, names: str) -> None:
    library.choose_variants(on_device, names)
    _names_by_card[card] = set(names.split(","))


def keep_common_variants(device: Device, all_gather: Callable[[set[str]], list[set[str]]]) -> None:
    """Ranks route and sample the same tokens separately, so their kernels must round alike."""
    card = device.handle.place.gpu_device_id()
    _use(
        device.handle,
        card,
        ",".join(set.intersection(*all_gather(_names_by_card.get(card, set())))),
    )
