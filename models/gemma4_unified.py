"""Gemma 4 12B: its text model is Gemma 4's, without per-layer embeddings or experts."""

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec
from paddle_moe.models import gemma4


def describe(config: Config) -> DecoderSpec:
    config = config.with_defaults(max_position_embeddings=262144, sliding_window=1024)
    config.require("hidden_size_per_layer_input", 0)
    config.require("enable_moe_block", False)
    return gemma4.describe(config.with_values(hidden_size_per_layer_input=0))
