"""The emulator catches planted faults, and the start-up check catches a wrong matrix layout."""

import shutil

import pytest

from native_build.units import SOURCES
from tests.emulator import build as emulator
from tests.support.processes import python

DOCTOR = """
    import sys
    from paddle_moe.cli import doctor, main
    from paddle_moe.ops.native import library
    library.override_cpu_backend(sys.argv[1])
    cases = [case for case in doctor.all_cases() if str(case).startswith(sys.argv[2])]
    doctor.all_cases = lambda: cases
    sys.exit(main(["doctor"]))
"""
SMALL_GEMM = "linear 140 x 76 x 328, float16"


def doctor(library, case, **options):
    return python(DOCTOR, library, case, check=False, **options)


@pytest.mark.parametrize(
    ("target", "file", "right", "wrong", "case"),
    [
        ("sm_90", "pipeline.h", "barrier();  // this step's", "// this step's", SMALL_GEMM),
        ("gfx928", "reduce.h", "int kHigh = kLanes", "int kHigh = 32", "route"),
        pytest.param(
            "sm_90", "pipeline.h", "<kAhead - 1>", "<kAhead>", SMALL_GEMM, marks=pytest.mark.slow
        ),
        pytest.param(
            "gfx928",
            "tiled_gemm.cu",
            "if (m > 0) barrier();",
            "",
            SMALL_GEMM,
            marks=pytest.mark.slow,
        ),
    ],
    ids=["removed barrier", "hard-coded 32", "early read of a copy", "removed barrier in a store"],
)
def test_a_planted_fault_is_caught(tmp_path, target, file, right, wrong, case):
    assert doctor(emulator.library(target), case).returncode == 0
    sources = shutil.copytree(SOURCES, tmp_path / "csrc")
    text = (sources / "gpu" / file).read_text()
    assert text.count(right) == 1
    (sources / "gpu" / file).write_text(text.replace(right, wrong))
    stems = ["matmul", "tiled_gemm"] if case == SMALL_GEMM else ["route"]
    done = doctor(emulator.changed_library(target, tmp_path / "build", sources, stems), case)
    assert done.returncode == 1 and f"FAILED      {case}" in done.stdout


@pytest.mark.parametrize(
    ("env", "verdict"),
    [
        ({}, "64 lanes, MMAC;"),
        ({"EMULATED_WRONG_LAYOUT": "1"}, "MMAC failed its check, so plain multiply-add"),
        ({"PADDLE_MOE_MATRIX": "0"}, "plain multiply-add, as PADDLE_MOE_MATRIX is 0"),
    ],
)
def test_a_matrix_instruction_is_used_only_if_it_is_right(env, verdict):
    done = doctor(emulator.library("gfx928"), SMALL_GEMM, env=env)
    assert done.returncode == 0 and verdict in done.stdout
