"""Programs that earlier versions exported must keep loading, and keep their values."""

import re
import zipfile

import numpy as np
import pytest

from paddle_moe import ops
from paddle_moe.ops import reference
from paddle_moe.ops.native import paddle
from tests.ops.saved_programs import run_loaded
from tests.support.op_calls import valid_calls
from tests.support.processes import ROOT, python
from tests.support.tensors import assert_close, tensor

ARCHIVES = [ROOT / f"tests/data/programs_{name}.zip" for name in ("0.1.0", "named_options")]
PROGRAMS = ["dense", "experts", "attention", "sampling", "trainable"]


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda path: path.stem)
def folder(request, tmp_path_factory):
    ops.register()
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


def test_a_released_program_loads_once_any_op_has_been_used(tmp_path):
    with zipfile.ZipFile(ARCHIVES[0]) as archive:
        archive.extractall(tmp_path)
    python(
        "import paddle; from paddle_moe.ops import route; paddle.jit.load('experts')", cwd=tmp_path
    )


def test_the_first_archive_uses_every_released_op():
    table = (ROOT / "csrc/paddle/released_ops.h").read_text()
    with zipfile.ZipFile(ARCHIVES[0]) as archive:
        text = "".join(archive.read(f"{name}.json").decode() for name in PROGRAMS)
    used = set(re.findall(r'paddle_moe_(\w+?)_?"', text))
    assert used == set(re.findall(r'^ +\{"(\w+)",', table, re.M)) and len(used) == 31


class PagedAttention(paddle.nn.Layer):
    def forward(self, qkv, key_cache, value_cache, block_tables, query_starts, lengths):
        return ops.paged_attention(qkv, key_cache, value_cache, block_tables, query_starts, lengths)


def test_a_program_does_not_name_the_options_that_it_does_not_use(tmp_path):
    """So it is the program that a version without `rope` and `window` would have saved."""
    call = valid_calls()["paged_attention"]
    del call["rope"], call["sinks"]
    specs = [paddle.static.InputSpec(x.shape, x.dtype, name) for name, x in call.items()]
    paddle.jit.save(PagedAttention(), str(tmp_path / "program"), specs)
    text = (tmp_path / "program.json").read_text()
    assert text.count("paddle_moe_") == 1 and not re.search("rope|window|scale|quantized", text)

    def run_with(*options):
        """Adds options to the saved call, and changes nothing else in the program."""
        last_word = '{"#":"0.a_str","D":"lengths"}]'
        assert text.count(last_word) == 1
        added = "".join(f',{{"#":"0.a_str","D":"{option}"}}' for option in options)
        (tmp_path / "program.json").write_text(text.replace(last_word, f"{last_word[:-1]}{added}]"))
        return paddle.jit.load(str(tmp_path / "program"))(*map(tensor, call.values())).numpy()

    assert_close(run_with(), reference.paged_attention(**call))
    assert_close(run_with("window=2"), reference.paged_attention(**call, window=2))
    with pytest.raises(ValueError, match="has no argument 'future_option' in this version"):
        run_with("future_option=1")
