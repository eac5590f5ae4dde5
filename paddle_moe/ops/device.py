"""Where tensors live: the CPU, or a GPU of either vendor."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress

import numpy as np

from paddle_moe import host
from paddle_moe.ops import memory
from paddle_moe.ops.native import library, paddle

__all__ = ["synchronize"]

# The tests' emulator is a custom device of Paddle's CPU build, which stands in for the GPUs.
_EMULATED = "emulator" in paddle.device.get_all_custom_device_type()


def gpu_count() -> int:
    if _EMULATED:
        return paddle.base.core.get_custom_device_count("emulator")
    # Paddle's DCU build says that it is compiled with CUDA too.
    return paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0


def gpu_place(card: int) -> paddle.base.core.Place:
    return paddle.CustomPlace("emulator", card) if _EMULATED else paddle.CUDAPlace(card)


def _current_gpu() -> paddle.base.core.Place:
    return gpu_place(int(paddle.get_device().partition(":")[2] or 0))


def prepare_current_gpu() -> None:
    """Has the kernel variants chosen, if Paddle's device is a GPU. It works in static mode too."""
    if gpu_count() and paddle.get_device() != "cpu":
        eager = (
            nullcontext() if paddle.in_dynamic_mode() else paddle.base.dygraph.guard(_current_gpu())
        )
        with eager, suppress(ValueError):  # the first op says what is wrong with the GPU
            Device.named(None)


def select_gpu(card: int) -> None:
    paddle.set_device(f"{'emulator' if _EMULATED else 'gpu'}:{card}")


def card_bytes() -> int:
    """Returns the current GPU's total memory, without creating a context on it."""
    if _EMULATED:
        return Device.named("gpu").free_memory()
    return paddle.device.cuda.get_device_properties().total_memory


def means_gpu(name: str | None) -> bool:
    """Whether a device name selects a GPU, without opening one. Raises if no GPU is usable."""
    if name == "cpu" or (name is None and not gpu_count()):
        return False
    if _EMULATED:
        return True
    if not paddle.is_compiled_with_cuda():
        raise ValueError(
            "device gpu needs paddlepaddle-gpu or paddlepaddle-dcu; this Paddle is for CPU"
        )
    if not gpu_count():
        raise ValueError("device gpu: Paddle sees no card; check the driver and *_VISIBLE_DEVICES")
    if library.NO_GPU_KERNELS:
        raise ValueError(f"{library.NO_GPU_KERNELS}. To run on the CPU instead, set device to cpu")
    return True


class Device:
    def __init__(self, place: paddle.base.core.Place) -> None:
        self.place = place
        self.handle = memory.from_numpy(np.zeros(1, np.uint8))._copy_to(place, True)
        """A tensor on this device, which identifies the device to the native library."""
        self.is_gpu: bool = library.has_runtime(self.handle)
        library.prepare_device(self.handle)  # now, while the card has room for the trials

    @classmethod
    def named(cls, name: str | None) -> "Device":
        """`name` is "cpu", "gpu" for Paddle's current card, or None for a card if there is one."""
        return cls(_current_gpu() if means_gpu(name) else paddle.CPUPlace())

    def __str__(self) -> str:
        if self.is_gpu:
            return library.describe_device(self.handle)
        return f"CPU, {library.current_isa()} kernels, {library.thread_count()} threads"

    def free_memory(self) -> int:
        if not self.is_gpu:
            return host.available_memory()
        if self.handle.place.is_gpu_place():
            # Memory in Paddle's allocator cache would count as used. Emptying that cache opens
            # every GPU, so it is done only when the cache is large, as after a model is closed.
            cuda, card = paddle.device.cuda, self.handle.place.gpu_device_id()
            if cuda.memory_reserved(card) - cuda.memory_allocated(card) > 1 << 30:
                cuda.empty_cache()
        return library.free_bytes(self.handle)

    def zeros(self, shape: tuple[int, ...], dtype: str) -> paddle.Tensor:
        """Returns a tensor of zeros. On CPU, it takes memory only as it is written."""
        if not self.is_gpu:
            return memory.reserve(shape, dtype)
        return paddle.zeros(shape, dtype, device=self.place)

    def tensor(self, array: np.ndarray) -> paddle.Tensor:
        """Puts an array on this device. After changing the array, call `refresh`."""
        shared = memory.from_numpy(np.ascontiguousarray(array))
        return shared._copy_to(self.place, True) if self.is_gpu else shared

    def tensors(self, arrays: Mapping[str, np.ndarray]) -> dict[str, paddle.Tensor]:
        """Puts small arrays on this device with one copy, which does not wait for its kernels."""
        tensors = [memory.from_numpy(np.ascontiguousarray(array)) for array in arrays.values()]
        if self.is_gpu:
            tensors = library.upload_together(self.handle, tensors)
        return dict(zip(arrays, tensors, strict=True))

    def refresh(self, tensor: paddle.Tensor, array: np.ndarray) -> None:
        """Copies `array` into `tensor` again, in place. On CPU the two already share memory."""
        if self.is_gpu:
            library.upload(tensor, array.reshape(-1).view(np.uint8))

    def synchronize(self) -> None:
        if self.is_gpu:
            library.synchronize(self.handle)


def synchronize() -> None:
    """Waits for the GPU's kernels, and raises if one of them met an index that is out of range."""
    Device.named(None).synchronize()
