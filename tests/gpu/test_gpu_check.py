"""tools/gpu_check.py, with the emulator for a GPU."""

import os
import sys

import pytest

from paddle_moe.ops.reference.cases import all_cases
from tests.emulator import build as emulator
from tests.support.processes import ROOT, execute
from tests.support.raw_binding import raw_binding

# `make test-full` installs PyTorch here, in an environment that has no Paddle.
TORCH_PYTHON = os.environ.get("PADDLE_MOE_TORCH_PYTHON", ROOT / ".venv/with-torch/bin/python")
NUMPY_TORCH = str(ROOT / "tests/gpu/numpy_torch")


def gpu_check(*arguments, python=sys.executable, prebuilt=True, **options):
    command = [python, ROOT / "tools/gpu_check.py", "--emulated"]
    command += ["--library", emulator.library("sm_90")]
    command += ["--binding", raw_binding()] if prebuilt else []
    return execute([*command, *arguments], **options)


def test_every_case_without_paddle(tmp_path):
    (tmp_path / "paddle.py").write_text("raise ImportError")
    output = gpu_check("cases", env={"PYTHONPATH": f"{tmp_path}:{NUMPY_TORCH}"}).stdout
    assert "mma.sync" in output and f"{len(all_cases())} passed, 0 failed" in output


@pytest.mark.parametrize("racecheck_status", [0, 1])
def test_each_sanitizer_tool_runs_the_cases(tmp_path, racecheck_status):
    stand_in = tmp_path / "compute-sanitizer"
    stand_in.write_text(
        f'#!/bin/sh\ntool=$2\nshift 8\n"$@" || exit 9\n'
        f"[ $tool != racecheck ] || exit {racecheck_status}\n"
    )
    stand_in.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHONPATH": NUMPY_TORCH}
    done = gpu_check("sanitize", "--only", "route", env=env, check=False)
    assert done.returncode == racecheck_status
    assert "memcheck: clean" in done.stdout
    assert ("racecheck: FAILED" in done.stdout) == bool(racecheck_status)


@pytest.mark.slow
def test_cases_and_timing_on_pytorchs_memory():
    output = gpu_check("cases", "time", python=TORCH_PYTHON, prebuilt=False).stdout
    assert f"{len(all_cases())} passed, 0 failed" in output
    assert output.count("| tiny") == 8 and "| none |" not in output


@pytest.mark.toolkits
def test_its_own_build_exports_the_back_end():
    from tools.gpu_check import build_kernels

    assert (
        "paddle_moe_gpu_backend"
        in execute(["nm", "-D", "--defined-only", build_kernels("sm_90")]).stdout
    )
