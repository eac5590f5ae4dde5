"""Tensors over memory that NumPy or the system provides."""

import math
import mmap
from contextlib import suppress

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np

from paddle_moe.ops.native import library, paddle

_MAP_NORESERVE = 0x4000


def from_numpy(array: np.ndarray) -> paddle.Tensor:
    """Returns a CPU tensor that shares the memory of a contiguous array."""
    if not paddle.in_dynamic_mode():  # Paddle would crash
        raise RuntimeError("this needs Paddle's eager mode; call paddle.disable_static() first")
    if not array.flags.c_contiguous:
        raise ValueError("only a contiguous array can be shared")
    return library.share_bytes(array.reshape(-1).view(np.uint8), array.shape, array.dtype.name)


def byte_count(x: paddle.Tensor) -> int:
    """Returns a tensor's bytes. It avoids `x.size`, which takes longer than a collective."""
    return math.prod(x.shape) * x.element_size()


def reserve(shape: tuple[int, ...], dtype: str) -> paddle.Tensor:
    """Returns a zeroed CPU tensor that takes memory only as it is written.

    It asks for huge pages, which stream about 5% faster and fault 512 times less often.
    """
    count = math.prod(shape)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    pages = mmap.mmap(-1, max(count * np.dtype(dtype).itemsize, 1), flags)
    with suppress(OSError):  # a kernel built without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return from_numpy(np.frombuffer(pages, dtype, count).reshape(shape))
