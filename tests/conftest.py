import os

import numpy as np
import pytest
from hypothesis import settings

import paddle_moe

# `make test-sanitized` builds the library into a folder of its own.
if "PADDLE_MOE_TEST_LIBRARY_DIR" in os.environ:
    paddle_moe.__path__.insert(0, os.environ["PADDLE_MOE_TEST_LIBRARY_DIR"])

from paddle_moe import ops
from tests.support import tiny_models

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(params=ops.available_isas())
def isa(request):
    before = ops.get_isa()
    ops.set_isa(request.param)
    yield request.param
    ops.set_isa(before)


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
