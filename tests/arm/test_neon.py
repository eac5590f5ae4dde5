"""The kernels, built for Arm and run under qemu-user, against their NumPy references."""

import ctypes
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from native_build import cpu, units
from native_build.graph import build_library
from paddle_moe.ops import reference
from paddle_moe.ops.reference.cases import all_cases
from tests.support import a8w8
from tests.support.processes import execute
from tests.support.raw_binding import raw_binding
from tests.support.tensors import assert_close, away_from_ties, normal
from tools.gpu.raw_ops import RawOps

pytestmark = pytest.mark.slow

COMPILER = "aarch64-linux-gnu-g++"


# Upper bounds on the number of kernels in csrc/kernels.h, and on the size of their arguments.
KERNELS, ARGS_BYTES = 64, 512


class SharedArray(NamedTuple):
    """`address` is where the server sees `values`."""

    address: int
    shape: tuple
    values: np.ndarray


class ArmTarget:
    """The ops run in this process, on a table of kernels that forwards to the server."""

    Tensor, is_gpu = SharedArray, False

    def __init__(self, program, processor, file):
        self._shared, self._used = np.memmap(file, np.uint8, "w+", shape=1 << 30), 0
        command = ["qemu-aarch64", "-cpu", processor, "-L", "/usr/aarch64-linux-gnu", program, file]
        self.server = subprocess.Popen(command, stdin=-1, stdout=-1, text=True, bufsize=1)
        self.isa, base = self.server.stdout.readline().split()
        self._base, self._errors, pointer = int(base), [], ctypes.c_void_p
        size = ctypes.CFUNCTYPE(ctypes.c_size_t, pointer)
        no_workspace = ctypes.CFUNCTYPE(ctypes.c_size_t, pointer)(lambda _: 0)
        run = ctypes.CFUNCTYPE(pointer, pointer, pointer, pointer)
        self._entries = [None, size(lambda weight: int(self._ask("size", self._share(weight), 0)))]
        for _ in range(KERNELS):
            offset = len(self._entries) * ctypes.sizeof(pointer)
            self._entries += [no_workspace, run(lambda args, *_, at=offset: self._run(at, args))]
        addresses = [ctypes.cast(entry, pointer) for entry in self._entries]
        self._table = (pointer * len(addresses))(*addresses)
        self.ops = RawOps(raw_binding(), ctypes.addressof(self._table), self)

    def stream(self):
        return None

    def empty(self, shape, dtype):
        start, size = self._used, int(np.prod(shape)) * np.dtype(dtype).itemsize
        self._used += size // 64 * 64 + 64
        values = self._shared[start : start + size].view(dtype).reshape(shape)
        return SharedArray(self._base + start, tuple(shape), values)

    def address_and_dtype(self, array):
        return array.address, array.values.dtype.name

    def zeros(self, shape, dtype):
        return self.upload(np.zeros(shape, dtype), dtype)

    def upload(self, array, dtype):
        shared = self.empty(array.shape, dtype)
        shared.values[...] = array
        return shared

    def download(self, array):
        assert self._errors == []
        return np.array(array.values), array.values.dtype.name

    def _ask(self, *words):
        print(*words, file=self.server.stdin)
        return self.server.stdout.readline()

    def _share(self, struct):
        copy = np.frombuffer(ctypes.string_at(struct, ARGS_BYTES), np.uint8)
        return self.upload(copy, "uint8").address

    def _run(self, offset, args):
        if (answer := self._ask("run", offset, self._share(args))) != "\n":
            self._errors.append(answer)


@pytest.fixture(scope="module")
def program():
    folder = units.ROOT / "build/arm"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", COMPILER)
        parts = cpu.units() + units.host_units("common/*.cc", "common", [])
        parts += units.host_units("*.cc", "server", [], Path(__file__).parent)
        build_library(folder, parts, [])
    execute([COMPILER, "-pthread", *(part.output for part in parts), "-o", "serve"], cwd=folder)
    return folder / "serve"


@pytest.fixture
def start(program, tmp_path):
    targets = []

    def start(processor="neoverse-n1"):
        targets.append(ArmTarget(program, processor, tmp_path / "memory"))
        return targets[-1]

    yield start
    for target in targets:
        target.server.communicate()


@pytest.mark.parametrize("case", [c for c in all_cases() if c.dtype == "float32"], ids=str)
def test_case(start, case):
    case.run(start())


@pytest.mark.parametrize(
    ("processor", "isa"), [("neoverse-n1", "neon"), ("cortex-a72", "portable")]
)
def test_integer_gemms_and_16_bit_weights(start, rng, processor, isa):
    target, x, weight = (
        start(processor),
        away_from_ties(rng, 13, 128),
        away_from_ties(rng, 70, 128, scale=0.1),
    )
    assert target.isa == isa

    def gemm(rows, matrix):
        return target.download(target.ops.linear(target.upload(rows, "float32"), matrix))[0]

    packed = {
        name: target.ops.pack(target.upload(weight, "float32"), name) for name in ("a8w8", "a8w4")
    }
    assert_close(gemm(x, packed["a8w8"]), a8w8.linear(x, weight))
    dequantized = gemm(reference.hadamard_rotation(np.eye(128)), packed["a8w4"]).T
    assert np.std(dequantized - reference.hadamard_rotation(weight)) < 0.0075
    codes, scales = a8w8.quantize(x)
    assert_close(gemm(x, packed["a8w4"]), reference.linear(np.rint(codes) * scales, dequantized))
    for dtype in ("float16", "bfloat16"):
        narrow = normal(rng, 70, 128, dtype=dtype, scale=0.1)
        assert_close(gemm(x, target.upload(narrow, dtype)), reference.linear(x, narrow))
