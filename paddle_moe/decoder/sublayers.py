"""Turns the specs of the layers into one flat list of residual sublayers."""

from collections.abc import Iterator
from typing import NamedTuple

from paddle_moe.decoder.attention import Attention
from paddle_moe.decoder.feed_forward import Mlp, Moe, NormedMoe
from paddle_moe.decoder.latent_attention import LatentAttention
from paddle_moe.decoder.layer_embeddings import EmbeddingGate
from paddle_moe.decoder.linear import NoNorm, RmsNorm
from paddle_moe.decoder.recurrent import DeltaNet, Mamba2, RecurrentMixer
from paddle_moe.decoder.spec import (
    AttentionSpec,
    DecoderSpec,
    DeltaNetSpec,
    LatentAttentionSpec,
    Mamba2Spec,
    MlpSpec,
    MoeSpec,
    NormedMoeSpec,
    NormSpec,
)
from paddle_moe.decoder.weights import Precision, Vector, WeightSource
from paddle_moe.ops.native import paddle
from paddle_moe.parallel.group import Group
from paddle_moe.parallel.ranks import Ranks

Mixer = Attention | LatentAttention | RecurrentMixer
# The module for each kind of spec. All take (spec, hidden size, precision, ranks), and return this
# rank's term of a sum over the tensor-parallel group, or in the case of `NormedMoe` that sum.
_MODULES: dict[type, type[Mixer | Mlp | Moe]] = {
    AttentionSpec: Attention,
    LatentAttentionSpec: LatentAttention,
    DeltaNetSpec: DeltaNet,
    Mamba2Spec: Mamba2,
    MlpSpec: Mlp,
    MoeSpec: Moe,
    NormedMoeSpec: NormedMoe,
}


class Sublayer(NamedTuple):
    """residual = (residual + residual_scale * finish(module(norm(residual)))) * sum_scale"""

    layer_index: int
    norm: RmsNorm | NoNorm
    module: Mixer | Mlp | Moe | EmbeddingGate
    output_norm: RmsNorm | None
    summed_over: Group | None = None
    residual_scale: float = 1.0
    scalar: Vector | None = None

    @property
    def sum_scale(self) -> float:
        return self.scalar.item() if self.scalar else 1.0

    @property
    def cache_layer(self) -> int:
        """The layer whose cache a mixer uses."""
        shared = self.module.spec.cache_layer if isinstance(self.module, Attention) else None
        return self.layer_index if shared is None else shared

    def sources(self) -> Iterator[WeightSource]:
        prefix = f"model.layers.{self.layer_index}."
        yield from self.norm.sources(prefix)
        yield from self.module.sources(f"{prefix}{self.module.checkpoint_name}.")
        if self.output_norm:
            yield from self.output_norm.sources(prefix)
        if self.scalar:
            yield WeightSource(f"{prefix}layer_scalar", self.scalar.shape, self.scalar)

    def finish(self, x: paddle.Tensor) -> paddle.Tensor:
        x = self.summed_over.all_reduce(x) if self.summed_over else x
        return self.output_norm(x) if self.output_norm else x


def sublayers_of(
    spec: DecoderSpec, index: int, precision: Precision, ranks: Ranks
) -> list[Sublayer]:
    """A layer's mixer, feed-forward and gate for per-layer embeddings, as far as it has them."""

    def norm(given: NormSpec | None) -> RmsNorm | None:
        return RmsNorm(given, spec.hidden_size, precision.device) if given else None

    layer, parts = spec.layers[index], []
    for before, half, after in (
        (layer.mixer_norm, layer.mixer, layer.mixer_output_norm),
        (layer.feed_forward_norm, layer.feed_forward, layer.feed_forward_output_norm),
    ):
        if half:
            module = _MODULES[type(half)](half, spec.hidden_size, precision, ranks)  # type: ignore[arg-type]
            group = None if isinstance(module, NormedMoe) else ranks.tensor
            modules = norm(before) or NoNorm(), module, norm(after)
            parts.append(Sublayer(index, *modules, group, layer.residual_scale))
    if embeddings := spec.layer_embeddings:
        gate = EmbeddingGate(embeddings, spec, index, precision)
        output_norm = norm(NormSpec("post_per_layer_input_norm", embeddings.epsilon))
        parts.append(Sublayer(index, NoNorm(), gate, output_norm))
    if layer.has_scalar:
        parts[-1] = parts[-1]._replace(scalar=Vector(1, precision.device))
    return parts
