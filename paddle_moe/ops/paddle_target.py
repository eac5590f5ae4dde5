"""Runs the check cases of ops/reference on one of Paddle's devices."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from paddle_moe import ops
from paddle_moe.ops.device import Device
from paddle_moe.ops.native import paddle


class PaddleTarget:
    def __init__(self, device: Device) -> None:
        self._device, self.is_gpu = device, device.is_gpu
        on_device = {"PackedWeight": partial(ops.PackedWeight, device=device)}
        self.ops: Any = SimpleNamespace(**{n: getattr(ops, n) for n in ops.__all__} | on_device)

    def upload(self, array: np.ndarray, dtype: str) -> paddle.Tensor:
        return self._device.tensor(array.astype(dtype))

    def download(self, tensor: paddle.Tensor) -> tuple[np.ndarray, str]:
        self._device.synchronize()
        dtype = tensor.dtype.name.lower()
        values = tensor.numpy()
        return (values.view(dtype).astype(np.float32) if dtype == "bfloat16" else values), dtype
