"""Builds the CUDA kernels, checks them on this machine's GPU, and times them beside PyTorch.

It needs nvcc, NumPy and PyTorch, and not Paddle. It also times transformers if that is installed.

    python tools/gpu_check.py [cases] [sanitize] [time]
"""

import argparse
import itertools
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from native_build import gpu, units
from paddle_moe.ops.reference.cases import Target, all_cases

STAGES = ("cases", "sanitize", "time")
SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")
# The check takes at most eight minutes. The sanitizers get what the other stages leave.
TOTAL_SECONDS = 480
# In the last half of these, the timing stage runs only the workloads that have a target.
TIMING_SECONDS = 150
MIN_SANITIZER_SECONDS = 60


def _build(name: str, parts: list[units.Unit], link_flags: list[str]) -> Path:
    """Builds a library without ninja, which this machine may lack."""
    folder = units.ROOT / "build/gpu-check" / name
    parts = parts + units.host_units("common/*.cc", "common", [])

    def compile_unit(unit: units.Unit) -> Path:
        output = folder / unit.output
        output.parent.mkdir(parents=True, exist_ok=True)
        done = subprocess.run(
            [*unit.command, "-c", unit.source, "-o", output], capture_output=True, text=True
        )
        if done.returncode:
            raise SystemExit(done.stdout + done.stderr)
        return output

    with ThreadPoolExecutor(units.job_count()) as pool:
        objects = list(pool.map(compile_unit, parts))
    library = folder / "library.so"
    linker = [*units.host_compiler(), "-shared", "-pthread"]
    subprocess.run([*linker, *objects, *link_flags, "-o", library], check=True)
    return library


def build_kernels(architecture: str) -> Path:
    toolkit = gpu.cuda(architecture)
    return _build("kernels", toolkit.units(), toolkit.link_flags)


def binding_units() -> list[units.Unit]:
    """Returns the units of csrc/ops, with the raw-pointer binding in place of Paddle's."""
    host = units.host_units("tools/gpu/*.cc", "raw", units.BINDING_FLAGS, units.ROOT)
    return host + units.host_units("ops/*.cc", "ops", units.BINDING_FLAGS)


def check_cases(target: Target, only: str, variants: str) -> bool:
    target.ops.choose_variants(variants)
    cases, failures = [case for case in all_cases() if only in str(case)], 0
    for case in cases:
        try:
            case.run(target)
        except (AssertionError, ValueError) as error:
            failures += 1
            print(f"FAILED {case}: {error}")
    print(f"{len(cases) - failures} passed, {failures} failed, with variants {variants}")
    return bool(cases) and not failures


def sanitize(options: list[str], choices: list[str], seconds: float) -> bool:
    """Runs the cases under each tool and with each choice of variants, side by side."""
    places = f"{os.environ['PATH']}:{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"
    program = shutil.which("compute-sanitizer", path=places)
    if program is None:
        print("compute-sanitizer is not on PATH or in CUDA_HOME")
        return False

    def run_tool(job: tuple[str, str]) -> bool:
        tool, variants = job
        # Without PyTorch's caching allocator, the sanitizer knows the bounds of every tensor.
        command = ["timeout", f"{seconds:.0f}", "env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"]
        command += [program, "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        command += ["--kernel-name", "kns=2pm3gpu"]  # the mangled name of pm::gpu
        command += [sys.executable, __file__, "cases", "--variants", variants, *options]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        verdict = {0: "clean", 124: "NOT FINISHED in time"}.get(done.returncode, "FAILED")
        output = done.stdout[:3000] if done.returncode else ""
        print(f"{tool}: {verdict}, with variants {variants}\n{output}", end="")
        return done.returncode == 0

    jobs = list(itertools.product(SANITIZER_TOOLS, choices))
    with ThreadPoolExecutor(len(jobs)) as pool:
        return all(list(pool.map(run_tool, jobs)))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stages", nargs="*", help=f"of {', '.join(STAGES)}; all by default")
    parser.add_argument("--library", type=Path, help="use this build of the kernels")
    parser.add_argument("--binding", type=Path, help="use this build of the binding")
    parser.add_argument("--emulated", action="store_true", help="the library is the emulator's")
    parser.add_argument("--only", default="", help="run only what has this in its name")
    parser.add_argument(
        "--variants", choices=["none", "all"], help="the optional kernels to use; both by default"
    )
    arguments = parser.parse_args()
    stages, start = arguments.stages or STAGES, time.monotonic()
    if unknown := set(stages) - set(STAGES):
        parser.error(f"there is no stage {unknown.pop()}")

    import torch  # not at the top, as tests use this module's build functions without PyTorch

    from tools.gpu.torch_target import TorchTarget

    library = arguments.library or build_kernels(
        "sm_{}{}".format(*torch.cuda.get_device_capability())
    )
    binding = arguments.binding or _build("binding", binding_units(), [])
    target = TorchTarget(binding, library, "cpu" if arguments.emulated else "cuda")
    print(target.ops.open(), flush=True)
    offered = target.ops.list_variants()
    print(f"Variants: {', '.join(offered) or 'none'}", flush=True)
    choices = [arguments.variants] if arguments.variants else ["none", "all"][: 1 + bool(offered)]

    passed = True
    if "cases" in stages:
        for variants in choices:
            passed &= check_cases(target, arguments.only, variants)
    if "sanitize" in stages:
        options = ["--library", str(library), "--binding", str(binding), "--only", arguments.only]
        left = start + TOTAL_SECONDS - time.monotonic() - TIMING_SECONDS * ("time" in stages)
        options += ["--emulated"] * arguments.emulated
        passed &= sanitize(options, choices, max(left, MIN_SANITIZER_SECONDS))
    if "time" in stages:
        from tools.gpu.timing.report import report

        left = start + TOTAL_SECONDS - time.monotonic()
        passed &= report(target, choices, arguments.only, left - TIMING_SECONDS / 2)
    print(f"{'OK' if passed else 'FAILED'} after {time.monotonic() - start:.0f} s")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
