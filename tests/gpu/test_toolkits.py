"""Both setup files, with the real compilers, against a mock of Paddle's GPU builds.

The mock is the CPU build's headers and library under another package name. Nothing runs on a GPU.
"""

import importlib.metadata
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from native_build import gpu
from native_build.graph import build_library
from native_build.units import ROOT, SOURCES
from paddle_moe.ops.native import paddle
from tests.emulator import build as emulator
from tests.support.processes import execute, python
from tests.support.sass import kernels, main_loops

pytestmark = pytest.mark.toolkits

# One architecture of each vendor. OTHER_BUILDS has the rest.
BUILDS = {
    "cuda": ("paddlepaddle_gpu", "sm_90", ["-m", "pip", "install", "--no-build-isolation", "."]),
    "hip": ("paddlepaddle_dcu", "gfx90a", ["setup_hip.py", "install"]),
}
# A toolkit that `make test-full` installs in build/, or None for the system's; its architectures;
# and whether a spill fails the test.
OTHER_BUILDS = [
    (None, "sm_80", True),
    (None, "gfx906", True),
    (None, "sm_75,sm_90", False),
    ("cuda-12.0", "sm_80", False),
    ("cuda-12.6", "sm_90", False),
    ("rocm-6", "gfx942", False),
]
# The float32 kernels take what the 16-bit ones cannot, and are not built for speed.
HOT_KERNEL = re.compile(r"(gemm|matmul|flash|weight_gradient)_kernel.*Float16")
# The most instructions in the main loop, for bfloat16 and float16. The goal is 3, and the formats
# that miss it are held to what they take.
INSTRUCTIONS_PER_WEIGHT = {
    "Int8Codes": (3, 3),
    "Int4Codes": (3, 3),
    "Fp8Codes": (3, 3),
    "GroupwiseCodes<0, 64, true>": (3, 3),  # GPTQ and AWQ
    "GroupwiseCodes<4, 32, false>": (3, 3),  # MXFP4
    "GroupwiseCodes<0, 32, true>": (3, 3.25),  # Q4_0 and Q4_K
    "GroupwiseCodes<3, 32, true>": (3, 3.2),  # Q8_0
    "GroupwiseCodes<0, 16, true>": (3.9, 4.1),  # Q2_K and Q3_K
    "GroupwiseCodes<1, 32, true>": (3.9, 4.25),  # Q5_K
    "GroupwiseCodes<4, 16, true>": (4.2, 4.25),  # NVFP4
    "GroupwiseCodes<5, 32, true>": (4.5, 4.95),  # IQ4_NL and IQ4_XS
    "GroupwiseCodes<2, 16, true>": (4.75, 5),  # Q6_K
}


def mock_paddle(site, package):
    shutil.rmtree(site, ignore_errors=True)
    (site / "paddle").mkdir(parents=True)
    (site / "paddle/__init__.py").touch()
    for part in ("include", "base", "version"):
        (site / "paddle" / part).symlink_to(Path(paddle.__file__).parent / part)
    information = site / f"{package}-{paddle.__version__}.dist-info"
    information.mkdir()
    (information / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {package}\nVersion: {paddle.__version__}\n"
    )


@pytest.fixture(scope="module", params=BUILDS)
def built(request):
    """The build folder, which is kept so that the next run is incremental."""
    package, architectures, command = BUILDS[request.param]
    folder = ROOT / "build" / f"mock-{request.param}"
    if not folder.exists() and (ROOT / "build/native").exists():
        shutil.copytree(ROOT / "build/native", folder)  # the CPU kernels need no second compile
    mock_paddle(folder / "site", package)
    env = {
        "PYTHONPATH": str(folder / "site"),
        "PADDLE_MOE_BUILD_DIR": str(folder),
        "PADDLE_MOE_GPU_ARCHS": architectures,
    }
    shutil.rmtree(folder / "installed", ignore_errors=True)
    execute(
        [sys.executable, *command, "--no-deps", "--target", folder / "installed"],
        cwd=ROOT,
        env=env,
        timeout=3000,
    )
    return folder


def test_the_installed_library_loads_with_its_gpu_kernels(built):
    code = """
        from paddle_moe import ops
        from paddle_moe.ops.native import library, paddle
        assert library.NO_GPU_KERNELS is None and "installed" in library.__file__
        assert ops.linear(paddle.ones([1, 3]), paddle.ones([1, 3])).item() == 3
        """
    python(code, cwd=built / "installed")


def assert_no_hot_kernel_spills(folder):
    report = "".join(path.read_text() for path in folder.glob("gpu/*.log"))
    spills = re.findall(r"Function properties for (\S+)\s+(\d+) bytes stack frame", report)
    spills += re.findall(r"Function Name: (\S+).*?ScratchSize \[bytes/lane\]: (\d+)", report, re.S)
    hot = [(name, int(size)) for name, size in spills if HOT_KERNEL.search(name)]
    assert len(hot) >= 42
    assert [kernel for kernel in hot if kernel[1] > 0] == []


def test_no_hot_kernel_spills(built):
    assert_no_hot_kernel_spills(built)


@pytest.mark.parametrize("built", ["cuda"], indirect=True)
def test_the_instructions_for_each_weight_in_quantized_decode(built):
    counts = {}
    for name, opcodes in main_loops(built / "gpu/packed_gemm.o", "sm_90").items():
        dtype, codes = re.search(r"MmaConfig<(\w+), true>, (\w+(?:<.*?>)?)", name).groups()
        assert opcodes["LDGSTS"] > 0 and opcodes["STS"] == 0  # codes are copied asynchronously
        # A lane's eight weights of a 16 x 16 tile take two MMAs.
        counts[codes, dtype] = opcodes.total() / (4 * opcodes["HMMA"])
    limits = {
        (codes, dtype): limit
        for codes, pair in INSTRUCTIONS_PER_WEIGHT.items()
        for dtype, limit in zip(("BFloat16", "Float16"), pair, strict=True)
    }
    assert counts.keys() == limits.keys()
    assert {key: count for key, count in counts.items() if round(count, 2) > limits[key]} == {}


def test_cutlass_is_built_with_hoppers_instructions(built):
    is_built = (built / "gpu/cutlass.o").exists()
    assert is_built == (built.name == "mock-cuda")
    if is_built:
        assert "HGMMA" in execute(["cuobjdump", "-sass", built / "gpu/cutlass.o"]).stdout
        assert "serialized" not in (built / "gpu/cutlass.o.log").read_text()


@pytest.mark.parametrize("built", ["cuda"], indirect=True)
def test_attentions_wgmmas_overlap_its_softmax(built):
    assert "serialized" not in (built / "gpu/wgmma_attention.o.log").read_text()
    found = kernels(built / "gpu/wgmma_attention.o", "sm_90")
    assert len(found) == 5
    for code in found.values():
        waits = [
            i for i, (_, op, rest) in enumerate(code) if op == "WARPGROUP" and "DEPBAR" in rest
        ]
        [scores] = [i for i in waits if code[i][2].split()[-1] == "0x1"]
        values = waits[waits.index(scores) + 1]
        assert sum(op == "MUFU" for _, op, _ in code[scores:values]) >= 32


@pytest.mark.parametrize("built", ["cuda"], indirect=True)
def test_no_kernel_touches_memory_before_the_earlier_ones_have_ended(built):
    ours = [path for path in built.glob("gpu/*.o") if path.stem != "cutlass"]
    found = {name: code for path in ours for name, code in kernels(path, "sm_90").items()}
    assert len(found) > 100
    for name, code in found.items():
        opcodes = [op for _, op, _ in code]
        early = set(opcodes[: opcodes.index("ACQBULK")])
        assert not early & {"LD", "LDG", "LDGSTS", "ST", "STG", "ATOM", "ATOMG", "REDG", "BRA"}, (
            name
        )


def test_the_emulators_instructions_have_the_layouts_of_cutes_traits(tmp_path):
    package = importlib.metadata.distribution("nvidia-cutlass")
    headers = [package.locate_file("cutlass_library/source/include"), SOURCES, emulator.HERE]
    flags = ["-std=c++17", *emulator.TARGETS["sm_90"], *(f"-I{folder}" for folder in headers)]
    sources = [emulator.HERE / name for name in ("cards.cc", "instructions.cc", "threads.cc")]
    sources.append(Path(__file__).with_name("cute_layouts.cc"))
    # nvcc hands these files to the host's compiler, with the CUDA headers that CuTe includes.
    execute([gpu.cuda().command[0], "-cudart=none", *flags, *sources, "-o", tmp_path / "check"])
    assert execute([tmp_path / "check"]).stdout.splitlines() == [
        "mma.sync f16: 0 wrong",
        "mma.sync bf16: 0 wrong",
        "ldmatrix: 0 wrong",
        "ldmatrix.trans: 0 wrong",
        "wgmma: 0 wrong",
        "wgmma, row-major b: 0 wrong",
        "mismatched: 224 wrong",  # all but the diagonals of four 8 x 8 matrices
    ]


def clang_as_hipcc(home, folder):
    """Makes a toolkit of a newer clang and HIP 6.1's headers, as Debian's predates gfx942."""
    hip = home / "triton/backends/amd"
    options = ["--no-default-config", "--target=x86_64-linux-gnu", "--sysroot=/"]
    options += ["--gcc-toolchain=/usr", "-xhip", f"--rocm-path={hip}", f"-isystem{hip}/include"]
    options += [f"--rocm-device-lib-path={home}/lib/amdgcn/bitcode", "--hip-version=6.1.0"]
    hipcc = folder / "bin/hipcc"
    hipcc.parent.mkdir(parents=True, exist_ok=True)
    hipcc.write_text(f'#!/bin/sh\nexec {shlex.join([f"{home}/bin/clang", *options])} "$@"\n')
    hipcc.chmod(0o755)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(("toolkit_name", "architectures", "is_tuned"), OTHER_BUILDS)
def test_other_toolkits_and_architectures(monkeypatch, toolkit_name, architectures, is_tuned):
    folder = ROOT / "build/toolkits" / f"{toolkit_name or 'system'}-{architectures}"
    is_cuda = architectures.startswith("sm_")
    if toolkit_name:
        home = ROOT / "build" / toolkit_name
        home = home if is_cuda else clang_as_hipcc(home, folder)
        monkeypatch.setenv("CUDA_HOME" if is_cuda else "ROCM_PATH", str(home))
    toolkit = (gpu.cuda if is_cuda else gpu.hip)(architectures)
    assert not toolkit_name or any(word.startswith(f"{home}/bin/") for word in toolkit.command)
    library = build_library(folder, toolkit.units(), [])
    for architecture in architectures.split(","):
        assert architecture.encode() in library.read_bytes()
    if is_tuned:
        assert_no_hot_kernel_spills(folder)
