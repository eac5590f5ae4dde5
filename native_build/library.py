"""The whole library: the back ends, and their binding to the Paddle that is installed."""

import importlib.metadata
import importlib.util
import json
import os
import re
import shutil
import sys
import sysconfig
from dataclasses import replace
from pathlib import Path

from native_build import cpu, gpu
from native_build.graph import build_library
from native_build.units import BINDING_FLAGS, ROOT, SOURCES, BuildError, Unit, host_units

_PADDLE_GPU_BUILDS = {
    "paddlepaddle-gpu": "cuda",
    "paddlepaddle-dcu": "hip",
    "paddlepaddle-rocm": "hip",
}


def find_paddle() -> tuple[Path, str]:
    """Returns Paddle's folder and version without importing it, which is slow and warns."""
    spec = importlib.util.find_spec("paddle")
    if spec is None or spec.origin is None:
        raise BuildError("building paddle_moe needs Paddle: pip install paddlepaddle")
    folder = Path(spec.origin).parent
    found = re.search(
        r"^full_version\s*=\s*'(.+)'", (folder / "version/__init__.py").read_text(), re.M
    )
    return folder, found[1] if found else "unknown"


def _choose_toolkit(paddle: Path) -> gpu.Toolkit | None:
    """Returns the GPU toolkit that Paddle was built with, unless PADDLE_MOE_GPU is "none"."""
    installed = importlib.metadata.distributions(path=[str(paddle.parent)])
    names = [str(package.metadata["Name"]).replace("_", "-") for package in installed]
    vendor = next(
        (_PADDLE_GPU_BUILDS[name] for name in names if name in _PADDLE_GPU_BUILDS), "none"
    )
    wanted = os.environ.get("PADDLE_MOE_GPU") or vendor
    if wanted == "none":
        return None
    if wanted != vendor:
        fitting = " or ".join(name for name, kind in _PADDLE_GPU_BUILDS.items() if kind == wanted)
        raise BuildError(
            f"a {wanted} build needs {fitting}, and {paddle} is not that"
            if fitting
            else f"PADDLE_MOE_GPU must be cuda, hip or none, got {wanted!r}"
        )
    return gpu.TOOLKITS[wanted]()


def _binding_units(paddle: Path, toolkit: gpu.Toolkit | None) -> list[Unit]:
    python_headers = Path(sysconfig.get_paths()["include"])
    if not (python_headers / "Python.h").exists():
        raise BuildError(f"Python.h is not in {python_headers}: install python3-dev")
    flags = [*BINDING_FLAGS, "-idirafter", str(SOURCES / "paddle/missing_headers")]
    for folder in (paddle / "include", paddle / "include/third_party", python_headers):
        flags += ["-isystem", str(folder.resolve())]
    units = host_units("paddle/*.cc", "paddle", flags)
    # Only one file depends on the toolkit, so a build for GPU reuses the rest of a build for CPU.
    return [
        replace(unit, command=[*unit.command, "-DPM_HAS_GPU"])
        if toolkit and unit.source.name == "device.cc"
        else unit
        for unit in units
    ]


def build(target: Path) -> None:
    """Builds the library at `target`, and records beside it which Paddle it was built against."""
    if sys.platform != "linux":
        raise BuildError("paddle_moe builds on Linux only")
    paddle, version = find_paddle()
    toolkit = _choose_toolkit(paddle)
    units = toolkit.units() if toolkit else []
    units += _binding_units(paddle, toolkit) + host_units("ops/*.cc", "ops", BINDING_FLAGS)
    units += host_units("collectives/*.cc", "collectives", BINDING_FLAGS)
    units += host_units("common/*.cc", "common", ["-O2"]) + cpu.units()
    # No run path: paddle_moe imports Paddle first, and the loader then finds it by name.
    link_flags = [f"-L{paddle / 'base'}", "-Wl,--no-as-needed", "-l:libpaddle.so", "-ldl"]
    folder = Path(os.environ.get("PADDLE_MOE_BUILD_DIR", ROOT / "build/native"))
    library = build_library(folder, units, link_flags + (toolkit.link_flags if toolkit else []))
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)  # writing into a library would crash the processes that use it
    shutil.copy(library, target)
    target.with_name("_build.json").write_text(json.dumps({"paddle": version}))
