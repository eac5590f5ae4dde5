"""`quant_method: "mxfp4"`: `_blocks` of 32 FP4 codes, and their `_scales`."""

from functools import partial

from paddle_moe.checkpoint.quantized.parts import Method, Parts, stem_before
from paddle_moe.checkpoint.quantized.scaled import MXFP4, MXFP4_GROUP, join_mxfp4
from paddle_moe.checkpoint.stored import StoredTensor
from paddle_moe.config import Config


def _join(parts: Parts) -> StoredTensor:
    *leading, blocks, _ = parts.codes_shape("uint8", axes=3)
    parts.codes.expect_shape((*leading, blocks, MXFP4_GROUP // 2))
    return join_mxfp4(parts, (*leading, blocks * MXFP4_GROUP), "_scales")


def read(_: Config) -> Method:
    return Method(MXFP4, partial(stem_before, "_blocks"), _join, only_experts=True)
