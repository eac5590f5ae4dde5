"""The device that the check cases run on: the GPU kernels, on PyTorch's tensors."""

import ctypes
from pathlib import Path

import numpy as np
import torch

from tools.gpu.raw_ops import RawOps


class TorchTarget:
    Tensor, is_gpu = torch.Tensor, True

    def __init__(self, binding: Path, library: Path, device: str) -> None:
        """`device` is "cuda", or "cpu" if `library` is the emulator's."""
        get_backend = ctypes.CDLL(str(library)).paddle_moe_gpu_backend
        get_backend.restype = ctypes.c_void_p
        self.device, self.ops = device, RawOps(binding, get_backend(), self)

    def address_and_dtype(self, tensor: torch.Tensor) -> tuple[int, str]:
        assert tensor.is_contiguous()
        return tensor.data_ptr(), str(tensor.dtype).removeprefix("torch.")

    def stream(self) -> int | None:
        return torch.cuda.current_stream().cuda_stream if self.device == "cuda" else None

    def empty(self, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)

    def zeros(self, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
        return torch.zeros(shape, dtype=getattr(torch, dtype), device=self.device)

    def upload(self, array: np.ndarray, dtype: str) -> torch.Tensor:
        return torch.tensor(array, dtype=getattr(torch, dtype), device=self.device).contiguous()

    def download(self, tensor: torch.Tensor) -> tuple[np.ndarray, str]:
        self.ops.synchronize()
        _, dtype = self.address_and_dtype(tensor)
        return (tensor.float() if dtype == "bfloat16" else tensor).cpu().numpy(), dtype
