"""Imports a `model_type`'s module from the zoo by name, so a new family needs no registration."""

import importlib
import pkgutil

from paddle_moe.checkpoint.quantized.methods import read_method, with_side_files
from paddle_moe.config import Config, ModelFolder
from paddle_moe.decoder.spec import DecoderSpec

_ZOO = "paddle_moe.models"


def families() -> list[str]:
    modules = pkgutil.iter_modules(importlib.import_module(_ZOO).__path__)
    return [module.name for module in modules if not module.name.startswith("_")]


def describe(config: Config) -> DecoderSpec:
    family = importlib.import_module(f"{_ZOO}.{config.choice('model_type', families())}")
    read_method(config)  # refuses unsupported quantisation methods
    return family.describe(config)


def read_config(folder: ModelFolder) -> Config:
    return with_side_files(Config.read(folder / "config.json"), folder)


def read_spec(folder: ModelFolder) -> DecoderSpec:
    return describe(read_config(folder))
