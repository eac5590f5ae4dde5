"""ggml's block types that `QuantizedRows` holds exactly: one table row and one unpacker each."""

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from paddle_moe.ops.quantized_rows import Encoding, QuantizedRows

# The arrays of `QuantizedRows` by name, in any shape that keeps the order of their elements.
_Arrays = dict[str, np.ndarray]
# MXFP4's powers of two, halved because the levels are doubled. The last exponent means NaN.
_HALVED_POWERS = np.append(np.exp2(np.arange(255) - 128.0), np.nan).astype(ml_dtypes.bfloat16)


def _fields(packed: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Unpacks fields of `bits` bits to bytes. In each `run` of bytes, the lowest fields of all
    come first, then the next higher ones, and so on."""
    data, whole_run = np.ascontiguousarray(packed).reshape(-1), f"V{run}"
    # NumPy is slow over short rows, so the arithmetic is flat and a run is copied as one element.
    words = data.view(np.uint32)
    mask = np.uint32(0x01010101 * ((1 << bits) - 1))
    out = np.empty((data.size // run, 8 // bits), whole_run)
    for index in range(8 // bits):
        out[:, index] = (words >> np.uint32(bits * index) & mask).view(whole_run)
    return out.view(np.uint8).reshape(len(packed), -1)


def _joined(low: np.ndarray, high: np.ndarray, low_bits: int) -> np.ndarray:
    return low | high * np.uint8(1 << low_bits)


def _centred(six_bits: np.ndarray) -> np.ndarray:
    return six_bits.view(np.int8) - np.int8(32)


def _q8_0(blocks: np.ndarray) -> _Arrays:
    return {"codes": np.ascontiguousarray(blocks["low"]) ^ np.uint8(0x80)}


def _q4_0(blocks: np.ndarray) -> _Arrays:
    return {"codes": _fields(blocks["low"], 4, 16)}


def _q5_0(blocks: np.ndarray) -> _Arrays:
    high = np.unpackbits(blocks["high"].ravel(), bitorder="little").reshape(-1, 32)
    return {"codes": _joined(_fields(blocks["low"], 4, 16), high, 4)}


def _added_minimum(blocks: np.ndarray) -> _Arrays:
    return {"minimums": -blocks["minimum"], "minimum_multipliers": np.ones(len(blocks), np.int8)}


def _q4_1(blocks: np.ndarray) -> _Arrays:
    return _q4_0(blocks) | _added_minimum(blocks)


def _q5_1(blocks: np.ndarray) -> _Arrays:
    return _q5_0(blocks) | _added_minimum(blocks)


def _q2_k(blocks: np.ndarray) -> _Arrays:
    multipliers = _fields(blocks["multipliers"], 4, 16).view(np.int8)
    return {
        "codes": _fields(blocks["low"], 2, 32),
        "multipliers": multipliers[:, :16],
        "minimums": blocks["minimum"],
        "minimum_multipliers": multipliers[:, 16:],
    }


def _q3_k(blocks: np.ndarray) -> _Arrays:
    low, high = _fields(blocks["multipliers"], 4, 8), _fields(blocks["multipliers_high"], 2, 4)
    return {
        "codes": _joined(_fields(blocks["low"], 2, 32), _fields(blocks["high"], 1, 32), 2),
        "multipliers": _centred(_joined(low, high, 4)),
    }


def _q4_k(blocks: np.ndarray) -> _Arrays:
    # The first four groups have six bits of a byte each. The last four have the top two bits of
    # those bytes, above a nibble of the last four bytes. A word holds four groups.
    first, first_minimums, nibbles = np.ascontiguousarray(blocks["multipliers"]).view(np.uint32).T

    def six_bits(whole: np.ndarray, low: np.ndarray) -> np.ndarray:
        words = whole & 0x3F3F3F3F, low & 0x0F0F0F0F | whole >> 2 & 0x30303030
        return np.stack(words, axis=1).view(np.int8)

    return {
        "codes": _fields(blocks["low"], 4, 32),
        "multipliers": six_bits(first, nibbles),
        "minimums": blocks["minimum"],
        "minimum_multipliers": six_bits(first_minimums, nibbles >> 4),
    }


def _q5_k(blocks: np.ndarray) -> _Arrays:
    arrays = _q4_k(blocks)
    return arrays | {"codes": _joined(arrays["codes"], _fields(blocks["high"], 1, 32), 4)}


def _q6_k(blocks: np.ndarray) -> _Arrays:
    return {
        "codes": _joined(_fields(blocks["low"], 4, 64), _fields(blocks["high"], 2, 32), 4),
        "multipliers": blocks["multipliers"].view(np.int8),
    }


def _iq4_xs(blocks: np.ndarray) -> _Arrays:
    high = blocks["multipliers_high"][:, :, None] >> np.arange(0, 8, 2, dtype=np.uint8) & 3
    multipliers = _joined(_fields(blocks["multipliers"], 4, 1), high.reshape(-1, 8), 4)
    return _q4_0(blocks) | {"multipliers": _centred(multipliers)}


def _mxfp4(blocks: np.ndarray) -> _Arrays:
    return _q4_0(blocks) | {"scales": _HALVED_POWERS[blocks["exponent"]]}


def _nvfp4(blocks: np.ndarray) -> _Arrays:
    return {
        "codes": _fields(blocks["low"], 4, 8),
        "scales": np.full(len(blocks), 0.5, np.float32),
        "multipliers": (blocks["multipliers"] & 0x7F).view(ml_dtypes.float8_e4m3fn),
    }


@dataclass(frozen=True)
class BlockType:
    encoding: Encoding
    layout: np.dtype
    unpack: Callable[[np.ndarray], _Arrays]

    def rows(self, data: np.ndarray) -> QuantizedRows:
        """`data` is uint8 [rows, bytes]."""
        blocks = data.reshape(-1).view(self.layout)
        arrays = self.unpack(blocks)
        if "scales" not in arrays:
            arrays["scales"] = blocks["scale"]
        by_row = {
            name: np.ascontiguousarray(array).reshape(len(data), -1)
            for name, array in arrays.items()
        }
        return QuantizedRows(self.encoding, **by_row)


def _layout(**sizes: int) -> np.dtype:
    """A block's fields in order, with their bytes. `low` and `high` are the codes' bits."""
    floats = ("scale", "minimum")
    return np.dtype(
        [(name, "<f2") if name in floats else (name, "u1", (size,)) for name, size in sizes.items()]
    )


BLOCK_TYPES = {
    "Q8_0": BlockType(Encoding(range(-128, 128), 32, "float16"), _layout(scale=2, low=32), _q8_0),
    "Q4_0": BlockType(Encoding(range(-8, 8), 32, "float16"), _layout(scale=2, low=16), _q4_0),
    "Q5_0": BlockType(
        Encoding(range(-16, 16), 32, "float16"), _layout(scale=2, high=4, low=16), _q5_0
    ),
    "Q4_1": BlockType(
        Encoding(range(16), 32, "float16", offsets="minimums"),
        _layout(scale=2, minimum=2, low=16),
        _q4_1,
    ),
    "Q5_1": BlockType(
        Encoding(range(32), 32, "float16", offsets="minimums"),
        _layout(scale=2, minimum=2, high=4, low=16),
        _q5_1,
    ),
    "Q2_K": BlockType(
        Encoding(range(4), 16, "float16", 16, "int8", "minimums"),
        _layout(multipliers=16, low=64, scale=2, minimum=2),
        _q2_k,
    ),
    "Q3_K": BlockType(
        Encoding(range(-4, 4), 16, "float16", 16, "int8"),
        _layout(high=32, low=64, multipliers=8, multipliers_high=4, scale=2),
        _q3_k,
    ),
    "Q4_K": BlockType(
        Encoding(range(16), 32, "float16", 8, "int8", "minimums"),
        _layout(scale=2, minimum=2, multipliers=12, low=128),
        _q4_k,
    ),
    "Q5_K": BlockType(
        Encoding(range(32), 32, "float16", 8, "int8", "minimums"),
        _layout(scale=2, minimum=2, multipliers=12, high=32, low=128),
        _q5_k,
    ),
    "Q6_K": BlockType(
        Encoding(range(-32, 32), 16, "float16", 16, "int8"),
        _layout(low=128, high=64, multipliers=16, scale=2),
        _q6_k,
    ),
    "IQ4_NL": BlockType(Encoding("iq4_nl", 32, "float16"), _layout(scale=2, low=16), _q4_0),
    "IQ4_XS": BlockType(
        Encoding("iq4_nl", 32, "float16", 8, "int8"),
        _layout(scale=2, multipliers_high=2, multipliers=4, low=128),
        _iq4_xs,
    ),
    "MXFP4": BlockType(Encoding("e2m1", 32, "bfloat16"), _layout(exponent=1, low=16), _mxfp4),
    "NVFP4": BlockType(
        Encoding("e2m1", 16, "float32", 4, "e4m3"), _layout(multipliers=4, low=32), _nvfp4
    ),
}
