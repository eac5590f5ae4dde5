"""paddle_moe.ops without Paddle: the same C++ ops, on memory that the caller provides.

A new op needs no code here: it takes the arguments of its reference, and passes them on by name.
"""

import ctypes
import inspect
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from paddle_moe.ops import reference

_Dims = ctypes.POINTER(ctypes.c_int64)
_Allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, _Dims, ctypes.c_int, ctypes.c_char_p, ctypes.c_bool)


class _RawTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dims", _Dims),
        ("rank", ctypes.c_int),
        ("dtype", ctypes.c_char_p),
    )


class PackedMatrix(NamedTuple):
    ops: "RawOps"
    data: Any
    format: str
    outputs: int
    inputs: int

    def write_rows(self, rows: Any, **arguments: Any) -> None:
        self.ops._call("pack", {"weight": rows, "packed": self, **arguments})


class Memory(Protocol):
    """Allocates contiguous tensors of the class `Tensor`, each of which has a `shape`."""

    Tensor: Any

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any: ...
    def zeros(self, shape: tuple[int, ...], dtype: str) -> Any: ...
    def address_and_dtype(self, tensor: Any) -> tuple[int, str]: ...
    def stream(self) -> int | None: ...


class RawOps:
    def __init__(self, binding: Path, backend: int, memory: Memory) -> None:
        """`binding` is a build of raw_call.cc, and `backend` is the address of a pm::Backend."""
        self._binding, self._backend, self._memory = ctypes.CDLL(str(binding)), backend, memory

    def _invoke(self, name: str, *arguments: Any) -> None:
        function = getattr(self._binding, name)
        function.restype = ctypes.c_char_p
        if error := function(ctypes.c_void_p(self._backend), *arguments):
            raise ValueError(error.decode())

    def open(self) -> str:
        """Opens the first GPU, and returns its description."""
        text = ctypes.create_string_buffer(256)
        self._invoke("raw_open", text, len(text))
        return text.value.decode()

    def list_variants(self) -> list[str]:
        """Returns the variants that this build has for the card."""
        text = ctypes.create_string_buffer(1024)
        self._invoke("raw_list_variants", text, len(text))
        return text.value.decode().replace(",", " ").split()

    def choose_variants(self, names: str) -> None:
        """`names` is "all", "none", or a list with commas."""
        self._invoke("raw_choose_variants", names.encode())

    def synchronize(self) -> None:
        self._invoke("raw_synchronize", ctypes.c_void_p(self._memory.stream()))

    def _call(self, op: str, arguments: dict[str, Any]) -> list[Any]:
        """Runs an op and returns its outputs. An argument that is None keeps its default."""
        words, tensors = [op], []
        for name, value in arguments.items():
            if isinstance(value, PackedMatrix):
                words += [f"{name}_{field}={getattr(value, field)}" for field in value._fields[2:]]
                value = value.data
            if isinstance(value, self._memory.Tensor):
                words.append(name)
                dims = (ctypes.c_int64 * len(value.shape))(*value.shape)
                address, dtype = self._memory.address_and_dtype(value)
                tensors.append(_RawTensor(address, dims, len(dims), dtype.encode()))
            elif value is not None:
                words.append(f"{name}={value}")
        outputs: list[Any] = []
        workspaces: list[Any] = []

        def allocate(dims: Any, rank: int, dtype: bytes, is_output: bool) -> int:
            array = self._memory.empty(tuple(dims[:rank]), dtype.decode())
            (outputs if is_output else workspaces).append(array)
            return self._memory.address_and_dtype(array)[0]

        self._invoke(
            "raw_call",
            ctypes.c_void_p(self._memory.stream()),
            (ctypes.c_char_p * len(words))(*map(str.encode, words)),
            len(words),
            (_RawTensor * len(tensors))(*tensors),
            _Allocate(allocate),
        )
        return outputs

    def PackedWeight(self, shape: tuple[int, ...], format: str) -> PackedMatrix:
        size, (*stack, outputs, inputs) = ctypes.c_size_t(), shape
        self._invoke("raw_packed_bytes", format.encode(), outputs, inputs, ctypes.byref(size))
        data = self._memory.zeros((math.prod(stack), size.value), "uint8")
        return PackedMatrix(self, data, format, outputs, inputs)

    def pack(self, weight: Any, quant_type: str) -> PackedMatrix:
        packed = self.PackedWeight(weight.shape, quant_type)
        packed.write_rows(weight)
        return packed

    def __getattr__(self, op: str) -> Callable[..., Any]:
        signature = inspect.signature(getattr(reference, op))

        def call(*arguments: Any, **options: Any) -> Any:
            # An option that only the op has, such as the type of its result, goes straight to it.
            shared = {name: options.pop(name) for name in signature.parameters if name in options}
            bound = signature.bind(*arguments, **shared)
            bound.apply_defaults()
            by_position = dict(zip(signature.parameters, bound.args, strict=False))
            outputs = self._call(op, by_position | bound.kwargs | options)
            return outputs[0] if len(outputs) == 1 else outputs

        return call
