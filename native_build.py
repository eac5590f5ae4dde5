"""Builds paddle_moe._native with ninja.

Paddle's own builder cannot be used: it gives every file the same flags, where each instruction set
needs its own, swallows compile errors, and writes the build machine's paths into the library.

Settings, all optional: CXX, MAX_JOBS, PADDLE_MOE_BUILD_DIR and PADDLE_MOE_SANITIZE=1.
"""

import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from ninja import BIN_DIR, ninja_syntax
from setuptools import Extension
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, PlatformError

ROOT = Path(__file__).resolve().parent
SOURCES = ROOT / "csrc"
BYTES_PER_JOB = 1 << 30

COMMON_FLAGS = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-pthread", "-Wall", "-Wextra"]
# No contraction: a result must not depend on which multiply-adds the compiler chose to fuse.
KERNEL_FLAGS = [
    "-O3",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-Wno-maybe-uninitialized",
    "-Wno-uninitialized",
]
SANITIZER_FLAGS = [
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
    "-fno-sanitize=vptr",
    "-O1",
    "-g1",
]
AVX2_FLAGS = ["-mavx2", "-mfma", "-mf16c"]
ISA_FLAGS = {
    "portable": [],
    "avx2": AVX2_FLAGS,
    "avx512": [*AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"],
}


@dataclass(frozen=True)
class Unit:
    """One run of the compiler."""

    source: Path
    output: str
    flags: list[str]


def find_paddle() -> tuple[Path, str]:
    """Paddle's folder and version, without the seconds and warnings of importing it."""
    spec = importlib.util.find_spec("paddle")
    if spec is None or spec.origin is None:
        raise PlatformError("building paddle_moe needs Paddle: pip install paddlepaddle")
    folder = Path(spec.origin).parent
    found = re.search(
        r"^full_version\s*=\s*'(.+)'", (folder / "version/__init__.py").read_text(), re.M
    )
    return folder, found[1] if found else "unknown"


def find_compiler() -> list[str]:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise PlatformError(f"no C++ compiler '{compiler[0]}': install g++, or set CXX")
    return compiler


def supported_isas(compiler: list[str]) -> list[str]:
    def assembles(isa: str) -> bool:
        probe = 'void f() { asm("vpdpbusd %zmm0, %zmm0, %zmm0"); }' if isa == "avx512" else ""
        command = [*compiler, *ISA_FLAGS[isa], "-Werror", "-xc++", "-c", "-", "-o", os.devnull]
        return subprocess.run(command, input=probe.encode(), capture_output=True).returncode == 0

    return [isa for isa in ISA_FLAGS if isa == "portable" or assembles(isa)]


def kernel_flags(isa: str) -> list[str]:
    names = [f"-DPM_ISA={isa}", f'-DPM_SIMD_HEADER="cpu/simd/{isa}.h"']
    return [*KERNEL_FLAGS, *ISA_FLAGS[isa], *names]


def cpu_units(isas: list[str]) -> list[Unit]:
    baseline = ["-O2", *(f"-DPM_HAS_{isa.upper()}" for isa in isas)]
    units = [
        Unit(path, f"cpu/{path.stem}.o", baseline) for path in sorted(SOURCES.glob("cpu/*.cc"))
    ]
    for isa in isas:
        flags = kernel_flags(isa)
        kernels = sorted(SOURCES.glob("cpu/kernels/*.cc"))
        units += [Unit(path, f"{isa}/{path.stem}.o", flags) for path in kernels]
    return units


def binding_units(paddle: Path) -> list[Unit]:
    python_headers = Path(sysconfig.get_paths()["include"])
    if not (python_headers / "Python.h").exists():
        raise PlatformError(f"Python.h is not in {python_headers}: install python3-dev")
    flags = ["-O2", "-DNDEBUG", "-DPADDLE_WITH_CUSTOM_KERNEL"]
    for folder in (paddle / "include", paddle / "include/third_party", python_headers):
        flags += ["-isystem", str(folder)]
    return [
        Unit(path, f"paddle/{path.stem}.o", flags) for path in sorted(SOURCES.glob("paddle/*.cc"))
    ]


def job_count() -> int:
    if "MAX_JOBS" in os.environ:
        return int(os.environ["MAX_JOBS"])
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(len(os.sched_getaffinity(0)), memory // BYTES_PER_JOB))


def run_ninja(
    folder: Path, compiler: list[str], units: list[Unit], link_flags: list[str], library: str
) -> None:
    def shell(*words: str) -> str:
        return ninja_syntax.escape(shlex.join(words))

    extra = SANITIZER_FLAGS if os.environ.get("PADDLE_MOE_SANITIZE") == "1" else []
    compile_command = shell(*compiler, *COMMON_FLAGS, f"-I{SOURCES}")
    compile_command += " $flags -MD -MF $out.d -c $in -o $out"
    link_command = f"{shell(*compiler)} -shared -pthread $in {shell(*link_flags, *extra)} -o $out"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "build.ninja").open("w") as file:
        ninja = ninja_syntax.Writer(file, width=1 << 20)
        ninja.rule("compile", compile_command, "compiling $out", depfile="$out.d", deps="gcc")
        ninja.rule("link", link_command, "linking $out")
        for unit in units:
            flags = shell(*unit.flags, *extra)
            ninja.build(unit.output, "compile", str(unit.source), variables={"flags": flags})
        ninja.build(library, "link", [unit.output for unit in units])
    program = shutil.which("ninja", path=BIN_DIR) or "ninja"
    if subprocess.run([program, f"-j{job_count()}"], cwd=folder, stdout=sys.stderr).returncode:
        raise CompileError("the native build failed; the compiler's message is above")


def build(target: Path) -> None:
    """Builds the library at `target`, and records beside it which Paddle it was built against."""
    if sys.platform != "linux":
        raise PlatformError("paddle_moe builds on Linux only")
    paddle, version = find_paddle()
    compiler = find_compiler()
    folder = Path(os.environ.get("PADDLE_MOE_BUILD_DIR", ROOT / "build/native"))
    # No run path: paddle_moe imports Paddle first, and the loader then finds it by name.
    link_flags = [f"-L{paddle / 'base'}", "-Wl,--no-as-needed", "-l:libpaddle.so"]
    units = binding_units(paddle) + cpu_units(supported_isas(compiler))
    run_ninja(folder, compiler, units, link_flags, "native.so")
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)  # writing into a library would crash the processes that use it
    shutil.copy(folder / "native.so", target)
    target.with_name("_build.json").write_text(json.dumps({"paddle": version}))


class BuildNative(build_ext):
    def run(self) -> None:
        build(Path(self.get_ext_fullpath(NATIVE.name)))


NATIVE = Extension("paddle_moe._native", sources=[])

if __name__ == "__main__":
    package = Path(sys.argv[1]) if len(sys.argv) > 1 else ROOT / "paddle_moe"
    try:
        build(package / f"_native{sysconfig.get_config_var('EXT_SUFFIX')}")
    except (CompileError, PlatformError) as error:
        sys.exit(f"error: {error}")
