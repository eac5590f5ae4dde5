"""Quantised formats as their own libraries pack and decode them, for tools/make_expectations.py.

It needs compressed-tensors, gptqmodel and nvidia-modelopt. auto-gptq and autoawq need only be on
the path, without their dependencies.
"""

import importlib
import importlib.util
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from tests.support.quantized_models import Format, column_groups, round_to_integers

Packed = tuple[dict[str, Any], Any]


def _import_alone(name: str, *packages: str) -> ModuleType:
    """Skips the packages' `__init__`, which would need an old transformers."""
    for package in packages:
        if package not in sys.modules and (spec := importlib.util.find_spec(package)):
            sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(name)


def _linear(weight: Any) -> Any:
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = weight
    return layer


def _rounded(
    name: str, values: np.ndarray, bits: int, group: int, act_order: bool, symmetric: bool = False
) -> tuple[Any, Any, Any, Any]:
    """A layer, scales, zero points and groups, as calibration would hand them to a packer."""
    groups = column_groups(name, values.shape[-1], group, act_order)
    _, zeros, scales, exact = round_to_integers(values, groups, bits, symmetric, "float16")
    scales, zeros = (torch.tensor(table, dtype=torch.float32) for table in (scales, zeros))
    return _linear(torch.tensor(exact)), scales, zeros, torch.tensor(groups)


def _of_module(name: str, state: dict[str, Any]) -> dict[str, Any]:
    return {name.removesuffix("weight") + key: tensor.clone() for key, tensor in state.items()}


def auto_gptq(bits: int, group: int, act_order: bool) -> Format:
    module = _import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda", "auto_gptq")

    def pack(name: str, values: np.ndarray) -> Packed:
        # AutoGPTQ cannot store a zero point of 0, so these weights are symmetric.
        layer = module.QuantLinear(bits, group, *values.shape[::-1], False)
        layer.pack(*_rounded(name, values, bits, group, act_order, symmetric=True))
        stored = _of_module(name, layer.half().state_dict())
        return stored, layer.float()(torch.eye(values.shape[1])).T

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": act_order}
    return Format(settings, pack)


def gptqmodel(bits: int, group: int, act_order: bool, version: int) -> Format:
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils import model

    layout = "gptq" if version == 1 else "gptq_v2"
    config = QuantizeConfig(
        bits=bits, group_size=group, desc_act=act_order, sym=False, format=layout
    )

    def pack(name: str, values: np.ndarray) -> Packed:
        layer = TorchLinear(bits, group, False, act_order, *values.shape[::-1])
        layer.pack_original(*_rounded(name, values, bits, group, act_order))
        if version == 1:
            model.convert_gptq_v2_to_v1_format_module(layer, config)
        stored = _of_module(name, layer.state_dict())
        if version == 1:
            model.convert_gptq_v1_to_v2_format_module(layer, bits, torch.int32)
        layer.scales = layer.scales.float()
        return stored, layer.dequantize_weight().T

    return Format(config.to_dict() | {"meta": None}, pack)  # `meta` has temporary paths


def auto_awq(group: int) -> Format:
    module = _import_alone("awq.modules.linear.gemm", "awq", "awq.modules.linear")

    def pack(name: str, values: np.ndarray) -> Packed:
        linear, scales, zeros, _ = _rounded(name, values, 4, group, False)
        layer = module.WQLinear_GEMM.from_linear(linear, 4, group, scales=scales.T, zeros=zeros.T)
        decoded = module.dequantize_gemm(
            layer.qweight, layer.qzeros, layer.scales.float(), 4, group
        )
        return _of_module(name, layer.state_dict()), decoded.T

    return Format({"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}, pack)


def compressed_tensors(preset: str, **changes: Any) -> Format:
    from compressed_tensors import quantization
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = weights = quantization.QuantizationArgs(
        **scheme.weights.model_dump() | changes
    )
    layout = infer_module_format(torch.nn.Linear, scheme).value
    compressor = BaseCompressor.get_value_from_registry(layout)

    def pack(name: str, values: np.ndarray) -> Packed:
        weight, (outputs, inputs) = torch.tensor(values), values.shape
        rows, columns = weights.block_structure or (1, weights.group_size or inputs)
        if weights.strategy == "tensor":
            low, high = weight.min(), weight.max()
        else:
            tiles = weight.reshape(outputs // rows, rows, inputs // columns, columns)
            low, high = tiles.amin((1, 3)), tiles.amax((1, 3))
        state, divisor = {"weight": weight}, None
        if weights.strategy == "tensor_group":
            state["weight_global_scale"] = divisor = generate_gparam(weight.min(), weight.max())
        scales, zeros = calculate_qparams(low, high, weights, divisor)
        stored = compressor.compress(
            state | {"weight_scale": scales, "weight_zero_point": zeros}, scheme
        )
        decoded = compressor.decompress(stored, scheme)["weight"]
        if divisor is not None:  # `decompress` rounds NVFP4's values to bfloat16
            codes = unpack_fp4_from_uint8(stored["weight_packed"], outputs, inputs, torch.float32)
            decoded = dequantize(
                codes, stored["weight_scale"].float(), args=weights, global_scale=divisor
            )
        return _of_module(name, stored), decoded

    config = quantization.QuantizationConfig(
        config_groups={"group_0": scheme}, format=layout, quantization_status="compressed"
    )
    return Format(config.model_dump(mode="json"), pack)


def transformers_fp8(**options: Any) -> Format:
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(**options))

    def pack(name: str, values: np.ndarray) -> Packed:
        stored = Fp8Quantize(quantizer)._quantize_one(name, torch.tensor(values))
        return stored, Fp8Dequantize(quantizer)._dequantize_one(*stored.values(), torch.float32)

    return Format(quantizer.quantization_config.to_dict(), pack)


def mxfp4() -> Format:
    """transformers packs it only on a GPU, so ModelOpt packs and transformers decodes."""
    from modelopt.torch.quantization.qtensor import MXFP4QTensor
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def pack(name: str, values: np.ndarray) -> Packed:
        codes, scales = MXFP4QTensor.quantize(torch.tensor(values), 32)
        blocks = codes._quantized_data.reshape(*values.shape[:-1], -1, 16)
        scales = scales.reshape(blocks.shape[:-1])
        stack = blocks.reshape(-1, *blocks.shape[-3:]), scales.reshape(-1, *scales.shape[-2:])
        decoded = convert_moe_packed_tensors(*stack, dtype=torch.float32).mT.reshape(values.shape)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, decoded

    return Format({"quant_method": "mxfp4"}, pack)


def modelopt(algorithm: str) -> Format:
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    def pack(name: str, values: np.ndarray) -> Packed:
        if algorithm == "FP8":
            codes, scale = FP8QTensor.quantize(torch.tensor(values))
            stored, decoded = {}, codes.dequantize(scale=scale)
        else:
            codes, scale, factor = NVFP4QTensor.quantize(torch.tensor(values), 16)
            stored = {f"{name}_scale_2": factor}
            decoded = codes.dequantize(scale=scale, double_scale=factor, block_sizes={-1: 16})
        return stored | {name: codes._quantized_data, f"{name}_scale": scale}, decoded

    return Format({"quant_method": "modelopt", "quant_algo": algorithm}, pack)


def formats() -> dict[str, Format]:
    """Their packers return torch tensors."""
    return {
        "auto_gptq_4_bits": auto_gptq(4, 32, act_order=True),
        "auto_gptq_8_bits": auto_gptq(8, -1, act_order=False),
        "gptqmodel_version_1": gptqmodel(4, 32, act_order=True, version=1),
        "gptqmodel_version_2": gptqmodel(8, 32, act_order=False, version=2),
        "auto_awq": auto_awq(32),
        "w4a16": compressed_tensors("W4A16", group_size=32),
        "w4a16_zero_points": compressed_tensors("W4A16_ASYM", group_size=32),
        "w8a16": compressed_tensors("W8A16", strategy="channel", group_size=None, symmetric=False),
        "w8a8": compressed_tensors("W8A8"),
        "compressed_fp8_tensor": compressed_tensors("FP8"),
        "compressed_fp8_channel": compressed_tensors("FP8_DYNAMIC"),
        "compressed_fp8_block": compressed_tensors("FP8_BLOCK", block_structure=[4, 32]),
        "compressed_mxfp8": compressed_tensors("MXFP8"),
        "compressed_nvfp4": compressed_tensors("NVFP4"),
        "compressed_mxfp4": compressed_tensors("MXFP4"),
        "fp8_tensor": transformers_fp8(weight_block_size=None),
        "fp8_block": transformers_fp8(weight_block_size=(4, 32)),
        "fp8_block_e8m0": transformers_fp8(weight_block_size=(4, 32), scale_fmt="ue8m0"),
        "mxfp4": mxfp4(),
        "modelopt_fp8": modelopt("FP8"),
        "modelopt_nvfp4": modelopt("NVFP4"),
    }
