"""Finds a model's family by its `model_type`, at run time, so that the core never imports one."""

import importlib
import pkgutil
from pathlib import Path

from paddle_moe.checkpoint.config import Config
from paddle_moe.layers.spec import DecoderSpec

_ZOO = "paddle_moe.models"
# Hugging Face's name for the method, and PaddleNLP's two.
_QUANTIZATION_KEYS = ("quant_method", "weight_quantize_algo", "quant_type")


def families() -> list[str]:
    modules = pkgutil.iter_modules(importlib.import_module(_ZOO).__path__)
    return [module.name for module in modules if not module.name.startswith("_")]


def describe(config: Config) -> DecoderSpec:
    family = importlib.import_module(f"{_ZOO}.{config.choice('model_type', families())}")
    for key in _QUANTIZATION_KEYS:
        if method := config.section("quantization_config").get(key):
            raise config.refuse(
                "quantization_config",
                f"(method {method!r}) is not supported; use quant_type on the original model",
            )
    return family.describe(config)


def read_spec(folder: Path) -> DecoderSpec:
    return describe(Config.read(folder / "config.json"))
