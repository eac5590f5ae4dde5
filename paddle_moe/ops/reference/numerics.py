"""Formulas that several references share."""

import math

import numpy as np

Array = np.ndarray

ACTIVATIONS = {
    None: lambda x: x,
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * 0.5 * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)),
    "gelu_tanh": lambda x: x * 0.5 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
}


def as_float64(array: Array) -> Array:
    return np.asarray(array).astype(np.float64)


def sigmoid(x: Array) -> Array:
    return np.exp(-np.logaddexp(0, -x))


def softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def argsort_descending(values: Array) -> Array:
    return np.argsort(-values, axis=-1, kind="stable")
