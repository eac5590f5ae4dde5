"""Evens out the columns of each matrix before it is quantised, without changing the model.

Multiplying a column by a factor, and dividing whatever produces that input by it, leaves a model
the same. But a row's weights share a scale, so one huge column would take the precision of all the
others. Such factors are undone here, by powers of two, which is exact.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from paddle_moe.checkpoint.stored import StoredTensor
from paddle_moe.decoder.spec import (
    AttentionSpec,
    DecoderSpec,
    DeltaNetSpec,
    FeedForwardSpec,
    MixerSpec,
    MlpSpec,
    NormedMoeSpec,
    RecurrentSpec,
)
from paddle_moe.decoder.stack import HEAD_NAME

# Columns within a factor of 4 of the median are left alone, as evening those gains nothing.
_TOLERATED_OCTAVES = 2
# Larger factors could take an activation out of float16's range.
_MAX_OCTAVES = 14
# Every rank samples the same rows, so all reach the same factors without communicating.
_SAMPLES, _SAMPLE_ROWS = 8, 24


class _Link(NamedTuple):
    """The rows of `producer`, a norm or a projection, feed the columns of `consumers`."""

    producer: str
    consumers: list[str]
    rows: np.ndarray | None = None
    """The producer's row for each column, if that is not the column's own index."""
    unquantized: tuple[str, ...] = ()
    """More consumers, which have no say in the factors."""


def _recurrent_links(spec: RecurrentSpec, norm: str, layer: str) -> Iterator[_Link]:
    if isinstance(spec, DeltaNetSpec):
        prefix = f"{layer}linear_attn."
        qkv, z, b, a = (f"{prefix}in_proj_{part}" for part in ("qkv", "z", "b", "a"))
        yield _Link(norm, [qkv, z], unquantized=(b, a))
        rows = np.arange(spec.value_channels) % spec.value_dim
    else:
        prefix, rows = f"{layer}mamba.", None
        yield _Link(norm, [f"{prefix}in_proj"])
    yield _Link(f"{prefix}norm", [f"{prefix}out_proj"], rows)


def _mixer_links(spec: MixerSpec, norm: str, layer: str) -> Iterator[_Link]:
    if isinstance(spec, RecurrentSpec):
        yield from _recurrent_links(spec, norm, layer)
        return
    prefix = f"{layer}self_attn."

    def link(producer: str, consumer: str, rows: np.ndarray | None = None) -> _Link:
        return _Link(prefix + producer, [prefix + consumer], rows)

    heads = np.arange(spec.num_heads)[:, None]
    if isinstance(spec, AttentionSpec):
        yield _Link(norm, [prefix + name for name in ("q_proj", *spec.kv_projections)])
        if spec.value_norm or "v_proj" not in spec.kv_projections:
            return
        kv_heads = heads // (spec.num_heads // spec.num_kv_heads)
        yield link("v_proj", "o_proj", (kv_heads * spec.head_dim + range(spec.head_dim)).ravel())
        return
    queries = "q_a_proj" if spec.q_lora_rank else "q_proj"

    def indexer(*names: str) -> tuple[str, ...]:
        return tuple(f"{prefix}indexer.{name}" for name in names if spec.indexer)

    projections = [prefix + queries, f"{prefix}kv_a_proj_with_mqa", *indexer("wk")]
    yield _Link(norm, projections, unquantized=indexer("weights_proj"))
    if spec.q_lora_rank:
        yield _Link(f"{prefix}q_a_layernorm", [f"{prefix}q_b_proj", *indexer("wq_b")])
    yield link("kv_a_layernorm", "kv_b_proj")
    width = spec.qk_nope_head_dim + spec.v_head_dim
    yield link("kv_b_proj", "o_proj", (heads * width + range(spec.qk_nope_head_dim, width)).ravel())


def _feed_forward_links(spec: FeedForwardSpec, norm: str, prefix: str) -> Iterator[_Link]:
    def inputs_of(mlps: dict[str, MlpSpec]) -> list[str]:
        return [name + each for name, mlp in mlps.items() for each in mlp.input_projections[::-1]]

    def inner_links(mlps: dict[str, MlpSpec]) -> list[_Link]:
        # A factor passes through the product with a gate, but not through an activation or a clamp.
        linear = [n for n, mlp in mlps.items() if mlp.gated and mlp.activation != "clamped_swiglu"]
        return [_Link(f"{name}up_proj", [f"{name}down_proj"]) for name in linear]

    if isinstance(spec, MlpSpec):
        yield _Link(norm, inputs_of({prefix: spec}))
        yield from inner_links({prefix: spec})
        return
    experts = {f"{prefix}experts.{expert}.": spec.expert for expert in range(spec.num_experts)}
    shared = {f"{prefix}shared_experts.": spec.shared_expert} if spec.shared_expert else {}
    yield from inner_links(experts | shared)
    consumers = inputs_of(experts)
    if isinstance(spec, NormedMoeSpec):
        yield _Link(f"{prefix}experts_norm", consumers)
        yield _Link(f"{prefix}shared_norm", inputs_of(shared))
        return
    if spec.latent_size:
        yield _Link(f"{prefix}descend", consumers)
        consumers = [f"{prefix}descend"]
    consumers = consumers + inputs_of(shared)
    routers = ("gate", "shared_expert_gate") if spec.shared_expert_gate else ("gate",)
    yield _Link(norm, consumers, unquantized=tuple(prefix + name for name in routers))


def _links(spec: DecoderSpec) -> Iterator[_Link]:
    for index, layer in enumerate(spec.layers):
        prefix = f"model.layers.{index}."
        if layer.mixer:
            norm = prefix + layer.mixer_norm.name
            yield from _mixer_links(layer.mixer, norm, prefix)
        if layer.feed_forward:
            norm = prefix + layer.feed_forward_norm.name if layer.feed_forward_norm else ""
            yield from _feed_forward_links(layer.feed_forward, norm, f"{prefix}mlp.")
    if not spec.tied_embeddings:
        yield _Link(f"model.{spec.final_norm.name}", [HEAD_NAME.removesuffix(".weight")])


def _column_octaves(rows: np.ndarray) -> np.ndarray:
    """log2 of each column's size over the median's. A row's own size cannot skew this."""
    sizes = np.abs(rows.astype(np.float32))
    counted = (sizes > 0) & (sizes < np.inf)
    counts, logs = counted.sum(0), np.log2(np.where(counted, sizes, 1))
    means = logs.sum(0) / np.maximum(counts, 1)
    return np.where(counts, means - np.median(means[counts > 0]), 0) if counts.any() else means


def _uneven_octaves(consumers: list[StoredTensor]) -> np.ndarray | None:
    """The octaves of the columns that stand out in every sample, and zero for the others.

    Growing a column that is small in only some rows, such as an LM head's reserved tokens or one
    expert's, would make it huge in the rest.
    """
    samples = []
    for position in np.linspace(0.02, 0.98, _SAMPLES) * len(consumers):
        tensor = consumers[int(position)]
        count = min(_SAMPLE_ROWS, tensor.shape[0])
        first = round(position % 1 * (tensor.shape[0] - count))
        samples.append(_column_octaves(tensor.select(range(first, first + count)).read()))
        # A sample is only accurate to about half an octave.
        least = np.maximum(np.min(samples, 0), -np.max(samples, 0))
        if least.max() <= _TOLERATED_OCTAVES - 0.5:
            return None
    mean = np.mean(samples, 0)
    stands_out = (least > _TOLERATED_OCTAVES - 0.5) & (np.abs(mean) > _TOLERATED_OCTAVES)
    return np.where(stands_out, mean.clip(-least - 1, least + 1), 0)


def _scaled(
    tensor: StoredTensor, rows: np.ndarray | None, columns: np.ndarray | None
) -> StoredTensor:
    """Multiplies the rows and the columns by powers of two."""
    # Float16 could overflow or lose bits, and quantised values have to be decoded.
    dtype = "bfloat16" if tensor.dtype == "bfloat16" else "float32"

    def multiply_rows(block: np.ndarray, factors: np.ndarray) -> None:
        changed = np.flatnonzero(factors != 1)
        block[changed] = block[changed] * factors[changed, None]

    def read_block(row_range: range, column_range: range) -> np.ndarray:
        block = (
            tensor.select(row_range).read().astype(dtype, copy=False).reshape(len(row_range), -1)
        )
        if rows is not None:
            multiply_rows(block, rows[row_range])
        if columns is not None:
            multiply_rows(block.T, columns)
        return block[:, column_range.start : column_range.stop]

    return StoredTensor(tensor.name, tensor.path, tensor.shape, dtype, read_block)


def equalize(tensors: dict[str, StoredTensor], spec: DecoderSpec) -> dict[str, StoredTensor]:
    """The tensors of the same model, whose shapes must have been checked."""
    row_factors: dict[str, np.ndarray] = {}
    column_factors: dict[str, np.ndarray] = {}
    for producer, consumers, rows, unquantized in _links(spec):
        if (octaves := _uneven_octaves([tensors[f"{n}.weight"] for n in consumers])) is None:
            continue
        rows = np.arange(len(octaves)) if rows is None else rows
        count = tensors[f"{producer}.weight"].shape[0]
        octaves = np.bincount(rows, octaves, count) / np.bincount(rows, minlength=count).clip(1)
        if not (shifts := np.rint(octaves).clip(-_MAX_OCTAVES, _MAX_OCTAVES)).any():
            continue
        factors = np.exp2(shifts, dtype=np.float32)
        row_factors |= {f"{producer}.weight": factors, f"{producer}.bias": factors}
        column_factors |= dict.fromkeys(
            (f"{n}.weight" for n in (*consumers, *unquantized)), 1 / factors[rows]
        )
    return tensors | {
        name: _scaled(tensors[name], row_factors.get(name), column_factors.get(name))
        for name in tensors.keys() & {*row_factors, *column_factors}
    }
