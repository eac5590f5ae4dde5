"""GLM-5: DeepSeek-V3.2, in which a layer may reuse the keys that an earlier one selected."""

from dataclasses import replace

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec
from paddle_moe.models import deepseek_v32
from paddle_moe.models._common import layer_count, layers_marked


def describe(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        q_lora_rank=2048,
        qk_nope_head_dim=192,
        v_head_dim=256,
        n_group=1,
        topk_group=1,
        index_n_heads=32,
        indexer_rope_interleave=True,
        rms_norm_eps=1e-5,
        max_position_embeddings=202752,
    )
    # PaddleFormers writes GLM-4.5's value, which means nothing for MLA.
    config = config.with_values(partial_rotary_factor=None)
    shared = _shared_layers(config)
    spec = deepseek_v32.sparse_decoder(config).with_mixers(shared, indexer=None)
    # A pattern may be applied to a checkpoint that has an indexer in every layer.
    unused = (f"model.layers.{index}.self_attn.indexer." for index in shared)
    return replace(spec, skipped_prefixes=(*spec.skipped_prefixes, *unused))


def _shared_layers(config: Config) -> set[int]:
    key = next((key for key in ("indexer_types", "index_topk_pattern") if key in config), None)
    if key is None:
        period = max(config.count("index_topk_freq", 1, minimum=0), 1)
        key, offset = "index_skip_topk_offset", config.count("index_skip_topk_offset", 2, minimum=0)
        shared = {i for i in range(layer_count(config)) if max(i + 1 - offset, 0) % period}
    elif isinstance(pattern := config.get(key), str):
        letters = Config(config.given | {key: list(pattern)}, config.origin)
        shared = layers_marked(letters, key, "S", "F")
    else:
        shared = layers_marked(config, key, "shared", "full")
    if 0 in shared:
        raise config.refuse(key, "must give the first layer an indexer")
    return shared
