"""Imports a `model_type`'s module from the zoo by name, so a new family needs no registration."""

import importlib
import pkgutil

from paddle_moe.checkpoint.quantized.fp8 import fp8_block, refuse_modelopt
from paddle_moe.config import Config, ModelFolder
from paddle_moe.decoder.spec import DecoderSpec

_ZOO = "paddle_moe.models"


def families() -> list[str]:
    modules = pkgutil.iter_modules(importlib.import_module(_ZOO).__path__)
    return [module.name for module in modules if not module.name.startswith("_")]


def describe(config: Config) -> DecoderSpec:
    family = importlib.import_module(f"{_ZOO}.{config.choice('model_type', families())}")
    fp8_block(config)  # refuses unsupported quantisation methods
    return family.describe(config)


def read_config(folder: ModelFolder) -> Config:
    refuse_modelopt(folder)
    return Config.read(folder / "config.json")


def read_spec(folder: ModelFolder) -> DecoderSpec:
    return describe(read_config(folder))
