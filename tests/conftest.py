import importlib.util
import os
import platform
from functools import partial

import numpy as np
import pytest
from hypothesis import settings

import paddle_moe
from tests.emulator import device

# `make test-sanitized` builds the library into a folder of its own.
if "PADDLE_MOE_TEST_LIBRARY_DIR" in os.environ:
    paddle_moe.__path__.insert(0, os.environ["PADDLE_MOE_TEST_LIBRARY_DIR"])

# No test asks PaddleNLP's real hub for anything. Its address is read when PaddleNLP is imported.
os.environ["PPNLP_ENDPOINT"] = os.environ["COMMUNITY_MODEL_PREFIX"] = "http://127.0.0.1:9"
# The emulator is too slow for timing trials, and the variants are the code that cards will run.
os.environ.setdefault("PADDLE_MOE_GPU_VARIANTS", "all")
if device.TARGET:
    device.install()

from paddle_moe import ops
from paddle_moe.ops.native import library, paddle
from tests.emulator import build as emulator
from tests.support import tiny_models

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


# PaddleNLP holds NumPy and tokenizers at old versions, so its tests have their own environment.
HAS_PADDLENLP = importlib.util.find_spec("paddlenlp") is not None
collect_ignore = [] if HAS_PADDLENLP else ["paddlenlp_plugin"]

# Stands for the emulated GPU while that overrides the CPU's back end.
ON_CPU = paddle.to_tensor([0], place="cpu")


def pytest_itemcollected(item):
    if item.path.parent.name == "paddlenlp_plugin":
        item.add_marker("paddlenlp")
    if item.get_closest_marker("paddlenlp") and not HAS_PADDLENLP:
        item.add_marker(pytest.mark.skip(reason="needs the paddlenlp extra"))
    if item.get_closest_marker("device") and not device.TARGET:
        item.add_marker(pytest.mark.skip(reason="needs PADDLE_MOE_TEST_DEVICE"))


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    if device.TARGET:
        on_cpu = metafunc.definition.get_closest_marker("cpu_only")
        metafunc.parametrize("backend", [] if on_cpu else [device.TARGET], indirect=True)
        return
    emulated = [
        pytest.param(
            name,
            marks=[]
            if name in emulator.QUICK_TARGETS
            else [pytest.mark.slow, pytest.mark.emulated],
            id=f"emulated_{name}",
        )
        for name in emulator.TARGETS
        if platform.machine() == "x86_64"
    ]
    cpu = [] if metafunc.definition.get_closest_marker("gpu_only") else ops.available_isas()
    gpu = [] if metafunc.definition.get_closest_marker("cpu_only") else emulated
    metafunc.parametrize("backend", [*cpu, *gpu], indirect=True)


@pytest.fixture
def backend(request):
    """Each CPU ISA and each emulated GPU, unless the test is marked cpu_only or gpu_only."""
    if device.TARGET:
        yield request.param
        return
    before = ops.get_isa()
    if request.param in emulator.TARGETS:
        library.override_cpu_backend(str(emulator.library(request.param)))
        library.choose_variants(ON_CPU, os.environ["PADDLE_MOE_GPU_VARIANTS"])
    else:
        ops.set_isa(request.param)
    yield request.param
    library.override_cpu_backend("")
    ops.set_isa(before)


@pytest.fixture
def choose_variants(backend):
    """Sets the emulated GPU's variants: "all", "none", or a list with commas."""
    return partial(library.choose_variants, ON_CPU)


@pytest.fixture
def set_threads():
    before = ops.get_num_threads()
    yield ops.set_num_threads
    ops.set_num_threads(before)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """The folder of a tiny model, by name. Tests that change one make their own."""
    root = tmp_path_factory.mktemp("models")

    def folder(name):
        return root / name if (root / name).exists() else tiny_models.write(name, root / name)

    return folder
