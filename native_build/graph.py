"""Compiles units and links them, in parallel, and only what has changed."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from ninja import BIN_DIR, ninja_syntax

from native_build.units import BuildError, Unit, host_compiler, job_count, sanitizer_flags


def _shell(*words: str) -> str:
    return ninja_syntax.escape(shlex.join(words))


def build_library(folder: Path, units: list[Unit], link_flags: list[str]) -> Path:
    """A unit's messages go to OUTPUT.log, and are printed only if it fails."""
    compile_command = (
        "$compiler -MD -MF $out.d -c $in -o $out > $out.log 2>&1 || (cat $out.log; exit 1)"
    )
    libraries = _shell(*link_flags, *sanitizer_flags())
    link_command = f"{_shell(*host_compiler())} -shared -pthread $in {libraries} -o $out"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "build.ninja").open("w") as file:
        ninja = ninja_syntax.Writer(file, width=1 << 20)
        ninja.rule("compile", compile_command, "compiling $out", depfile="$out.d", deps="gcc")
        ninja.rule("link", link_command, "linking $out")
        for unit in units:
            ninja.build(
                unit.output,
                "compile",
                str(unit.source),
                variables={"compiler": _shell(*unit.command)},
            )
        ninja.build("library.so", "link", [unit.output for unit in units])
    program = shutil.which("ninja", path=BIN_DIR) or "ninja"
    if subprocess.run([program, f"-j{job_count()}"], cwd=folder, stdout=sys.__stderr__).returncode:
        raise BuildError("the native build failed; the compiler's message is above")
    return folder / "library.so"
