"""What CINN needs of the ops. Paddle's CPU build has its shape pass, but not its code generator."""

import math
import re
from contextlib import nullcontext

import numpy as np
import pytest

from paddle_moe import ops
from paddle_moe.layers import MoE
from paddle_moe.ops import reference
from paddle_moe.ops.native import paddle
from tests.support.op_calls import valid_calls
from tests.support.tensors import normal, tensor

pir = paddle.base.libpaddle.pir


def infer_symbolic_shapes(program):
    passes = pir.PassManager()
    pir.infer_symbolic_shape_pass(passes, program)
    passes.run(program)


def symbolic_shape(op):
    """Returns the sizes of an op's first result, each as a list of its factors."""
    sizes = re.match(r"shape\[(.*?)\]", op.attrs()["sym_shape_str"])[1]
    return [re.findall(r"S?\d+", size) for size in re.findall(r"Mul\(.*?\)|S?\d+", sizes)]


@pytest.mark.parametrize("dynamic", ["tokens", "every size"])
@pytest.mark.parametrize("op", valid_calls())
def test_output_sizes_are_products_of_input_sizes(op, dynamic):
    few, call = valid_calls(3)[op], valid_calls(11)[op]
    arrays = {name: value for name, value in call.items() if isinstance(value, np.ndarray)}

    def declared(name):
        sizes = zip(arrays[name].shape, few[name].shape, strict=True)
        return [size if size == other and dynamic == "tokens" else -1 for size, other in sizes]

    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(program := pir.Program()):
        inputs = {n: paddle.static.data(n, declared(n), a.dtype) for n, a in arrays.items()}
        results = getattr(ops, op)(**call | inputs)
        results = [paddle.assign(result) for result in paddle.utils.flatten(results)]
    infer_symbolic_shapes(program)
    known = {
        factor: size
        for name, value in inputs.items()
        for [factor], size in zip(
            symbolic_shape(value.get_defining_op()), arrays[name].shape, strict=True
        )
    }
    expected = paddle.utils.flatten(getattr(reference, op)(**call))
    for result, array in zip(results, expected, strict=True):
        for factors, size in zip(
            symbolic_shape(result.get_defining_op()), array.shape, strict=True
        ):
            values = [int(factor) if factor.isdigit() else known.get(factor) for factor in factors]
            # A size that is no product, such as half of another, is a new symbol.
            assert dynamic == "every size" if None in values else math.prod(values) == size


@pytest.fixture
def compiled_programs(monkeypatch):
    """Has `to_static` prepare programs as it does for CINN, and gives those that CINN would get."""
    programs = []

    def apply_cinn_pass(program):
        passes = pir.PassManager()
        passes.add_pass("dead_code_elimination_pass", {})
        passes.run(program)
        infer_symbolic_shapes(program)
        programs.append([(op.name(), op.attrs()) for op in program.global_block().ops])

    def flag_guard(name, value, guard=paddle.base.framework.flag_guard):
        return nullcontext() if name == "FLAGS_use_cinn" else guard(name, value)

    monkeypatch.setattr(paddle.base.framework, "flag_guard", flag_guard)
    monkeypatch.setattr(paddle.jit.dy2static.utils, "cinn_is_available", lambda: True)
    monkeypatch.setattr(pir, "apply_cinn_pass", apply_cinn_pass)
    for name in ("bind_symbolic_constraints", "reduce_as_sum_pass"):  # both need CINN
        monkeypatch.setattr(pir, name, lambda *_: None, raising=False)
    return programs


def test_a_training_step_has_one_symbol_for_its_tokens(rng, compiled_programs):
    layer, values = MoE(20, 12, 7, 3, latent_size=5), normal(rng, 9, 20)
    spec = paddle.static.InputSpec([None, 20])
    gradients = []
    for call in (layer.forward, paddle.jit.to_static(layer.forward, [spec], full_graph=True)):
        x = paddle.to_tensor(values, stop_gradient=False)
        (call(x) + x).square().sum().backward()
        gradients.append([each.grad.numpy() for each in (x, *layer.parameters())])
        layer.clear_gradients()
    for eager, static in zip(*gradients, strict=True):
        np.testing.assert_allclose(static, eager, rtol=1e-5, atol=1e-5)
    for program in compiled_programs:
        shapes = [attrs["sym_shape_str"] for name, attrs in program if "paddle_moe" in name]
        assert len(shapes) == 5 and all(shape.startswith("shape[S0, ") for shape in shapes)
    assert len(compiled_programs) == 2  # forward and backward


def test_an_in_place_op_is_kept_and_keeps_its_shape(compiled_programs):
    def forward(ids, counts):
        ops.tally(ids, counts)
        return ids + 1

    specs = [paddle.static.InputSpec([None], dtype) for dtype in ("int32", "int64")]
    counts = paddle.zeros([3], "int64")
    paddle.jit.to_static(forward, specs, full_graph=True)(tensor(np.int32([2, 2, 0, 2])), counts)
    assert counts.tolist() == [1, 0, 3]
    program = compiled_programs[0]
    shapes = {attrs.get("name", name): attrs.get("sym_shape_str") for name, attrs in program}
    assert shapes["custom_op.paddle_moe_tally_2in_0out_"] == shapes["counts"] != shapes["ids"]
