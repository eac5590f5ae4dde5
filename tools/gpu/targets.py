"""Devices for the check cases: PyTorch's memory for a real GPU, and NumPy's for the emulator."""

from pathlib import Path
from typing import Any

import numpy as np

from tools.gpu.raw_ops import Array, RawOps, gpu_backend


class TorchTarget:
    is_gpu = True

    def __init__(self, binding: Path, library: Path, device: str) -> None:
        import torch

        self._torch, self.device = torch, device
        self.ops = RawOps(binding, gpu_backend(library), self)

    @staticmethod
    def wrap(tensor: Any) -> Array:
        assert tensor.is_contiguous()
        return Array(
            tensor.data_ptr(), tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), tensor
        )

    def stream(self) -> int | None:
        return self._torch.cuda.current_stream().cuda_stream if self.device == "cuda" else None

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        return self.wrap(
            self._torch.empty(shape, dtype=getattr(self._torch, dtype), device=self.device)
        )

    def upload(self, array: np.ndarray, dtype: str) -> Array:
        return self.wrap(
            self._torch.tensor(
                array, dtype=getattr(self._torch, dtype), device=self.device
            ).contiguous()
        )

    def download(self, array: Array) -> tuple[np.ndarray, str]:
        self.ops.synchronize()
        tensor = array.owner.float() if array.dtype == "bfloat16" else array.owner
        return tensor.cpu().numpy(), array.dtype


class NumpyTarget:
    is_gpu = True

    def __init__(self, binding: Path, library: Path) -> None:
        import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)

        self.ops = RawOps(binding, gpu_backend(library), self)

    def stream(self) -> None:
        return None

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        """Fills the array with junk, so that an element which a kernel skips is noticed."""
        return self.upload(np.full(shape, 255), dtype)

    def upload(self, array: np.ndarray, dtype: str) -> Array:
        copy = array.astype(dtype, order="C")
        return Array(copy.ctypes.data, copy.shape, dtype, copy)

    def download(self, array: Array) -> tuple[np.ndarray, str]:
        self.ops.synchronize()
        return array.owner.astype(
            np.float32 if array.dtype == "bfloat16" else array.dtype
        ), array.dtype
