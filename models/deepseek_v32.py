"""DeepSeek-V3.2: V3 with sparse attention, over the keys that each layer's indexer selects."""

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec, IndexerSpec
from paddle_moe.models import deepseek_v3


def describe(config: Config) -> DecoderSpec:
    # transformers ignores these for this family, and follows them for GLM.
    config.require("index_topk_freq", 1)
    config.require("index_topk_pattern")
    config.require("indexer_types")
    return sparse_decoder(config)


def sparse_decoder(config: Config) -> DecoderSpec:
    config = config.with_defaults(max_position_embeddings=163840, q_lora_rank=1536)
    config.count("q_lora_rank")  # the indexer's queries are made from that projection
    indexer = IndexerSpec(
        config.count("index_n_heads", 64),
        config.count("index_head_dim", 128, minimum=config.count("qk_rope_head_dim", 64)),
        # The second spelling is PaddleFormers'.
        config.flag("indexer_rope_interleave", config.flag("indexer_rotary_interleaved")),
    )
    top_k = config.count("index_topk", 2048)
    return deepseek_v3.describe(config).with_mixers(index_topk=top_k, indexer=indexer)
