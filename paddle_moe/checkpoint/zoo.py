"""Imports a `model_type`'s module from the zoo by name, so a new family needs no registration."""

import importlib
import pkgutil

from paddle_moe.checkpoint.quantized.methods import read_method, with_side_files
from paddle_moe.checkpoint.text_model import text_config
from paddle_moe.config import Config, ModelFolder
from paddle_moe.decoder.spec import DecoderSpec

_ZOO = "paddle_moe.models"


def families() -> list[str]:
    modules = pkgutil.iter_modules(importlib.import_module(_ZOO).__path__)
    return [module.name for module in modules if not module.name.startswith("_")]


def family_of(config: Config) -> str | None:
    """A model with towers and its text model, whose type ends in `_text`, are one family."""
    stem = str(text_config(config).get("model_type")).removesuffix("_text")
    return next((name for name in families() if name in (stem, f"{stem}_text")), None)


def describe(config: Config) -> DecoderSpec:
    config = text_config(config)
    name = family_of(config) or config.choice("model_type", families())
    family = importlib.import_module(f"{_ZOO}.{name}")
    read_method(config)  # refuses unsupported quantisation methods
    return family.describe(config)


def read_config(folder: ModelFolder) -> Config:
    """The config of the folder's text model."""
    return with_side_files(text_config(Config.read(folder / "config.json")), folder)


def read_spec(folder: ModelFolder) -> DecoderSpec:
    return describe(read_config(folder))
