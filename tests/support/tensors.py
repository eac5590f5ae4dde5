"""NumPy in and out of the ops, and comparison with their references."""

import ml_dtypes
import numpy as np

from paddle_moe import ops
from paddle_moe.ops import reference
from paddle_moe.ops.device import Device
from paddle_moe.ops.native import paddle
from paddle_moe.ops.reference.cases import ROUNDS_INSIDE, tolerances
from tests.support import a8w8

FLOAT_TYPES = ["float32", "float16", "bfloat16"]


def tensor(value):
    if not isinstance(value, np.ndarray):
        return value
    return paddle.to_tensor(value.view(np.uint16) if value.dtype == ml_dtypes.bfloat16 else value)


def array(value):
    if isinstance(value, tuple | list):
        return tuple(map(array, value))
    values = value.numpy()
    return values.view(ml_dtypes.bfloat16) if value.dtype == paddle.bfloat16 else values


def run(op, *arguments, **options):
    options = {name: tensor(value) for name, value in options.items()}
    return array(getattr(ops, op)(*map(tensor, arguments), **options))


def normal(rng, *shape, dtype="float32", scale=1.0):
    return (rng.standard_normal(shape, np.float32) * np.float32(scale)).astype(dtype)


def matrices(rng, *shape, dtype="float32"):
    """Weights that keep activations near 1."""
    return normal(rng, *shape, dtype=dtype, scale=shape[-1] ** -0.5)


def assert_close(actual, expected, rounds_inside=False):
    """Element by element, for values near 1. A 16-bit result may also be rounded once."""
    if isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair, rounds_inside)
        return
    assert actual.shape == expected.shape
    if np.issubdtype(expected.dtype, np.integer):
        np.testing.assert_array_equal(actual, expected)
        return
    limits = tolerances(actual.dtype.name, rounds_inside)
    np.testing.assert_allclose(actual.astype(np.float64), expected, **limits, equal_nan=False)


def check(op, *arguments, **options):
    """Runs an op and its reference on the same arguments."""
    actual = run(op, *arguments, **options)
    assert_close(
        actual,
        getattr(reference, op)(*arguments, **options),
        op in ROUNDS_INSIDE and Device.named(None).is_gpu,
    )
    return actual


def away_from_ties(rng, *shape, dtype="float32", scale=1.0):
    """Random rows whose a8w8 codes are the same in float32 as in float64."""
    rows = normal(rng, int(np.prod(shape[:-1])), shape[-1], dtype=dtype, scale=scale)
    while True:
        codes, _ = a8w8.quantize(rows)
        near = (np.abs(codes % 1 - 0.5) < 1e-4).any(-1)
        if not near.any():
            return rows.reshape(shape)
        rows[near] = normal(rng, near.sum(), shape[-1], dtype=dtype, scale=scale)
