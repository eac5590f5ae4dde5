"""`paddle.nn.Layer`s for anyone's model: a trainable MoE, and layers sharded over ranks."""

from typing import TYPE_CHECKING

from paddle_moe._lazy import lazy_names

if TYPE_CHECKING:
    from paddle_moe.layers.clip import ClipGradByGlobalNorm as ClipGradByGlobalNorm
    from paddle_moe.layers.moe import MoE as MoE
    from paddle_moe.layers.sharded import ColumnParallelLinear as ColumnParallelLinear
    from paddle_moe.layers.sharded import RowParallelLinear as RowParallelLinear
    from paddle_moe.layers.sharded import VocabParallelEmbedding as VocabParallelEmbedding
    from paddle_moe.layers.sharded import VocabParallelHead as VocabParallelHead

__all__, __getattr__ = lazy_names(__name__)
