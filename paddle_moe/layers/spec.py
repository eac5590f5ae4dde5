"""What a model family says about a model. The decoder stack is built from this alone."""

from dataclasses import dataclass, field

from paddle_moe.checkpoint.rope import Rope


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    top_k: int
    width: int


@dataclass(frozen=True)
class DecoderSpec:
    vocabulary: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    key_width: int
    value_width: int
    mlp_width: int
    activation: str
    norm_epsilon: float
    rope: Rope
    tied_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    experts: ExpertsSpec | None = None
    """Replaces the dense MLP."""
    attention_scale: float | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    renames: dict[str, str] = field(default_factory=dict)
    """Parts of the checkpoint's tensor names, and what the stack calls them. Applied in order."""
