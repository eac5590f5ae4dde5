"""Compiles the CPU back end once for each instruction set that the compiler supports."""

import os
import subprocess

from native_build.units import Unit, host_compiler, host_units

# No contraction: a result must not depend on which multiply-adds the compiler chose to fuse.
_KERNEL_FLAGS = [
    "-O3",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-Wno-maybe-uninitialized",
    "-Wno-uninitialized",
]
_AVX2_FLAGS = ["-mavx2", "-mfma", "-mf16c"]
_ISA_FLAGS = {
    "portable": [],
    "neon": ["-march=armv8.2-a+dotprod"],
    "avx2": _AVX2_FLAGS,
    "avx512": [*_AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"],
}


def _compiles(isa: str) -> bool:
    probe = 'void f() { asm("vpdpbusd %zmm0, %zmm0, %zmm0"); }' if isa == "avx512" else ""
    command = [*host_compiler(), *_ISA_FLAGS[isa], "-Werror", "-xc++", "-c", "-", "-o", os.devnull]
    return subprocess.run(command, input=probe.encode(), capture_output=True).returncode == 0


def kernel_flags(isa: str) -> list[str]:
    names = [
        f"-DPM_ISA={isa}",
        f"-DPM_SCOPE=pm::cpu::{isa}",
        f'-DPM_SIMD_HEADER="cpu/simd/{isa}.h"',
    ]
    return [*_KERNEL_FLAGS, *_ISA_FLAGS[isa], *names]


def units() -> list[Unit]:
    isas = [isa for isa in _ISA_FLAGS if isa == "portable" or _compiles(isa)]
    found = host_units("cpu/*.cc", "cpu", ["-O2", *(f"-DPM_HAS_{isa.upper()}" for isa in isas)])
    for isa in isas:
        found += host_units("cpu/kernels/*.cc", isa, kernel_flags(isa))
    return found
