"""Compiler flags and compile units. This module needs only the standard library."""

import os
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ROOT / "csrc"
HOST_FLAGS = [
    "-std=c++17",
    "-fPIC",
    "-fvisibility=hidden",
    "-pthread",
    "-Wall",
    "-Wextra",
    f"-I{SOURCES}",
]
BINDING_FLAGS = ["-O2", "-DNDEBUG", "-DPM_SCOPE=pm::binding"]
_SANITIZER_FLAGS = [
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
    "-fno-sanitize=vptr",
    "-O1",
    "-g1",
]
_BYTES_PER_JOB = 1 << 30


class BuildError(Exception):
    pass


@dataclass(frozen=True)
class Unit:
    """One file to compile. The source and the output are appended to `command`."""

    source: Path
    output: str
    command: list[str]


def host_compiler() -> list[str]:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise BuildError(f"no C++ compiler '{compiler[0]}': install g++, or set CXX")
    return compiler


def sanitizer_flags() -> list[str]:
    return _SANITIZER_FLAGS if os.environ.get("PADDLE_MOE_SANITIZE") == "1" else []


def host_units(pattern: str, folder: str, flags: list[str], root: Path = SOURCES) -> list[Unit]:
    command = [*host_compiler(), *HOST_FLAGS, *flags, *sanitizer_flags()]
    return [Unit(path, f"{folder}/{path.stem}.o", command) for path in sorted(root.glob(pattern))]


def job_count() -> int:
    if "MAX_JOBS" in os.environ:
        return int(os.environ["MAX_JOBS"])
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(len(os.sched_getaffinity(0)), memory // _BYTES_PER_JOB))
