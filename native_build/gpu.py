"""Compiles the GPU back end's one set of sources with either nvcc or hipcc."""

import importlib.metadata
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from native_build.units import SOURCES, BuildError, Unit, host_compiler

_COMMON_FLAGS = ["-std=c++17", "-O3", f"-I{SOURCES}"]


def platform_flags(header: str) -> list[str]:
    return ["-DPM_SCOPE=pm::gpu", f'-DPM_GPU_PLATFORM_HEADER="{header}"']


@dataclass(frozen=True)
class Toolkit:
    command: list[str]
    link_flags: list[str]
    other_units: tuple[Unit, ...] = ()

    def units(self) -> list[Unit]:
        return list(self.other_units) + [
            Unit(path, f"gpu/{path.stem}.o", self.command)
            for path in sorted(SOURCES.glob("gpu/*.cu"))
        ]


def _find(
    program: str, variables: list[str], usual_homes: list[str], advice: str
) -> tuple[str, Path]:
    """Returns the compiler's path and the toolkit's folder."""
    homes = [os.environ[name] for name in variables if name in os.environ]
    places = [
        *(f"{home}/bin" for home in homes),
        os.environ.get("PATH", ""),
        *(f"{home}/bin" for home in usual_homes),
    ]
    found = shutil.which(program, path=os.pathsep.join(places))
    if found is None:
        raise BuildError(
            f"{program} was not found: {advice}, or set PADDLE_MOE_GPU=none to build for CPU only"
        )
    # A compiler on PATH may be a link or a wrapper, far from its toolkit.
    candidates = [*map(Path, homes), Path(found).resolve().parent.parent, *map(Path, usual_homes)]
    header = "include/cuda_runtime.h" if program == "nvcc" else "include/hip/hip_runtime.h"
    return found, next((home for home in candidates if (home / header).exists()), candidates[0])


def _architectures(given: str | None, default: str, pattern: str) -> list[str]:
    names = re.split(
        r"[,;\s]+", (given or os.environ.get("PADDLE_MOE_GPU_ARCHS") or default).strip()
    )
    for name in names:
        if not re.fullmatch(pattern, name):
            raise BuildError(f"PADDLE_MOE_GPU_ARCHS has {name!r}; write it like {default}")
    return names


def _release(nvcc: str) -> tuple[int, ...]:
    version = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    release = re.search(r"release (\d+)\.(\d+)", version)
    return tuple(map(int, release.groups())) if release else ()


def _cutlass_headers() -> Path | None:
    package = next(iter(importlib.metadata.distributions(name="nvidia-cutlass")), None)
    if package is None or not package.version.startswith("4."):
        return None
    return Path(str(package.locate_file("cutlass_library/source/include")))


def cuda(architectures: str | None = None) -> Toolkit:
    nvcc, home = _find(
        "nvcc",
        ["CUDA_HOME", "CUDA_PATH"],
        ["/usr/local/cuda"],
        "install the CUDA toolkit or set CUDA_HOME",
    )
    numbers = sorted(
        int(name.removeprefix("sm_"))
        for name in _architectures(architectures, "sm_80,sm_90", r"sm_\d+")
    )
    # CUTLASS's grouped GEMM needs CUDA 12.3, and our own wgmma kernel is given the same limit.
    has_wgmma = 90 in numbers and _release(nvcc) >= (12, 3)
    # Only sm_90a has wgmma, and it runs on every sm_90 card.
    names = ["90a" if number == 90 and has_wgmma else number for number in numbers]
    targets = [f"-gencode=arch=compute_{name},code=sm_{name}" for name in names]
    targets.append(f"-gencode=arch=compute_{numbers[-1]},code=compute_{numbers[-1]}")  # newer cards
    command = [
        nvcc,
        *_COMMON_FLAGS,
        f"-ccbin={host_compiler()[-1]}",
        "-Xcompiler=-fPIC,-fvisibility=hidden",
        "-Xptxas=-v",
        f"-DPM_CUDA_OLDEST_ARCH={numbers[0]}",
        f"-DPM_CUDA_NEWEST_ARCH={numbers[-1]}",
        *platform_flags("gpu/platform/cuda.h"),
    ]
    if has_wgmma:
        command.append("-DPM_HAS_WGMMA")
    cutlass: tuple[Unit, ...] = ()
    if has_wgmma and (headers := _cutlass_headers()):
        command.append("-DPM_HAS_CUTLASS")
        flags = ["-gencode=arch=compute_90a,code=sm_90a", f"-I{headers}"]
        # With its assertions, CUTLASS makes ptxas serialise the wgmma instructions.
        flags += ["-DNDEBUG", "--expt-relaxed-constexpr"]
        source = SOURCES / "gpu/cutlass/grouped_gemm.cu"
        cutlass = (Unit(source, "gpu/cutlass.o", command + flags),)
    # Static, so that it need not be the version that Paddle brings.
    libraries = [f"-L{home}/lib64", f"-L{home}/lib", "-lcudart_static", "-ldl", "-lrt"]
    return Toolkit(command + targets, libraries, cutlass)


def hip(architectures: str | None = None) -> Toolkit:
    hipcc, home = _find(
        "hipcc",
        ["ROCM_PATH", "ROCM_HOME"],
        ["/opt/dtk", "/opt/rocm"],
        "source DTK's env.sh or set ROCM_PATH",
    )
    names = _architectures(architectures, "gfx906,gfx926,gfx928", r"gfx9[0-9a-f]{2}")
    command = [
        # Without HIP_PLATFORM, hipcc hands over to nvcc if it finds one.
        "env",
        "HIP_PLATFORM=amd",
        hipcc,
        *_COMMON_FLAGS,
        "-fPIC",
        "-fvisibility=hidden",
        "-fno-strict-aliasing",
        "-fno-slp-vectorize",
        "-Rpass-analysis=kernel-resource-usage",
        *platform_flags("gpu/platform/hip.h"),
        *(f"--offload-arch={name}" for name in names),
    ]
    if os.environ.get("PADDLE_MOE_MATRIX") == "0":
        command.append("-DPM_NO_MATRIX_INSTRUCTION")
    return Toolkit(command, [f"-L{home}/lib", f"-L{home}/hip/lib", "-lamdhip64"])


TOOLKITS = {"cuda": cuda, "hip": hip}
