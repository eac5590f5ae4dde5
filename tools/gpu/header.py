"""csrc/kernels.h as ctypes, read from the header so that the two cannot drift apart."""

import ctypes
import re
from typing import Any

from native_build.units import SOURCES

_TEXT = re.sub(r"//.*", "", (SOURCES / "kernels.h").read_text())
_Message, _Pointer = ctypes.c_char_p, ctypes.c_void_p

# For example ENUMS["DType"]["bfloat16"]: names lose their k, their case and their underscores.
ENUMS = {
    name: {word[1:].lower(): value for value, word in enumerate(re.findall(r"\w+", body))}
    for name, body in re.findall(r"enum class (\w+) : int32_t \{(.*?)\}", _TEXT, re.S)
}
TYPES: dict[str, Any] = {
    "bool": ctypes.c_bool,
    "float": ctypes.c_float,
    "int64_t": ctypes.c_int64,
    **dict.fromkeys(ENUMS, ctypes.c_int32),
}


def _struct(name: str, fields: list[tuple[str, Any]]) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def _body(struct: str) -> str:
    return re.findall(rf"struct {struct} \{{(.*?)\}};", _TEXT, re.S)[0]


def _fields(struct: str) -> list[tuple[str, Any]]:
    declarations = re.findall(r"(?:const )?(\w+)(\*?) ([\w,\s]+);", _body(struct))
    return [
        (name, _Pointer if star else TYPES[kind])
        for kind, star, names in declarations
        for name in re.findall(r"\w+", names)
    ]


for _name in re.findall(r"struct (\w+) \{[^(}]*\};", _TEXT):  # those that hold only data
    TYPES[_name] = _struct(_name, _fields(_name))

_Kernel = _struct(
    "Kernel",
    [
        ("workspace_bytes", ctypes.CFUNCTYPE(ctypes.c_size_t, _Pointer)),
        ("run", ctypes.CFUNCTYPE(_Message, _Pointer, _Pointer, _Pointer)),
    ],
)
_RUNTIME_CALLS: dict[str, list[Any]] = {
    "open": [ctypes.c_int32],
    "describe": [_Pointer, ctypes.c_size_t],
    "synchronize": [_Pointer],
}
_Runtime = _struct(
    "DeviceRuntime",
    [
        (name, ctypes.CFUNCTYPE(_Message, *_RUNTIME_CALLS.get(name, [])))
        for name in re.findall(r"^  [\w *]+\(\*(\w+)\)", _body("DeviceRuntime"), re.M)
    ],
)
# Each kernel's name, and the struct of its arguments.
KERNELS = {
    name: TYPES[args] for args, name in re.findall(r"Kernel<(\w+)> (\w+);", _body("Backend"))
}
Backend = _struct(
    "Backend",
    [
        ("runtime", ctypes.POINTER(_Runtime)),
        ("packed_bytes", ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_int32, *[ctypes.c_int64] * 2)),
        *((name, _Kernel) for name in KERNELS),
    ],
)
