"""The a8w8 format in NumPy. It needs no Paddle."""

import numpy as np

from paddle_moe.ops import reference


def quantize(rows):
    """Pads rows to a multiple of 64, applies the Hadamard rotation, and returns (codes, scales).

    The codes are left unrounded, so that a test can tell which of them lie near a tie.
    """
    padded = np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, -rows.shape[-1] % 64)])
    rotated = reference.hadamard_rotation(padded)
    scales = np.abs(rotated).max(-1, keepdims=True) / 127
    return rotated / np.where(scales > 0, scales, 1), scales


def linear(x, weight, bias=None, **options):
    x, weight = (np.rint(codes) * scales for codes, scales in map(quantize, (x, weight)))
    return reference.linear(x, weight, bias, **options)
