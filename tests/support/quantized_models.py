"""Tiny checkpoints as quantisation tools save them, packed from each format's specification.

quantized, exact = write("qwen2_moe", folder, FORMATS["awq"])
"""

import re
import zlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.support import tiny_models

FP8 = ml_dtypes.float8_e4m3fn
FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
# Every matrix has whole groups of 32. Two ranks split its inputs at 64 or 128.
SIZES = {
    "hidden_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 192,
    "moe_intermediate_size": 192,
    "shared_expert_intermediate_size": 64,
    "torch_dtype": "float32",
}
_LATENT_SIZES = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "q_lora_rank": 64,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 32,
    "v_head_dim": 32,
    "index_head_dim": 32,
    "index_n_heads": 24,
}
_DELTA_NET_SIZES = {"head_dim": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 32}
_MAMBA_SIZES = {
    "head_dim": 32,
    "mamba_head_dim": 32,
    "mamba_d_head": 32,
    "moe_shared_expert_intermediate_size": 64,
    "shared_intermediate_size": 64,
}
_PROJECTION = r"(_proj|_proj_(with_mqa|qkvz?|z)|_linear|\.w[123k]|\.wq_b)(\.weight)?$"
# Projections with the same input have the same activation order.
_SAME_INPUT = r"([qkv]_proj|q_a_proj|kv_a_proj_with_mqa|gate_proj|up_proj|w1|w3)\.weight$"


class Format(NamedTuple):
    settings: dict
    """The `quantization_config`."""
    pack: Callable
    """From a weight's name and values to its stored tensors, and the values that they stand for."""


def _words(codes, bits, axis=-1):
    """Packs codes along an axis into int32, low bits first."""
    codes, count = np.moveaxis(codes, axis, -1).astype(np.uint32), 32 // bits
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % count)])
    words = sum(codes[..., place::count] << np.uint32(bits * place) for place in range(count))
    return np.moveaxis(words, -1, axis).view(np.int32)


def _pairs(codes):
    return (codes[..., ::2] | codes[..., 1::2] << 4).astype(np.uint8)


def column_groups(name, inputs, group, act_order):
    groups = np.arange(inputs, dtype=np.int32) // (group if group > 0 else inputs)
    seed = zlib.crc32(re.sub(_SAME_INPUT, "", name).encode())
    return np.random.RandomState(seed).permutation(groups) if act_order else groups


def _largest(values, groups):
    return np.stack([np.abs(values[..., groups == g]).max(-1) for g in np.unique(groups)], -1)


def round_to_integers(values, groups, bits, symmetric, dtype):
    """Unsigned codes, zero points and scales, and the values that they stand for."""
    top = (1 << bits) - 1
    scales = (2 * _largest(values, groups) / top).astype(dtype)
    zeros = np.full(scales.shape, 1 << bits - 1)
    if not symmetric:
        zeros = np.random.RandomState(values.size).randint(top + 1, size=scales.shape)
    steps = scales.astype(np.float32)[..., groups]
    codes = np.clip(np.rint(values / steps) + zeros[..., groups], 0, top).astype(int)
    return codes, zeros, scales, steps * (codes - zeros[..., groups]).astype(np.float32)


def _round_to_fp4(values, steps):
    codes = np.abs((values / steps)[..., None] - FP4_VALUES).argmin(-1)
    return codes, FP4_VALUES[codes] * steps


def _round_to_mxfp4(values):
    groups = np.arange(values.shape[-1]) // 32
    exponents = np.floor(np.log2(_largest(values, groups))) - 2
    codes, exact = _round_to_fp4(values, np.exp2(exponents)[..., groups])
    return _pairs(codes), (exponents + 127).astype(np.uint8), exact


def _round_to_nvfp4(values):
    groups = np.arange(values.shape[-1]) // 16
    factor = np.abs(values).max((-2, -1), keepdims=True) / np.float32(6 * 448)
    scales = (_largest(values, groups) / 6 / factor).astype(FP8)
    codes, exact = _round_to_fp4(values, scales.astype(np.float32)[..., groups] * factor)
    return _pairs(codes), scales, factor[..., 0, 0], exact


def _round_to_fp8(values, block, dtype):
    """A side of None covers the matrix."""
    rows, columns = (
        np.arange(n) // (side or n) for n, side in zip(values.shape[-2:], block, strict=True)
    )
    scales = (_largest(_largest(values, columns).swapaxes(-1, -2), rows) / 440).astype(dtype)
    steps = scales.astype(np.float32).swapaxes(-1, -2)[..., rows, :][..., columns]
    codes = (values / steps).astype(FP8)
    return codes, scales.swapaxes(-1, -2), codes.astype(np.float32) * steps


def _beside(name, **tensors):
    """Tensors of the module that has the weight `name`."""
    return {name.removesuffix("weight") + key: value for key, value in tensors.items()}


def gptq(bits=4, group=64, *, version=1, act_order=False, symmetric=False):
    def pack(name, values):
        groups = column_groups(name, values.shape[-1], group, act_order)
        codes, zeros, scales, exact = round_to_integers(values, groups, bits, symmetric, "float16")
        qzeros = _words(zeros.swapaxes(-1, -2), bits)
        if version == 1:
            qzeros = qzeros - _words(np.ones(32 // bits), bits)
        qweight, scales = _words(codes, bits).swapaxes(-1, -2), scales.swapaxes(-1, -2)
        return _beside(name, qweight=qweight, qzeros=qzeros, scales=scales, g_idx=groups), exact

    settings = {"bits": bits, "group_size": group, "desc_act": act_order, "sym": symmetric}
    layout = "gptq" if version == 1 else "gptq_v2"
    return Format(settings | {"quant_method": "gptq", "checkpoint_format": layout}, pack)


def awq(group=64):
    def interleave(codes):
        order = np.arange(codes.shape[-2]).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
        return _words(codes.swapaxes(-1, -2)[..., order], 4)

    def pack(name, values):
        groups = column_groups(name, values.shape[-1], group, False)
        codes, zeros, scales, exact = round_to_integers(values, groups, 4, False, "float16")
        parts = {"qweight": interleave(codes), "qzeros": interleave(zeros)}
        return _beside(name, scales=scales.swapaxes(-1, -2), **parts), exact

    settings = {"bits": 4, "group_size": group, "version": "gemm", "zero_point": True}
    return Format(settings | {"quant_method": "awq"}, pack)


def compressed(layout, pack, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    settings = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
    return Format(settings | {"quantization_status": "compressed", "ignore": ["lm_head"]}, pack)


def compressed_integers(bits, group, *, symmetric=True, act_order=False, packed=True):
    def pack(name, values):
        groups = column_groups(name, values.shape[-1], group, act_order)
        codes, zeros, scales, exact = round_to_integers(values, groups, bits, symmetric, "bfloat16")
        parts = {"_scale": scales} | ({"_g_idx": groups} if act_order else {})
        if packed:
            parts |= {"_packed": _words(codes, bits), "_shape": np.array(values.shape)}
            zeros = _words(zeros, bits, axis=-2)
        else:
            parts[""], zeros = ((a - (1 << bits - 1)).astype(np.int8) for a in (codes, zeros))
        parts |= {} if symmetric else {"_zero_point": zeros}
        return {name + ending: part for ending, part in parts.items()}, exact

    weights = {"type": "int", "num_bits": bits, "symmetric": symmetric, "strategy": "channel"}
    weights |= {"strategy": "group", "group_size": group} if group > 0 else {}
    weights["actorder"] = "group" if act_order else None
    return compressed("pack-quantized" if packed else "int-quantized", pack, **weights)


def _pack_fp8(name, values, block=(None, None), dtype="float32", ending="_scale"):
    codes, scales, exact = _round_to_fp8(values, block, dtype)
    if block == (None, None):
        scales = scales[..., 0, 0]
    return {
        name: codes,
        name + ending: scales,
        f"{name.removesuffix('.weight')}.input_scale": scales,
    }, exact


def compressed_fp8(strategy, block):
    weights = {"block_structure": list(block)} if strategy == "block" else {}
    pack = partial(_pack_fp8, block=block, dtype="bfloat16")
    return compressed(
        "float-quantized", pack, type="float", num_bits=8, strategy=strategy, **weights
    )


def _pack_compressed_nvfp4(name, values):
    codes, scales, factor, exact = _round_to_nvfp4(values)
    divisor = np.atleast_1d(1 / factor)
    parts = {f"{name}_packed": codes, f"{name}_scale": scales, f"{name}_global_scale": divisor}
    return parts | _beside(name, input_global_scale=divisor), exact


def _pack_compressed_mxfp4(name, values):
    codes, exponents, exact = _round_to_mxfp4(values)
    return {f"{name}_packed": codes, f"{name}_scale": exponents}, exact


def _pack_mxfp4(name, values):
    codes, exponents, exact = _round_to_mxfp4(values)
    blocks = codes.reshape(*exponents.shape, 16)
    return {f"{name}_blocks": blocks, f"{name}_scales": exponents}, exact


def _pack_modelopt_nvfp4(name, values):
    codes, scales, factor, exact = _round_to_nvfp4(values)
    return {name: codes, f"{name}_scale": scales, f"{name}_scale_2": factor}, exact


def _pack_modelopt_fp8_by_row(name, values):
    codes, scales, exact = _round_to_fp8(values, (1, None), "float32")
    return {name: codes, f"{name}_scale": scales[..., 0]}, exact


def mixed(settings, attention, others):
    def pack(name, values):
        return (attention if "self_attn" in name else others).pack(name, values)

    return Format(settings, pack)


def compressed_groups(attention, others):
    groups = {
        f"group_{index}": part.settings["config_groups"]["group_0"]
        | {"format": part.settings["format"]}
        for index, part in enumerate((attention, others))
    }
    settings = others.settings | {"format": "mixed-precision", "config_groups": groups}
    return mixed(settings, attention, others)


_FP4 = {"type": "float", "num_bits": 4}
FORMATS = {
    "gptq": gptq(),
    "gptq_symmetric": gptq(group=32, symmetric=True),
    "gptq_act_order": gptq(act_order=True),
    "gptq_partial_group": gptq(group=128, version=2),
    "gptq_8_bits": gptq(8, 32, version=2, act_order=True),
    "gptq_by_row": gptq(8, -1),
    "awq": awq(),
    "awq_by_96": awq(96),
    "w4a16": compressed_integers(4, 32),
    "w4a16_act_order": compressed_integers(4, 64, symmetric=False, act_order=True),
    "w8a16": compressed_integers(8, -1, symmetric=False),
    "w8a8": compressed_integers(8, -1, packed=False),
    "w8a8_zero_points": compressed_integers(8, -1, symmetric=False, packed=False),
    "compressed_fp8_tensor": compressed_fp8("tensor", (None, None)),
    "compressed_fp8_channel": compressed_fp8("channel", (1, None)),
    "compressed_fp8_block": compressed_fp8("block", (128, 128)),
    "compressed_nvfp4": compressed(
        "nvfp4-pack-quantized",
        _pack_compressed_nvfp4,
        **_FP4,
        strategy="tensor_group",
        group_size=16,
    ),
    "compressed_mxfp4": compressed(
        "mxfp4-pack-quantized", _pack_compressed_mxfp4, **_FP4, strategy="group", group_size=32
    ),
    "fp8_tensor": Format({"quant_method": "fp8", "activation_scheme": "static"}, _pack_fp8),
    "fp8_block": Format(
        {"quant_method": "fp8", "weight_block_size": [64, 64]},
        partial(_pack_fp8, block=(64, 64), ending="_scale_inv"),
    ),
    "mxfp4": Format({"quant_method": "mxfp4"}, _pack_mxfp4),
    "modelopt_fp8": Format({"quant_method": "modelopt", "quant_algo": "FP8"}, _pack_fp8),
    "modelopt_nvfp4": Format({"quant_algo": "NVFP4", "group_size": 16}, _pack_modelopt_nvfp4),
}
_DYNAMIC = {r"+:.*self_attn.*": {"bits": 8, "group_size": 32}, r"-:.*0\.mlp\.down_proj": {}}
_LAYERS = {"a": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, "b": {"quant_algo": "W4A16_NVFP4"}}
FORMATS |= {
    "modelopt_mixed": mixed(
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": _LAYERS},
        Format({}, _pack_modelopt_fp8_by_row),
        FORMATS["modelopt_nvfp4"],
    ),
    "gptq_dynamic": mixed(gptq().settings | {"dynamic": _DYNAMIC}, gptq(8, 32), gptq()),
    "integer_groups": compressed_groups(FORMATS["w8a16"], FORMATS["w4a16"]),
    "float_groups": compressed_groups(FORMATS["compressed_fp8_block"], FORMATS["compressed_nvfp4"]),
}


def sizes(name):
    if "linear_key_head_dim" in tiny_models.CONFIGS[name]:
        return SIZES | _DELTA_NET_SIZES
    if name.startswith(("nemotron_h", "granitemoehybrid")):
        return SIZES | _MAMBA_SIZES
    if name.startswith("gemma"):
        return SIZES | {"head_dim": 32} | ({"global_head_dim": 64} if name == "gemma4" else {})
    if name == "phi3":  # its LongRoPE factors fit only its own heads
        return SIZES | {"rope_scaling": None}
    return SIZES | (_LATENT_SIZES if "kv_lora_rank" in tiny_models.CONFIGS[name] else {})


def tensors(name, format, modules=_PROJECTION):
    """A model's stored tensors, and its weights in float32. Those that match `modules` are
    quantised, except the first layer's o_proj."""
    stored, exact = {}, {}
    for weight, values in tiny_models.weights(name, sizes(name)).items():
        parts = {weight: values}
        values = values.astype(np.float32)
        if re.search(modules, weight) and ".0.self_attn.o_proj" not in weight:
            parts, values = format.pack(weight, values)
        stored |= {part: np.array(array, order="C") for part, array in parts.items()}
        exact[weight] = np.array(values, order="C")
    return stored, exact


def save(name, folder, stored, settings=None):
    config = sizes(name) | ({"quantization_config": settings} if settings else {})
    return tiny_models.write(name, folder, config=config, tensors=stored, shards=2)


def write(name, folder, format, modules=_PROJECTION):
    """The quantised folder, and one with the same values in float32."""
    stored, exact = tensors(name, format, modules)
    return save(name, folder / "quantized", stored, format.settings), save(
        name, folder / "exact", exact
    )
