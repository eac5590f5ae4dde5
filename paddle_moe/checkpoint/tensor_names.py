"""Maps a checkpoint's tensors to the layout that the decoder loads: Hugging Face's, with a
separate tensor for each projection of each expert."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from paddle_moe.checkpoint.stored import StoredTensor
from paddle_moe.checkpoint.text_model import text_prefixes
from paddle_moe.config import CheckpointError, Config
from paddle_moe.decoder.spec import AttentionSpec, DecoderSpec, DeltaNetSpec, FusedLayout, MoeSpec
from paddle_moe.decoder.stack import EMBEDDING_NAME, HEAD_NAME, TABLE_NAMES

# Old checkpoints store RoPE's frequencies, which are computed from the config instead.
_ROTARY_TABLES = ".rotary_emb."
# Reinforcement learning may leave a value head in a checkpoint.
_VALUE_HEADS = ("v_head.", "value_head.")
# Each of these fused projections starts with the gate, whatever its name says.
_GATE_AND_UP = ("gate_up_proj", "gate_up_fused_proj", "up_gate_proj")
_STACKS = ("gate_up_proj", "up_proj", "down_proj")
_FROM_HIDDEN, _TO_HIDDEN = ("k_proj", "qkv_proj", "gate"), ("o_proj", "down_proj")
# gpt-oss's router is not a linear layer, so it is [experts, hidden] in every layout.
_PLAIN_ROUTER = ".mlp.router.weight"
_HEAD_PREFIX = "lm_head."
_PADDLE_VERSION_KEYS = ("paddlenlp_version", "paddleformers_version")

_Named = Iterator[tuple[str, StoredTensor]]


class _FileLayout(NamedTuple):
    prefix: str
    transposed: bool
    """Whether matrices are [inputs, outputs], as Paddle's layers hold them."""
    grouped_qkv: bool
    """Whether `qkv_proj` has each KV head's queries, key and value in turn, and not [q|k|v]."""
    head_prefix: str = _HEAD_PREFIX


def _is_transposed(stored: dict[str, StoredTensor], spec: DecoderSpec, config: Config) -> bool:
    """Infers the orientation from the shapes, as Paddle's libraries use the same names for both."""
    votes = 0
    for name, tensor in stored.items():
        owner, _, projection = name.removesuffix(".weight").rpartition(".")
        # Experts are left out, because in a latent MoE neither of their sides is the hidden size.
        is_dense = ".experts." not in owner and len(tensor.shape) == 2
        if is_dense and projection in (*_FROM_HIDDEN, *_TO_HIDDEN):
            first, second = (size == spec.hidden_size for size in tensor.shape)
            votes += first - second if projection in _FROM_HIDDEN else second - first
    if votes:
        return votes > 0
    is_pickled = any(tensor.path.suffix == ".pdparams" for tensor in stored.values())
    return is_pickled or any(key in config for key in _PADDLE_VERSION_KEYS)


def _is_unconverted(name: str, tensor: StoredTensor, spec: DecoderSpec, config: Config) -> bool:
    """PaddleFormers saves Gemma 3 in Hugging Face's layout, but leaves some matrices in its own."""
    return (
        "paddleformers_version" in config
        and name.endswith((".qkv_proj.weight", ".up_gate_proj.weight", HEAD_NAME))
        and [size == spec.hidden_size for size in tensor.shape] == [True, False]
    )


def _find_layout(stored: dict[str, StoredTensor], spec: DecoderSpec, config: Config) -> _FileLayout:
    prefixes = {name.partition(".")[0] for name in stored}
    if (family := config.get("model_type")) in prefixes:
        return _FileLayout(f"{family}.", transposed=True, grouped_qkv=True)
    if "ernie" in prefixes:  # ERNIE's qkv_proj is grouped only if every head has its own key
        attention = [mixer for mixer in spec.mixers if isinstance(mixer, AttentionSpec)]
        grouped = all(mixer.num_heads == mixer.num_kv_heads for mixer in attention)
        return _FileLayout("ernie.", transposed=True, grouped_qkv=grouped)
    transposed = _is_transposed(stored, spec, config)
    body, head = text_prefixes(stored) or ("model.", _HEAD_PREFIX)
    grouped = transposed and not spec.fused_layout.concatenated_qkv
    return _FileLayout(body, transposed, grouped, head)


def _grouped_parts(
    tensor: StoredTensor, sizes: list[int], groups: int, columns: tuple[int, ...]
) -> list[np.ndarray]:
    """The rows of each part of a fused projection, in which each group has its share of all."""
    rows = np.arange(sum(sizes))
    tensor.expect_shape((len(rows), *columns))
    parts = np.hsplit(rows.reshape(groups, -1), np.cumsum(sizes[:-1]) // groups)
    return [part.ravel() for part in parts]


def _gate_and_up(owner: str, kind: str, tensor: StoredTensor, layout: FusedLayout) -> _Named:
    rows, half = range(tensor.shape[0]), tensor.shape[0] // 2
    gate, up = (rows[::2], rows[1::2]) if layout.interleaved else (rows[:half], rows[half:])
    yield f"{owner}.gate_proj.{kind}", tensor.select(gate)
    yield f"{owner}.up_proj.{kind}", tensor.select(up)


def _unstack_experts(name: str, stack: StoredTensor, moe: MoeSpec, spec: DecoderSpec) -> _Named:
    """Splits one of `_STACKS`, or its bias."""
    experts, _, last = name.rpartition(".")
    projection = last.removesuffix("_bias")
    hidden, is_fused = moe.latent_size or spec.hidden_size, projection in _GATE_AND_UP
    width = moe.expert.intermediate_size * (1 + is_fused)
    shape: tuple[int, ...] = (hidden, width) if projection == "down_proj" else (width, hidden)
    kind, shape = ("weight", shape) if projection == last else ("bias", shape[:1])
    transposed = spec.fused_layout.transposed_stacks and not stack.encoding
    stack.expect_shape((moe.num_experts, *(shape[::-1] if transposed else shape)))
    for expert in range(moe.num_experts):
        owner, own = f"{experts}.{expert}", stack.unstack(expert, transposed)
        if is_fused:
            yield from _gate_and_up(owner, kind, own, spec.fused_layout)
        else:
            yield f"{owner}.{projection}.{kind}", own


def _unfuse(name: str, tensor: StoredTensor, spec: DecoderSpec, layout: _FileLayout) -> _Named:
    """Splits fused projections and stacked experts into views with Hugging Face's names."""
    start, _, last = name.rpartition(".")
    owner, _, projection = start.rpartition(".")
    columns = (spec.hidden_size,) if last == "weight" else ()
    numbered = re.match(r"model\.layers\.([0-9]{1,9})\.", name)
    layer = next(iter(spec.layers[int(numbered[1]) :]), None) if numbered else None
    mixer, moe = (layer.mixer, layer.feed_forward) if layer else (None, None)
    is_stack = projection == "experts" and last.removesuffix("_bias") in _STACKS
    if projection == "qkv_proj" and isinstance(mixer, AttentionSpec):
        groups = mixer.num_kv_heads if layout.grouped_qkv else 1
        queries, keys = mixer.num_heads * mixer.head_dim, mixer.num_kv_heads * mixer.head_dim
        sizes = [(1 + mixer.output_gate) * queries, keys, keys]
        parts = _grouped_parts(tensor, sizes, groups, columns)
        for part, rows in zip("qkv", parts, strict=True):
            yield f"{owner}.{part}_proj.{last}", tensor.select(rows)
    elif projection == "in_proj_qkvz" and isinstance(mixer, DeltaNetSpec):
        sizes = [mixer.key_channels] * 2 + [mixer.value_channels] * 2
        *qkv, z = _grouped_parts(tensor, sizes, mixer.num_key_heads, columns)
        yield f"{owner}.in_proj_qkv.{last}", tensor.select(np.concatenate(qkv))
        yield f"{owner}.in_proj_z.{last}", tensor.select(z)
    elif projection == "in_proj_ba" and isinstance(mixer, DeltaNetSpec):
        parts = _grouped_parts(tensor, [mixer.num_heads] * 2, mixer.num_key_heads, columns)
        for part, rows in zip("ba", parts, strict=True):
            yield f"{owner}.in_proj_{part}.{last}", tensor.select(rows)
    elif projection in _GATE_AND_UP and len(tensor.shape) == len(columns) + 1:
        yield from _gate_and_up(owner, last, tensor, spec.fused_layout)
    elif is_stack and isinstance(moe, MoeSpec):
        yield from _unstack_experts(name, tensor, moe, spec)
    elif last == "e_score_correction_bias" and tensor.shape[:-1] == (1,):
        yield name, replace(tensor.transpose(), shape=tensor.shape[1:])
    else:
        yield name, tensor


class TensorNames:
    def __init__(self, stored: dict[str, StoredTensor], spec: DecoderSpec, config: Config) -> None:
        layout = _find_layout(stored, spec, config)
        self._spec, self._renames = spec, spec.renames
        self._prefixes = {"model.": layout.prefix, _HEAD_PREFIX: layout.head_prefix}
        # PaddleNLP's fused qkv_proj applies its stored bias, whatever the config says.
        self._has_fused_bias = (
            layout.transposed
            and all(isinstance(mixer, AttentionSpec) for mixer in spec.mixers)
            and any(name.endswith(".qkv_proj.bias") for name in stored)
        )
        self.tensors: dict[str, StoredTensor] = {}
        for stored_name, tensor in stored.items():
            name = self._decoder_name(stored_name)
            if _ROTARY_TABLES in name or name.startswith((*spec.skipped_prefixes, *_VALUE_HEADS)):
                continue
            if layout.transposed and tensor.encoding:
                raise CheckpointError(
                    f"{tensor.path}: {tensor.name} is quantised, which is read in Hugging Face's "
                    "layout only"
                )
            is_linear = len(tensor.shape) == 2 and name.endswith(".weight")
            is_linear &= not stored_name.endswith(_PLAIN_ROUTER)
            if layout.transposed and is_linear and name not in TABLE_NAMES:
                # A tied head is the embedding, and PaddleFormers keeps any head in that shape.
                embedding_shape = spec.vocab_size, spec.hidden_size
                like_embedding = name == HEAD_NAME and tensor.shape == embedding_shape
                if like_embedding and spec.tied_embeddings:
                    if f"{layout.prefix}embed_tokens.weight" in stored:
                        continue
                elif not like_embedding or spec.vocab_size == spec.hidden_size:
                    tensor = tensor.transpose()
            own_layout = layout
            if not layout.transposed and _is_unconverted(name, tensor, spec, config):
                tensor, own_layout = tensor.transpose(), layout._replace(grouped_qkv=True)
            for part_name, part in _unfuse(name, tensor, spec, own_layout):
                if other := self.tensors.get(part_name):
                    raise CheckpointError(
                        f"{tensor.path}: {tensor.name} and {other.name} are the same weight"
                    )
                self.tensors[part_name] = part
        # A tied matrix may be stored under either name, and by PyTorch under both.
        head = self.tensors.get(HEAD_NAME) if spec.tied_embeddings else None
        if head and self.tensors.setdefault(EMBEDDING_NAME, head).read_block is head.read_block:
            del self.tensors[HEAD_NAME]

    def stored_spec(self) -> DecoderSpec:
        """The spec, corrected for what is stored. As in transformers, a stored head is untied."""
        spec = self._spec.with_mixers(qkv_bias=True) if self._has_fused_bias else self._spec
        return replace(spec, tied_embeddings=spec.tied_embeddings and HEAD_NAME not in self.tensors)

    def _decoder_name(self, name: str) -> str:
        for ours, stored in self._prefixes.items():
            if name.startswith(stored):
                name = ours + name.removeprefix(stored)
        for old, new in self._renames.items():
            name = name.replace(old, new)
        return name

    def stored_name(self, name: str) -> str:
        """What this checkpoint would call a tensor that it lacks."""
        for old, new in reversed(self._renames.items()):
            name = name.replace(new, old)
        first, dot, rest = name.partition(".")
        return self._prefixes.get(first + dot, first + dot) + rest
