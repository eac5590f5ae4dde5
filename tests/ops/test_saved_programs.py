"""Programs that earlier versions exported must keep loading, and keep their values."""

import zipfile

import numpy as np
import pytest

from paddle_moe.ops.native import paddle
from tests.ops.saved_programs import run_loaded
from tests.support.processes import ROOT
from tests.support.tensors import assert_close, tensor

ARCHIVES = sorted(ROOT.glob("tests/data/programs_*.zip"))
PROGRAMS = ["dense", "experts", "attention", "sampling", "trainable"]


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda path: path.stem)
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    with zipfile.ZipFile(request.param) as archive:
        archive.extractall(folder)
    return folder


def saved(prefix):
    """A program's inputs as tensors, and its outputs as arrays."""
    with np.load(f"{prefix}.npz") as arrays:
        inputs = [tensor(arrays[name]) for name in arrays if name.startswith("input")]
        return inputs, tuple(arrays[name] for name in arrays if name.startswith("output"))


def assert_same(tensors, expected):
    """The last bits depend on the instruction set."""
    assert [x.numpy().dtype for x in tensors] == [x.dtype for x in expected]
    assert_close([x.numpy() for x in tensors], expected)


@pytest.mark.parametrize("name", PROGRAMS)
def test_jit_load(folder, name):
    inputs, expected = saved(folder / name)
    assert_same(run_loaded(str(folder / name), inputs, name == "trainable"), expected)


@pytest.mark.parametrize("name", PROGRAMS)
def test_inference(folder, name):
    inputs, expected = saved(folder / name)
    config = paddle.inference.Config(f"{folder / name}.json", f"{folder / name}.pdiparams")
    outputs = paddle.inference.create_predictor(config).run(inputs)
    assert_same(outputs, expected[:1] if name == "trainable" else expected)
