"""Both setup files, with the real compilers, against a mock of Paddle's GPU builds.

The mock is the CPU build's headers and library under another package name. Nothing runs on a GPU.
"""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from native_build import gpu
from native_build.units import ROOT
from paddle_moe.ops.native import paddle
from tests.support.processes import execute, python

pytestmark = pytest.mark.toolkits

BUILDS = {
    "cuda": (
        "paddlepaddle_gpu",
        "sm_80,sm_90",
        ["-m", "pip", "install", "--no-build-isolation", "."],
    ),
    "hip": ("paddlepaddle_dcu", "gfx906,gfx90a", ["setup_hip.py", "install"]),
}
# The float32 kernels take what the 16-bit ones cannot, and are not built for speed.
HOT_KERNEL = re.compile(r"(matmul|flash|weight_gradient)_kernel.*Float16")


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


def test_no_hot_kernel_spills(built):
    report = "".join(path.read_text() for path in built.glob("gpu/*.log"))
    spills = re.findall(r"Function properties for (\S+)\s+(\d+) bytes stack frame", report)
    spills += re.findall(r"Function Name: (\S+).*?ScratchSize \[bytes/lane\]: (\d+)", report, re.S)
    hot = [(name, int(size)) for name, size in spills if HOT_KERNEL.search(name)]
    assert len(hot) >= 2 * 18  # architectures x kernels
    assert [kernel for kernel in hot if kernel[1] > 0] == []


@pytest.mark.skipif("OLD_CUDA_HOME" not in os.environ, reason="needs a toolkit up to CUDA 12.4")
def test_an_older_toolkit_compiles_the_launches(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", os.environ["OLD_CUDA_HOME"])
    command = gpu.cuda("sm_80").command
    assert command[0].startswith(os.environ["OLD_CUDA_HOME"])
    execute([*command, "-c", ROOT / "csrc/gpu/dispatch.cu", "-o", tmp_path / "dispatch.o"])
