"""How a case checks an op against its reference."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

Body = Callable[..., None]

_EPSILON = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_EXACT = {"rtol": 0.0, "atol": 0.0}
# A GPU's matrix instructions take 16-bit operands, so these ops also round intermediate values.
ROUNDS_INSIDE = (
    "attention",
    "paged_attention",
    "latent_attention",
    "expanded_attention",
    "fused_moe",
    "quantized linear",
)


class Target(Protocol):
    """A device to check. Its `ops` has the functions of paddle_moe.ops."""

    ops: Any
    is_gpu: bool

    def upload(self, array: np.ndarray, dtype: str) -> Any:
        """Copies an array to the device as `dtype`. bfloat16 values are passed as float32."""

    def download(self, tensor: Any) -> tuple[np.ndarray, str]:
        """Returns a tensor's values and the name of its type."""


class Typed(NamedTuple):
    """An array and its type on the device, which may be one that NumPy lacks, such as bfloat16."""

    values: np.ndarray
    dtype: str


def tolerances(dtype: str, rounds_inside: bool) -> dict[str, float]:
    """Allows for float32 sums and one rounding of a result near 1, or a few if `rounds_inside`."""
    inside = 4 * _EPSILON[dtype] if rounds_inside and dtype != "float32" else 0
    return {"rtol": 2e-5 + _EPSILON[dtype] / 2, "atol": 2e-5 + inside}


class Check:
    def __init__(self, target: Target, dtype: str) -> None:
        self.target, self.dtype = target, dtype
        self.rng = np.random.default_rng(0)

    def rounded(self, values: np.ndarray, dtype: str | None = None) -> Typed:
        dtype = dtype or self.dtype
        if dtype != "bfloat16":
            return Typed(values.astype(dtype), dtype)
        bits = values.astype(np.float32).view(np.uint32)
        return Typed(((bits + 0x8000) & 0xFFFF0000).view(np.float32), dtype)

    def normal(self, *shape: int, scale: float = 1.0, dtype: str | None = None) -> Typed:
        return self.rounded(self.rng.standard_normal(shape, np.float32) * np.float32(scale), dtype)

    def weight(self, *shape: int) -> Typed:
        return self.normal(*shape, scale=shape[-1] ** -0.5)

    def upload(self, value: Any) -> Any:
        if isinstance(value, Typed):
            return self.target.upload(*value)
        is_array = isinstance(value, np.ndarray)
        return self.target.upload(value, value.dtype.name) if is_array else value

    def compare(self, op: str, actual: Any, expected: Any) -> list[np.ndarray]:
        if not isinstance(expected, tuple):
            actual, expected = [actual], [expected]
        results = []
        for tensor, wanted in zip(actual, expected, strict=True):
            values, dtype = self.target.download(tensor)
            if values.shape != wanted.shape:
                raise AssertionError(f"shape {values.shape} instead of {wanted.shape}")
            limits = tolerances(dtype, op in ROUNDS_INSIDE) if dtype in _EPSILON else _EXACT
            allowed = limits["atol"] + limits["rtol"] * np.abs(wanted)
            wrong = ~(np.abs(values - wanted.astype(float)) <= allowed)
            if wrong.any():
                first = tuple(map(int, np.argwhere(wrong)[0]))
                raise AssertionError(
                    f"{wrong.sum()} of {wrong.size} values are wrong; "
                    f"at {first}, {values[first]} should be {wanted[first]}"
                )
            results.append(values)
        return results

    def __call__(self, op: Callable[..., Any], *arguments: Any, **options: Any) -> list[np.ndarray]:
        """Runs the reference `op` and the op of the same name, and returns the latter's results."""

        def apply(function: Callable[..., Any], convert: Callable[[Any], Any]) -> Any:
            return function(*map(convert, arguments), **{k: convert(v) for k, v in options.items()})

        expected = apply(op, lambda value: value.values if isinstance(value, Typed) else value)
        actual = apply(getattr(self.target.ops, op.__name__), self.upload)
        return self.compare(op.__name__, actual, expected)


class Case(NamedTuple):
    name: str
    dtype: str
    body: Body
    sizes: tuple[Any, ...]

    def run(self, target: Target) -> None:
        """Raises AssertionError if a result is wrong."""
        self.body(Check(target, self.dtype), *self.sizes)

    def __str__(self) -> str:
        return f"{self.name.format(*self.sizes)}, {self.dtype}"


_CASES: list[Case] = []


def case(
    name: str, *sizes: tuple[Any, ...], dtypes: tuple[str, ...] = tuple(_EPSILON)
) -> Callable[[Body], Body]:
    """Registers `body(check, *size)` for each of `sizes` and `dtypes`. A size also fills `name`."""

    def register(body: Body) -> Body:
        _CASES.extend(Case(name, dtype, body, size) for dtype in dtypes for size in sizes or [()])
        return body

    return register


def all_cases() -> list[Case]:
    return list(_CASES)
