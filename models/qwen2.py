"""Qwen 1.5, 2 and 2.5: Llama with a QKV bias, and an optional sliding window in later layers."""

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec
from paddle_moe.models._common import layer_count, read_attention, read_decoder, with_sliding_window


def describe(config: Config) -> DecoderSpec:
    return qwen_decoder(config, late_layers(config)).with_mixers(qkv_bias=True)


def late_layers(config: Config) -> range:
    return range(config.count("max_window_layers", 28, minimum=0), layer_count(config))


def qwen_decoder(config: Config, windowed_layers: range) -> DecoderSpec:
    config = config.with_defaults(max_position_embeddings=32768, sliding_window=4096)
    config.require("dual_chunk_attention_config")
    spec = read_decoder(config, read_attention(config))
    if not config.flag("use_sliding_window"):
        return spec
    return with_sliding_window(spec, config, windowed_layers)
