import numpy as np
import pytest

from paddle_moe import ops
from paddle_moe.ops.native import paddle
from tests.support.op_calls import valid_calls
from tests.support.tensors import run, tensor

CALLS = valid_calls()
TENSORS = [
    (op, name)
    for op, call in CALLS.items()
    for name, value in call.items()
    if isinstance(value, np.ndarray)
]
# Seeds and expert ranges are never used as indices.
INDICES = [
    (op, name)
    for op, name in TENSORS
    if CALLS[op][name].dtype == np.int64 and name not in ("seeds", "expert_ranges")
]


def refused(op, name, value, error=ValueError):
    with pytest.raises(error, match=rf"{op}: .*\b{name}\b"):
        run(op, **CALLS[op] | {name: value})


@pytest.mark.parametrize(("op", "name"), TENSORS)
def test_a_wrong_dtype(op, name):
    refused(op, name, CALLS[op][name].astype(np.float64))


@pytest.mark.parametrize(("op", "name"), TENSORS)
def test_something_other_than_a_dense_tensor(op, name):
    refused(op, name, CALLS[op][name].tolist(), TypeError)
    emptied = tensor(CALLS[op][name])
    emptied._clear_data()
    refused(op, name, emptied)
    refused(op, name, paddle.eye(2).to_sparse_coo(2))


@pytest.mark.parametrize(
    ("op", "name"),
    [pair for pair in TENSORS if pair not in (("embedding", "ids"), ("soft_cap", "x"))],
)
def test_a_wrong_rank(op, name):
    refused(op, name, np.zeros((), CALLS[op][name].dtype))


@pytest.mark.parametrize(("op", "name"), TENSORS)
def test_no_change_of_one_size_can_crash(op, name):
    """Each is either valid or refused; the sanitizers watch the valid ones."""
    value = CALLS[op][name]
    for axis, size in enumerate(value.shape):
        for new_size in (0, size - 1, size + 1):
            changed = np.resize(value, (*value.shape[:axis], new_size, *value.shape[axis + 1 :]))
            try:
                run(op, **CALLS[op] | {name: changed})
            except ValueError as error:
                assert str(error).startswith(f"{op}: ")


@pytest.mark.parametrize(("op", "name"), INDICES)
@pytest.mark.parametrize("index", [-2, 1000, 2**32])
def test_an_index_out_of_range(backend, op, name, index):
    if index > 0 and name in ("top_k", "positions"):
        index = -index
    values = CALLS[op][name].copy()
    values.flat[-1] = index
    refused(op, name, values)


@pytest.mark.parametrize(
    ("op", "name", "value"),
    [
        ("linear", "x", np.zeros((2, 7), np.float32)),
        ("linear", "bias", np.zeros(11, np.float32)),
        ("fused_moe", "gate_up", np.zeros((4, 13, 8), np.float32)),
        ("linear", "activation", "swish"),
        ("linear", "activation", "clamped_swiglu"),
        ("grouped_matmul", "activation", "clamped_swiglu"),
        ("grouped_matmul", "bias", np.zeros(12, np.float32)),
        ("fused_moe", "gate_up_bias", np.zeros((4, 6), np.float32)),
        ("fused_moe", "down_bias", np.zeros((3, 8), np.float32)),
        ("rms_norm", "residual", np.zeros((5, 8), np.float16)),
        ("rms_norm", "residual", None),
        ("rms_norm", "epsilon", float("nan")),
        ("embedding", "dtype", "int8"),
        ("route", "top_k", 0),
        ("route", "top_k", 9),
        ("route", "scoring", "tanh"),
        ("route", "groups", 3),
        ("route", "top_groups", 2),
        ("route", "group_top", 9),
        ("dispatch", "num_experts", 2**40),
        ("grouped_matmul", "offsets", np.array([0, 4, 2, 6, 10])),
        ("grouped_matmul", "offsets", np.array([1, 2, 4, 6, 10])),
        ("fused_moe", "down", np.zeros((4, 8, 12), np.float32)),
        ("attention", "k", np.zeros((1, 5, 3, 8), np.float32)),
        ("attention", "k", np.zeros((1, 4, 2, 8), np.float32)),
        ("attention", "padding_side", "both"),
        ("attention", "scale", float("inf")),
        ("paged_attention", "lengths", np.array([4])),
        ("paged_attention", "query_starts", np.array([0, 4])),
        ("paged_attention", "qkv", np.zeros((5, 61), np.float32)),
        ("paged_attention", "rope", np.zeros((5, 10), np.float32)),
        ("paged_attention", "window", -1),
        ("paged_attention", "sinks", np.zeros(2, np.float32)),
        ("latent_attention", "q_latent", np.zeros((5, 25), np.float32)),
        ("latent_attention", "rope", np.zeros((5, 6), np.float32)),
        ("multiply", "first_column", 5),
        ("multiply", "factors", np.zeros((5, 7), np.float32)),
        ("soft_cap", "cap", 0.0),
        ("qk_norm", "heads", 5),
        ("route", "expert_scales", np.zeros(7, np.float32)),
        ("qk_norm", "kv_heads", 2),
        ("causal_conv", "weight", np.zeros((9, 8), np.float32)),
        ("causal_conv", "x", np.zeros((5, 7), np.float32)),
        ("causal_conv", "query_starts", np.array([0, 4])),
        ("recurrence", "rule", "mamba"),
        ("recurrence", "x", np.zeros((5, 28), np.float32)),
        ("recurrence", "gates", np.zeros((5, 3), np.float32)),
        ("recurrence", "state", np.zeros((2, 2, 257, 5), np.float32)),
        ("recurrence", "state", np.zeros((2, 2, 3, 5), np.float16)),
        ("recurrence", "dt_min", -1.0),
        ("recurrence", "dt_max", float("nan")),
        ("gated_norm", "groups", 3),
        ("gated_norm", "gate_start", 1),
        ("gated_norm", "weight", np.zeros(2, np.float32)),
        ("sample", "temperature", np.full(5, np.nan, np.float32)),
        ("sample", "top_p", np.full(5, 1.5, np.float32)),
        ("sample", "repetition_penalty", np.zeros(5, np.float32)),
        ("sample", "seeds", None),
        ("sample", "history", None),
    ],
)
def test_a_wrong_value(op, name, value):
    refused(op, name, value)


def test_a_strided_cache_is_refused_instead_of_copied():
    refused("paged_attention", "key_cache", paddle.zeros([3, 2, 64, 16])[..., ::2])


def test_packed_weights_that_do_not_fit():
    matrix = tensor(CALLS["linear"]["weight"])
    refused("embedding", "table", ops.pack(matrix, "a8w4"))
    refused("linear", "weight", ops.pack(tensor(CALLS["fused_moe"]["gate_up"])))
    tampered = ops.pack(matrix)
    tampered.shape = (120, 8)
    refused("linear", "weight", tampered)
    with pytest.raises(ValueError, match="do not fit"):
        ops.pack(matrix).write_rows(matrix, 1)


@pytest.mark.parametrize(
    ("weight", "quant_type", "message"),
    [
        (np.zeros(4, np.float32), None, "2 or 3 axes"),
        (np.zeros((4, 0), np.float32), None, "each side"),
        (np.zeros((4, 4), np.int32), None, "int32"),
        (np.zeros((4, 4), np.int32), "a8w8", "int32"),
        (np.zeros((4, 4), np.float32), "int3", "quant_type"),
        (np.zeros((1, 2**17 + 1), np.float32), "a8w8", "limit"),
    ],
)
def test_pack_refuses(weight, quant_type, message):
    with pytest.raises(ValueError, match=message):
        ops.pack(tensor(weight), quant_type)


def test_settings_out_of_range():
    with pytest.raises(ValueError, match="portable"):
        ops.set_isa("mmx")
    with pytest.raises(ValueError, match="thread count"):
        ops.set_num_threads(0)


@pytest.mark.parametrize(
    ("op", "name"), [("head_linear", "weight"), ("paged_attention", "qkv"), ("embedding", "table")]
)
def test_a_gradient_is_refused_not_silently_zero(op, name):
    call = {name: tensor(value) for name, value in CALLS[op].items()}
    call[name].stop_gradient = False
    out = getattr(ops, op)(**call)
    np.testing.assert_array_equal(out.numpy(), run(op, **CALLS[op]))
    with pytest.raises(Exception, match="no gradient"):
        out.sum().backward()


@pytest.mark.parametrize("shift", [0, 1])
def test_caches_that_share_memory(shift):
    call = {name: tensor(value) for name, value in CALLS["paged_attention"].items()}
    del call["sinks"]  # which has an entry for each head of the original qkv
    blocks, *rest = call["key_cache"].shape
    pool = paddle.zeros([2 * blocks, *rest], call["key_cache"].dtype)
    call["key_cache"], call["qkv"] = (
        pool[:blocks],
        paddle.ones([len(call["qkv"]), 3 * rest[0] * rest[2]]),
    )
    with pytest.raises(ValueError, match="key_cache and value_cache must not share memory"):
        ops.paged_attention(**call | {"value_cache": pool[shift : blocks + shift]})
    ops.paged_attention(**call | {"value_cache": pool[blocks:]})
