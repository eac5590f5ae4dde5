"""Finds a checkpoint's quantisation method, and joins its tensors into quantised weights."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from paddle_moe.checkpoint.quantized import awq, compressed_tensors, fp8, gptq, modelopt, mxfp4
from paddle_moe.checkpoint.quantized.exclusions import read_exclusions
from paddle_moe.checkpoint.quantized.parts import FLOATS, Method, refuse
from paddle_moe.checkpoint.stored import StoredTensor
from paddle_moe.config import Config, ModelFolder
from paddle_moe.formats import EXPORT_METHOD

__all__ = [
    "SIDE_FILES",
    "Method",
    "is_zero_bias",
    "join_quantized",
    "read_method",
    "with_side_files",
]

_SECTION = "quantization_config"
_ADAPTERS: dict[str, Callable[[Config], Method | None]] = {
    "gptq": gptq.read,
    "awq": awq.read,
    "compressed-tensors": compressed_tensors.read,
    "fp8": fp8.read,
    "mxfp4": mxfp4.read,
    "modelopt": modelopt.read,
}
SIDE_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
"""Where ModelOpt, AutoGPTQ and AutoAWQ keep settings that config.json may lack."""

_OTHER_METHOD_KEYS = (
    "quant_method",  # Hugging Face
    "weight_quantize_algo",  # PaddleNLP
    "quant_type",
    "quantization",  # FastDeploy
    "dense_quant_type",
    "moe_quant_type",
    "bits",  # MLX
    "load_in_8bit",  # bitsandbytes
    "load_in_4bit",
)
# These say how to round activations and the KV cache, which we compute more exactly.
_ACTIVATION_SCALES = (
    "input_scale",
    "input_zero_point",
    "input_global_scale",
    "activation_scale",
    "output_scale",
    "output_zero_point",
    ".kv_scale",
    ".prob_scale",
    *(f".{part}_{kind}" for part in "qkv" for kind in ("scale", "zero_point")),
    ".k_proj.k_bias",
    ".v_proj.v_bias",
)


def _method_name(settings: Config) -> Any:
    """The `quant_method`, which ModelOpt may leave out."""
    is_modelopt = "quant_algo" in settings or isinstance(settings.get("quantization"), dict)
    return settings.get("quant_method", "modelopt" if is_modelopt else None)


def with_side_files(config: Config, folder: ModelFolder) -> Config:
    """Completes the config's `quantization_config` from a side file of the same method."""
    settings = config.section(_SECTION)
    for name in SIDE_FILES:
        side = Config.read(folder / name, optional=True)
        implied = "awq" if "w_bit" in side else "gptq" if "bits" in side else None
        method = _method_name(side) or implied
        if method and _method_name(settings) in (None, method):
            merged = side.given | dict(settings.items()) | {"quant_method": method}
            return Config(config.given | {_SECTION: merged}, f"{config.origin} with {name}")
    return config


def _sections(config: Config) -> dict[str, Config]:
    older = [k for k in ("compression_config", "quantization") if isinstance(config.get(k), dict)]
    return {key: config.section(key) for key in (_SECTION, *older)}


def read_method(config: Config) -> Method | None:
    """The method, or None if no weights need one. What is not supported is refused."""
    for key, settings in _sections(config).items():
        name = _method_name(settings)
        if name == EXPORT_METHOD:
            return None
        if isinstance(name, str) and name.lower() in _ADAPTERS:
            method = _ADAPTERS[name.lower()](settings)
            return method and replace(method, is_excluded=read_exclusions(settings))
        if settings.get("is_quantized") is False:  # FastDeploy would quantise floats as they load
            continue
        for other in filter(settings.get, _OTHER_METHOD_KEYS):
            raise config.refuse(
                key,
                f"({other} {settings.get(other)!r}) is not supported (supported: "
                f"{', '.join(_ADAPTERS)}); use quant_type on the original model",
            )
    config.require("is_quantized", False)
    return None


def join_quantized(tensors: dict[str, StoredTensor], config: Config) -> dict[str, StoredTensor]:
    """The tensors in file order, each of them floating-point or with an encoding."""
    if any(map(_method_name, _sections(config).values())):
        tensors = {n: t for n, t in tensors.items() if not n.endswith(_ACTIVATION_SCALES)}
    if method := read_method(config):
        tensors = method.attach(tensors)
    for tensor in tensors.values():
        if not tensor.encoding and tensor.dtype not in FLOATS:
            raise refuse(
                tensor, f"is {tensor.dtype}, but config.json has no {_SECTION} that explains it"
            )
    return tensors


def is_zero_bias(tensor: StoredTensor) -> bool:
    """Whether this is one of the biases that AutoGPTQ saved for layers which have none."""
    return tensor.name.endswith(".bias") and tensor.nbytes > 0 and not tensor.read().any()
