"""Works out how to round one matrix to 4 bits, given samples of its inputs.

Rounding with error feedback is GPTQ (Frantar et al., 2022). Before that, a dense matrix is refitted
so that from the quantised model's inputs it gives the original model's outputs, which makes up for
part of the error of the layers before it.
"""

from typing import NamedTuple

import numpy as np

from paddle_moe.ops.hadamard import HADAMARD_SIZE, rotate

# These shares of the Hessian's mean diagonal are added to it, so that the text is not overfitted.
_REFIT_DAMPING = 0.2
_FEEDBACK_DAMPING = 0.01
_EXPERT_DAMPING = 0.05
# Without rotation each channel is damped by its own size, and only this much by the mean.
_UNROTATED_FLOOR = 0.1


class Samples(NamedTuple):
    quantized: np.ndarray
    """The matrix's inputs in the quantised model, [samples, inputs]."""
    original: np.ndarray | None = None
    """The same in the original model. An expert has too few samples to be refitted."""
    residual_error: np.ndarray | None = None
    """If the outputs are added to the residual stream, what they should add to correct it."""


def _damped(hessian: np.ndarray, share: float) -> np.ndarray:
    damped = hessian.astype(np.float64)
    damped[np.diag_indices_from(damped)] += share * np.diagonal(hessian).mean()
    return damped


def _refit(weight: np.ndarray, samples: Samples, hessian: np.ndarray) -> np.ndarray:
    """Ridge regression towards the original weight."""
    assert samples.original is not None
    x, input_error = samples.quantized, samples.original - samples.quantized
    # Each branch multiplies in the order that takes the least work.
    if samples.residual_error is None and 2 * len(weight) > len(hessian):
        change = np.linalg.solve(_damped(hessian, _REFIT_DAMPING), x.T @ input_error)
        return weight + weight @ change.T.astype(np.float32)
    output_error = input_error @ weight.T
    if samples.residual_error is not None:
        output_error += samples.residual_error
    change = np.linalg.solve(_damped(hessian, _REFIT_DAMPING), x.T @ output_error)
    return weight + change.T.astype(np.float32)


def _feedback(hessian: np.ndarray, damping: float, is_rotated: bool) -> np.ndarray:
    hessian = np.pad(hessian, (0, -len(hessian) % HADAMARD_SIZE))
    if is_rotated:
        hessian = rotate(rotate(hessian).T)
    else:
        # A few channels can be far larger than the rest, and would make the mean damp too much.
        diagonal = np.diagonal(hessian).copy()
        hessian[np.diag_indices_from(hessian)] += damping * diagonal
        damping *= _UNROTATED_FLOOR
    # With hessian = R R^T for an upper triangular R, the loss is |error @ R|^2, and each input can
    # cancel its own term of that.
    upper = np.linalg.cholesky(_damped(hessian, damping)[::-1, ::-1])[::-1, ::-1]
    return np.ascontiguousarray((upper / np.diagonal(upper)).T, np.float32)


def plan_rounding(
    weight: np.ndarray, samples: Samples, is_rotated: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """The weight to round, and the `feedback` for `PackedWeight.write_rows`."""
    hessian = samples.quantized.T @ samples.quantized
    if not 0 < np.trace(hessian) < np.inf:  # an expert that got no token, or an overflow
        return weight, None
    if samples.original is None:
        return weight, _feedback(hessian, _EXPERT_DAMPING, is_rotated)
    return _refit(weight, samples, hessian), _feedback(hessian, _FEEDBACK_DAMPING, is_rotated)
