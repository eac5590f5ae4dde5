"""The Hadamard transform of a8w8 and a8w4, for code that prepares or decodes their weights."""

from functools import reduce

import numpy as np

HADAMARD_SIZE = 64
_MATRIX = reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * 6) / 8


def rotate(rows: np.ndarray) -> np.ndarray:
    """Transforms each 64 columns. The matrix is orthogonal, and its own inverse."""
    return (rows.reshape(-1, HADAMARD_SIZE) @ _MATRIX).reshape(rows.shape)
