"""tools/gpu_check.py, with the emulator for a GPU."""

import os
import re
import sys

import pytest

from paddle_moe.ops.reference.cases import all_cases
from tests.emulator import build as emulator
from tests.support.processes import ROOT, execute
from tests.support.raw_binding import raw_binding
from tools.gpu.timing import goals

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
    env = {"PYTHONPATH": f"{tmp_path}:{NUMPY_TORCH}"}
    output = gpu_check("cases", "--variants", "none", env=env).stdout
    assert "mma.sync" in output and f"{len(all_cases())} passed, 0 failed" in output


def test_the_cases_run_without_variants_and_with_all():
    output = gpu_check("cases", "--only", "sample", env={"PYTHONPATH": NUMPY_TORCH}).stdout
    assert re.search(r"^Variants: \w+", output, re.M) and "Variants: none" not in output
    assert re.findall(r"1 passed, 0 failed, with variants (\w+)", output) == ["none", "all"]


def test_a_target_is_met_only_if_all_its_workloads_meet_it():
    fast, slow = goals.Figures(0.8, 550, 3.0), goals.Figures(0.79, 549, None)
    rows = goals.table(
        {
            goals.DECODE_STEP: [fast],
            goals.FOUR_BITS: [fast, slow],
            goals.MOE_PREFILL: [fast, slow],
            goals.DECODE_ATTENTION: [fast, None],
        }
    )
    assert [row.strip("| ").split(" | ")[2:] for row in rows][2:] == [
        ["80% of bandwidth", "80% of bandwidth", "met"],
        ["3.0× the 16-bit one", "3.0× the 16-bit one", "not measured in full"],
        ["549 TFLOP/s", "550 TFLOP/s", "short in 1 of 2"],
        ["", "", "not measured in full"],
        ["80% of bandwidth", "80% of bandwidth", "not measured in full"],
    ]


@pytest.mark.parametrize(("racecheck_status", "options"), [(0, []), (1, ["--variants", "all"])])
def test_each_sanitizer_tool_runs_the_cases(tmp_path, racecheck_status, options):
    stand_in = tmp_path / "compute-sanitizer"
    stand_in.write_text(
        f'#!/bin/sh\ntool=$2\nshift 8\n"$@" || exit 9\n'
        f"[ $tool != racecheck ] || exit {racecheck_status}\n"
    )
    stand_in.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHONPATH": NUMPY_TORCH}
    done = gpu_check("sanitize", "--only", "rope_table", *options, env=env, check=False)
    assert done.returncode == racecheck_status
    assert done.stdout.count("memcheck: clean") == (1 if options else 2)
    assert ("racecheck: FAILED" in done.stdout) == bool(racecheck_status)


@pytest.mark.slow
def test_cases_and_timing_on_pytorchs_memory():
    output = gpu_check("cases", "time", python=TORCH_PYTHON, prebuilt=False).stdout
    assert f"{len(all_cases())} passed, 0 failed" in output
    rows = [line.split(" | ") for line in output.splitlines() if line.startswith("| tiny")]
    assert all(float(row[2]) > 0 and float(row[3]) > 0 and row[7] != "none" for row in rows)
    for work in ("decode step", "sampling", "MLA", "int8 cache", "fp8", "Q4_K", "1 x 4 queries"):
        assert any(work in row[1] for row in rows)
    assert len(re.findall(r"\| (met|short in \d+ of \d+) \|", output)) == 5
    assert "Skipped" not in output


@pytest.mark.slow
def test_timing_fails_on_a_wrong_result(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from torch.nn import functional as f\n"
        "right = f.scaled_dot_product_attention\n"
        "f.scaled_dot_product_attention = lambda *a, **k: right(*a, **k) * 0.85\n"
    )
    options = {"python": TORCH_PYTHON, "env": {"PYTHONPATH": str(tmp_path)}, "check": False}
    done = gpu_check("time", "--only", "tiny MoE, attention, 2 x 1", **options)
    assert done.returncode == 1 and "FAILED tiny MoE, attention, 2 x 1" in done.stdout


@pytest.mark.slow
@pytest.mark.toolkits
def test_its_own_build_exports_the_back_end():
    from tools.gpu_check import build_kernels

    assert (
        "paddle_moe_gpu_backend"
        in execute(["nm", "-D", "--defined-only", build_kernels("sm_90")]).stdout
    )
