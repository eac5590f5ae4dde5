"""As much of PyTorch as gpu_check's cases use, on NumPy, so that they run without installing it."""

import ml_dtypes
import numpy as np


class Tensor:
    def __init__(self, values):
        self._values, self.shape, self.dtype = values, values.shape, values.dtype

    def data_ptr(self):
        return self._values.ctypes.data

    def is_contiguous(self):
        return self._values.flags.c_contiguous

    def contiguous(self):
        return Tensor(self._values.copy(order="C"))

    def float(self):
        return Tensor(self._values.astype(np.float32))

    def cpu(self):
        return self

    def numpy(self):
        return self._values.copy()


def tensor(array, dtype, device):
    return Tensor(array.astype(dtype))


def zeros(shape, dtype, device):
    return Tensor(np.zeros(shape, dtype))


def empty(shape, dtype, device):
    """Fills the tensor with junk, so that an element which a kernel skips is noticed."""
    return tensor(np.full(shape, 255), dtype, device)


def __getattr__(dtype):
    return getattr(ml_dtypes if dtype == "bfloat16" else np, dtype)
