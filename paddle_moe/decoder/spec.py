"""The description of a model that a family writes, and from which the decoder is built.

Each layer has its own spec, so no layer is assumed to be like another.
"""

import math
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

from paddle_moe.decoder.rope import Rope


@dataclass(frozen=True)
class AttentionSpec:
    """Multi-head or grouped-query attention."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: Rope | None
    sliding_window: int | None = None
    scale: float | None = None
    """Multiplies the scores. The default is 1 / sqrt(head_dim)."""
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["each head", "all heads"] | None = None
    qk_norm_epsilon: float = 1e-6
    qk_norm_offset: float = 0.0
    value_norm: bool = False
    """Normalises each value head too, without a weight. It needs a `qk_norm` of each head."""
    keys_as_values: bool = False
    """Whether `k_proj` makes the values too."""
    cache_layer: int | None = None
    """The earlier layer whose keys and values this one attends to, as it has none of its own."""
    sinks: bool = False
    output_gate: bool = False
    """Whether each head's rows of `q_proj` are followed by those of its output's gate."""

    @property
    def kv_projections(self) -> tuple[str, ...]:
        if self.cache_layer is not None:
            return ()
        return "k_proj", "k_proj" if self.keys_as_values else "v_proj"


@dataclass(frozen=True)
class IndexerSpec:
    """The small attention that selects the keys of a sparse one. It uses that one's RoPE table."""

    num_heads: int
    head_dim: int
    interleaved_rope: bool


@dataclass(frozen=True)
class LatentAttentionSpec:
    """Multi-head latent attention (MLA). The names are those of DeepSeek's config."""

    num_heads: int
    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    v_head_dim: int
    rope: Rope
    scale: float
    bias: bool = False
    norm_epsilon: float = 1e-6
    index_topk: int | None = None
    """Makes attention sparse: a query attends only to this many selected keys."""
    indexer: IndexerSpec | None = None
    """A sparse layer without one reuses the selection of the latest layer that has one."""


@dataclass(frozen=True)
class RecurrentSpec:
    """A mixer with a state [key_dim, value_dim] for each head. Adjacent heads share a key head."""

    num_heads: int
    num_key_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int
    norm_epsilon: float
    conv_bias: bool = False
    bias: bool = False
    rope: ClassVar[None] = None

    @property
    def key_channels(self) -> int:
        return self.num_key_heads * self.key_dim

    @property
    def value_channels(self) -> int:
        return self.num_heads * self.value_dim

    @property
    def conv_channels(self) -> int:
        """The queries, keys and values."""
        return 2 * self.key_channels + self.value_channels

    @property
    def input_channels(self) -> int:
        """The convolved channels, and the gate of the norm."""
        return self.conv_channels + self.value_channels


@dataclass(frozen=True)
class DeltaNetSpec(RecurrentSpec):
    """A gated delta net."""


@dataclass(frozen=True)
class Mamba2Spec(RecurrentSpec):
    """Mamba-2, which calls a key head a group, and its size the state size."""

    dt_limits: tuple[float, float] = (0.0, math.inf)


@dataclass(frozen=True)
class MlpSpec:
    intermediate_size: int
    activation: str
    bias: bool = False
    gated: bool = True

    @property
    def input_projections(self) -> tuple[str, ...]:
        return ("gate_proj", "up_proj") if self.gated else ("up_proj",)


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
class MoeSpec:
    num_experts: int
    expert: MlpSpec
    routing: Routing
    routing_bias: bool = False
    """Affects which experts win, and not their weights."""
    shared_expert: MlpSpec | None = None
    shared_expert_gate: bool = False
    expert_scales: bool = False
    latent_size: int | None = None
    """The size that tokens are projected down to for the routed experts."""
    router_bias: bool = False
    """Is added to the router's logits."""
    swiglu_alpha: float = 1.702
    swiglu_limit: float = 7.0
    """Both are for experts whose activation is clamped_swiglu."""


@dataclass(frozen=True)
class NormedMoeSpec(MoeSpec):
    """The router, the experts and the shared expert each normalise the residual stream for
    themselves, and the two outputs are normalised before they are added."""

    norm_epsilon: float = 1e-6


@dataclass(frozen=True)
class NormSpec:
    """An RMSNorm, with the name of its module in the checkpoint."""

    name: str
    epsilon: float
    offset: float = 0.0
    """Added to the stored weight. It is 1 in families whose norms multiply by 1 + w."""


MixerSpec = AttentionSpec | LatentAttentionSpec | RecurrentSpec
FeedForwardSpec = MlpSpec | MoeSpec


@dataclass(frozen=True)
class LayerEmbeddingSpec:
    """Each token has an embedding for each layer, which the layer adds in through a gate."""

    size: int
    activation: str
    epsilon: float


@dataclass(frozen=True)
class LayerSpec:
    """A token mixer, such as attention, and then a feed-forward. A layer may lack either."""

    mixer_norm: NormSpec
    mixer: MixerSpec | None
    feed_forward_norm: NormSpec | None
    feed_forward: FeedForwardSpec | None
    residual_scale: float = 1.0
    """Multiplies the output of each half before it is added to the residual stream."""
    mixer_output_norm: NormSpec | None = None
    feed_forward_output_norm: NormSpec | None = None
    has_scalar: bool = False
    """Whether a stored `layer_scalar` multiplies the residual stream at the end of the layer."""


@dataclass(frozen=True)
class FusedLayout:
    """How a checkpoint arranges the tensors that hold several projections or experts."""

    interleaved: bool = False
    """Whether the outputs of gate and up alternate. Otherwise all the gate's come first."""
    transposed_stacks: bool = False
    """Whether stacked experts are [experts, inputs, outputs] when they are not quantised."""
    concatenated_qkv: bool = False
    """Whether `qkv_proj` is [q|k|v] in Paddle's layout too, and not grouped by KV head."""


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    hidden_size: int
    max_positions: int
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec
    tied_embeddings: bool = False
    head_bias: bool = False
    embedding_scale: float = 1.0
    layer_embeddings: LayerEmbeddingSpec | None = None
    logit_scale: float = 1.0
    logit_cap: float | None = None
    """Turns each logit into cap * tanh(logit / cap)."""
    overflows_float16: bool = False
    """Makes bfloat16 the default `dtype` on a GPU, whatever type the weights are stored in."""
    renames: dict[str, str] = field(default_factory=dict)
    """Replacements, applied in order, that turn the checkpoint's tensor names into Llama's."""
    fused_layout: FusedLayout = FusedLayout()
    skipped_prefixes: tuple[str, ...] = ()
    """Tensors whose names start with one of these are needed only for training."""

    @property
    def mixers(self) -> list[MixerSpec]:
        return [layer.mixer for layer in self.layers if layer.mixer]

    @property
    def max_tensor_parallel_degree(self) -> int:
        """Every rank needs at least one head in every layer."""
        return min(mixer.num_heads for mixer in self.mixers)

    def for_context(self, length: int | None) -> "DecoderSpec":
        """Takes LongRoPE's short frequencies unless `length` needs the long ones.

        One choice holds for every sequence, as keys in the cache cannot be rotated again.
        """
        spec = self
        for index, layer in enumerate(self.layers):
            rope: Rope | None = getattr(layer.mixer, "rope", None)
            if rope and rope.short and (length or 0) <= rope.short.max_positions:
                positions = min(spec.max_positions, rope.short.max_positions)
                spec = replace(spec.with_mixers([index], rope=rope.short), max_positions=positions)
        return spec

    def with_layers(self, indices: Container[int] | None = None, **changes: Any) -> "DecoderSpec":
        """Changes fields of the given layers, or of all."""
        layers = (
            replace(layer, **changes) if indices is None or index in indices else layer
            for index, layer in enumerate(self.layers)
        )
        return replace(self, layers=tuple(layers))

    def with_mixers(self, indices: Container[int] | None = None, **changes: Any) -> "DecoderSpec":
        """Changes fields of the mixers of the given layers, or of all."""
        layers = (
            replace(layer, mixer=replace(layer.mixer, **changes))
            if layer.mixer and (indices is None or index in indices)
            else layer
            for index, layer in enumerate(self.layers)
        )
        return replace(self, layers=tuple(layers))
