"""The registered ops: under to_static, exported, and recorded."""

import numpy as np
import pytest

from paddle_moe import ops
from paddle_moe.ops import reference
from paddle_moe.ops.memory import from_numpy
from paddle_moe.ops.native import paddle
from paddle_moe.ops.recording import Recording
from tests.support.op_calls import valid_calls
from tests.support.processes import python
from tests.support.tensors import array, assert_close, matrices, normal, tensor


@pytest.mark.parametrize("op", valid_calls())
def test_every_op_in_a_graph_with_a_dynamic_token_count(op):
    few, many = valid_calls(3)[op], valid_calls(11)[op]
    names = [name for name, value in few.items() if isinstance(value, np.ndarray)]
    options = {name: value for name, value in few.items() if name not in names}
    specs = [
        paddle.static.InputSpec(
            [a if a == b else None for a, b in zip(few[n].shape, many[n].shape, strict=True)],
            few[n].dtype,
        )
        for n in names
    ]
    function = getattr(ops, op)

    def forward(tensors):
        return function(**tensors, **options)

    static = paddle.jit.to_static(
        forward, input_spec=[dict(zip(names, specs, strict=True))], full_graph=True
    )
    for call in (few, many):
        actual = array(static({name: tensor(call[name]) for name in names}))
        assert_close(actual, getattr(reference, op)(**call))
    assert static.get_traced_count() == 1
    results = actual if isinstance(actual, tuple) else [actual]
    for declared, result in zip(static.outputs, results, strict=True):
        assert declared.dtype.name.lower() == result.dtype.name
        assert all(
            size in (-1, real) for size, real in zip(declared.shape, result.shape, strict=True)
        )
        assert declared.shape.count(-1) <= 1


class MoeBlock(paddle.nn.Layer):
    """A parameter, a plain buffer and a packed weight."""

    def __init__(self, rng):
        super().__init__()
        self.arrays = matrices(rng, 4, 24), matrices(rng, 4, 20, 24), matrices(rng, 4, 24, 10)
        self.router = self.create_parameter(
            [4, 24], default_initializer=paddle.nn.initializer.Assign(self.arrays[0])
        )
        self.gate_up = ops.pack(tensor(self.arrays[1]))
        self.register_buffer("down", tensor(self.arrays[2]))

    def forward(self, x):
        weights, ids = ops.route(ops.linear(x, self.router), 2)
        return x + ops.fused_moe(x, weights, ids, self.gate_up, self.down)

    def expected(self, x):
        router, gate_up, down = self.arrays
        return x + reference.fused_moe(
            x, *reference.route(reference.linear(x, router), 2), gate_up, down
        )


@pytest.mark.parametrize("full_graph", [True, False])
@pytest.mark.also_on_device
def test_a_layer_under_to_static(rng, full_graph):
    block = MoeBlock(rng)
    static = paddle.jit.to_static(block, full_graph=full_graph)
    for tokens in (1, 9, 4, 30):
        x = normal(rng, tokens, 24)
        assert_close(static(tensor(x)).numpy(), block.expected(x))


def test_an_exported_program_runs_in_another_process(rng, tmp_path):
    block, x = MoeBlock(rng), normal(rng, 13, 24)
    paddle.jit.save(block, str(tmp_path / "block"), [paddle.static.InputSpec([None, 24])])
    np.save(tmp_path / "x.npy", x)
    python(
        """
        import numpy as np, paddle, paddle_moe
        paddle_moe.ops.register()
        x = paddle.to_tensor(np.load("x.npy"))
        np.save("loaded.npy", paddle.jit.load("block")(x).numpy())
        config = paddle.inference.Config("block.json", "block.pdiparams")
        predictor = paddle.inference.create_predictor(config)
        np.save("predicted.npy", predictor.run([x])[0].numpy())
        """,
        cwd=tmp_path,
    )
    for name in ("loaded", "predicted"):
        assert_close(np.load(tmp_path / f"{name}.npy"), block.expected(x))


class Writer(paddle.nn.Layer):
    """No output depends on the results of its in-place ops."""

    def __init__(self):
        super().__init__()
        self.register_buffer("counts", paddle.zeros([4], "int64"))
        self.weight = ops.PackedWeight([2, 4], "float32")

    def forward(self, x, ids):
        ops.tally(ids, self.counts)
        self.weight.write_rows(x)
        return ops.linear(x, self.weight), self.counts + 0


@pytest.mark.parametrize("traced_first", [False, True])
def test_a_saved_program_keeps_its_in_place_ops(rng, tmp_path, traced_first):
    x, layer, path = normal(rng, 2, 4), Writer(), str(tmp_path / "program")
    inputs = [tensor(x), tensor(np.int32([1, 1, 3]))]
    specs = [paddle.static.InputSpec(each.shape, each.dtype) for each in inputs]
    if traced_first:
        layer = paddle.jit.to_static(layer, input_spec=specs, full_graph=True)
        assert layer.forward.concrete_program
    paddle.jit.save(layer, path, specs)
    config = paddle.inference.Config(f"{path}.json", f"{path}.pdiparams")
    loaded, predictor = paddle.jit.load(path), paddle.inference.create_predictor(config)
    for calls in (1, 2):
        for y, counts in (loaded(*inputs), predictor.run(inputs)):
            assert_close(y.numpy(), x @ x.T)
            assert counts.tolist() == [0, 2 * calls, 0, calls]


def test_saving_refuses_an_in_place_op_that_it_cannot_keep(tmp_path):
    class ConditionalWriter(Writer):
        def forward(self, ids):
            if ids.sum() > 0:
                ops.tally(ids, self.counts)
            return self.counts + 0

    specs = [paddle.static.InputSpec([3], "int32")]
    with pytest.raises(ValueError, match="cannot save tally"):
        paddle.jit.save(ConditionalWriter(), str(tmp_path / "program"), specs)


@pytest.mark.parametrize("full_graph", [True, False])
@pytest.mark.also_on_device
def test_a_graph_writes_the_callers_cache(full_graph):
    call = valid_calls(5)["paged_attention"]
    caches = {name: tensor(call[name]) for name in ("key_cache", "value_cache")}

    def forward(tensors):
        return ops.paged_attention(**tensors)

    static = paddle.jit.to_static(forward, full_graph=full_graph)
    for length in (5, 10):
        call["lengths"] = np.array([length])
        actual = static({name: tensor(value) for name, value in call.items()} | caches)
        assert_close(actual.numpy(), reference.paged_attention(**call))


def test_a_graph_names_the_wrong_argument():
    @paddle.jit.to_static(full_graph=True)
    def static(ids, table):
        return ops.embedding(ids, table)

    with pytest.raises(ValueError, match="ids holds 9"):
        static(tensor(np.array([9])), paddle.ones([4, 4]))


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"top_k": 2.0}, "top_k"),
        ({"top_k": 2**64}, "top_k"),
        ({"bias": [1.0]}, "bias"),
        ({}, "renormalize"),
    ],
)
def test_a_graph_names_an_argument_of_the_wrong_type(options, name):
    options = {"top_k": 2} | options

    @paddle.jit.to_static(input_spec=[paddle.static.InputSpec([None, 4])], full_graph=True)
    def static(logits):
        return ops.route(
            logits, renormalize=logits.shape[0] > 1 if name == "renormalize" else True, **options
        )

    with pytest.raises(TypeError, match=f"route: {name} must be"):
        static(paddle.ones([3, 4]))


@pytest.mark.parametrize(
    "scale",
    [0.1, 1e-30, 1e-45, -3, -0.0, 1 + 2**-23, np.float32(1 / 3), 3.4028234e38, -np.inf, np.nan],
)
def test_a_float_option_reaches_a_graph_with_the_same_bits(scale):
    def forward(ids, table):
        return ops.embedding(ids, table, scale=scale)

    inputs = tensor(np.int32([0])), paddle.ones([1, 1])
    actual = paddle.jit.to_static(forward, full_graph=True)(*inputs).numpy()
    assert actual.tobytes() == forward(*inputs).numpy().tobytes()
    np.testing.assert_array_equal(actual, np.float32(scale))


@pytest.mark.parametrize("trains", [False, True])
def test_an_option_cannot_be_a_tensor(trains):
    """It would be read as a number, and silently get no gradient."""
    logits = paddle.to_tensor([[1.0, 2.0]], stop_gradient=not trains)
    with pytest.raises(TypeError, match="route: scale must be a number"):
        ops.route(logits, 1, scale=paddle.to_tensor(2.0, stop_gradient=False))


def test_static_mode_refuses_eager_tensors():
    eager = paddle.ones([4, 4])
    paddle.enable_static()
    try:
        with paddle.static.program_guard(paddle.static.Program()):
            x = paddle.static.data("x", [4, 4])
            assert ops.linear(x, x).shape == [4, 4]
            with pytest.raises(TypeError, match="weight is an eager tensor"):
                ops.linear(x, eager)
            with pytest.raises(RuntimeError, match="eager mode"):
                from_numpy(np.ones(1))
    finally:
        paddle.disable_static()


def test_a_recording_replays_on_new_data(rng):
    ids, table, weight = np.int32([1, 2]), normal(rng, 9, 16), matrices(rng, 16, 16)

    def step(api, wrap):
        first = x = api.embedding(wrap(ids), wrap(table.copy()))
        for _ in range(4):
            x = api.linear(x, wrap(weight.copy()), activation="silu")
        return api.rms_norm(x, wrap(table[0].copy()), residual=first)[0]

    recording = Recording(lambda: step(ops, from_numpy))
    assert_close(recording.output.numpy(), step(reference, np.asarray))
    ids[:] = [8, 0]
    assert_close(recording.replay().numpy(), step(reference, np.asarray))
    ids[0] = 9
    with pytest.raises(ValueError, match="embedding: ids holds 9"):
        recording.replay()


def test_a_recording_refuses_what_it_could_not_repeat():
    with pytest.raises(ValueError, match="ids would need a conversion"):
        Recording(lambda: ops.embedding(tensor(np.int64([0])), paddle.ones([2, 2])))
    assert ops.embedding(tensor(np.int64([0])), paddle.ones([2, 2])).shape == [1, 2]


def test_a_graph_infers_the_output_shape_with_8_bit_caches():
    call = {name: tensor(value) for name, value in valid_calls()["paged_attention"].items()}
    call["key_cache"] = tensor(np.zeros((3, 2, 64, 8 + 4), np.int8))
    call["value_cache"] = tensor(np.zeros((3, 2, 64, 6 + 4), np.uint8))

    @paddle.jit.to_static(full_graph=True)
    def static(tensors):
        return ops.paged_attention(**tensors)

    np.testing.assert_array_equal(static(call).numpy(), ops.paged_attention(**call).numpy())
    assert static.outputs[0].shape == [5, 24]


@pytest.mark.parametrize("op", ["linear", "grouped_matmul", "combine", "route", "rms_norm"])
def test_without_tokens_every_gradient_is_zero(op):
    call = {name: tensor(value) for name, value in valid_calls(0)[op].items()}
    floats = [x for x in call.values() if isinstance(x, paddle.Tensor) and x.is_floating_point()]
    trained = floats[:1] if op == "route" else floats  # whose bias gets no gradient
    for x in trained:
        x.stop_gradient = False
    result = getattr(ops, op)(**call)
    (result[0] if isinstance(result, tuple) else result).sum().backward()
    for x in trained:
        assert x.grad.shape == x.shape and not x.grad.numpy().any()
