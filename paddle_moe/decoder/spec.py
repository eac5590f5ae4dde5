"""What a model family says about a model. The decoder stack is built from this alone."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from paddle_moe.decoder.rope import Rope


@dataclass(frozen=True)
class Routing:
    """The arguments of `ops.route`."""

    top_k: int
    scoring: str = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    group_top: int = 1


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    width: int
    routing: Routing
    layers: Collection[int]
    """Those in which the experts replace the dense MLP."""
    routing_bias: bool = False
    shared_width: int = 0
    """Of an MLP that every token goes through as well."""
    shared_gate: bool = False
    gated: bool = True
    latent_width: int | None = None
    """Of the tokens between a descent and an ascent around the experts, with no shared one."""


@dataclass(frozen=True)
class LatentSpec:
    """Multi-head latent attention. A key is `key_width` plain channels and then rotated ones."""

    width: int
    query_width: int | None
    """Of the queries' own bottleneck, if they have one."""
    norm_epsilon: float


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
    interleaved_rope: bool = False
    """Whether neighbouring channels turn together, instead of those of two halves."""
    tied_embeddings: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_bias: bool = False
    qk_norm: Literal["each head", "all heads"] | None = None
    windows: dict[int, int] = field(default_factory=dict)
    """The layers that have a sliding window, and its length."""
    latent: LatentSpec | None = None
    experts: ExpertsSpec | None = None
    attention_scale: float | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    renames: dict[str, str] = field(default_factory=dict)
    """Parts of the checkpoint's tensor names, and what the stack calls them. Applied in order."""
    unused: tuple[str, ...] = ()
    """The starts of the names of tensors that only training needs."""
