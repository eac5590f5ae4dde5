"""Presents a GGUF file's tensors under Hugging Face's names, with one for each projection."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from paddle_moe.checkpoint.gguf.model_config import Model, Values
from paddle_moe.checkpoint.gguf.transforms import Tensors, Transform
from paddle_moe.checkpoint.stored import StoredTensor
from paddle_moe.config import CheckpointError, Config
from paddle_moe.decoder.spec import AttentionSpec, DecoderSpec

# The key in a table of names for the module that holds the routed experts.
EXPERTS = "ffn_exps"
_MLP = ("gate", "up", "down")
_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "q_a", "q_b", "kv_b")},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in ("q", "k")},
    **{f"attn_{name}_norm": f"self_attn.{name}_layernorm" for name in ("q_a", "kv_a")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_sinks.weight": "self_attn.sinks",
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in _MLP},
    **{f"ffn_{name}_shexp": f"mlp.shared_experts.{name}_proj" for name in _MLP},
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    EXPERTS: "mlp.experts",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_RECURRENT_NAMES = {
    "ssm_conv1d": "conv1d",
    "ssm_a": "A_log",
    "ssm_dt.bias": "dt_bias",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}
_IN_LAYER = re.compile(r"blk\.([0-9]{1,9})\.(.+)")
_EXPERT_STACK = re.compile(r"ffn_(gate|up|down|gate_up)_exps\.(weight|bias)")
# The first Mixtral files have a tensor for each expert.
_ONE_EXPERT = re.compile(r"ffn_(gate|up|down)\.([0-9]+)\.(weight)")
_EXPERT_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
Named = Iterator[tuple[str, StoredTensor]]


@dataclass(frozen=True)
class Architecture:
    read_config: Callable[[Model], Values]
    """Reads the keys of config.json that `read_decoder` leaves out, or gets wrong."""
    transforms: Sequence[Transform] = ()
    """They undo the converter's changes, in this order, while tensors have the file's names."""
    names: Mapping[str, str] = field(default_factory=dict)
    """Those that differ from Llama's, within a layer or outside any, whole or without a suffix."""


def recurrent_names(module: str, names: Mapping[str, str]) -> dict[str, str]:
    """The names of a recurrent mixer's tensors: those that all kinds have, and these."""
    return {stored: f"{module}.{name}" for stored, name in {**_RECURRENT_NAMES, **names}.items()}


def _with_separate_qkv(stored: Tensors, spec: DecoderSpec) -> Named:
    fused = {
        f"blk.{index}.attn_qkv.{kind}": layer.mixer
        for index, layer in enumerate(spec.layers)
        for kind in ("weight", "bias")
        if isinstance(layer.mixer, AttentionSpec)
    }
    for name, tensor in stored.items():
        mixer, end = fused.get(name), tensor.shape[0]
        if mixer and end > 2 * (size := mixer.num_kv_heads * mixer.head_dim):
            starts = 0, end - 2 * size, end - size, end
            for part, start, stop in zip("qkv", starts, starts[1:], strict=False):
                yield name.replace("qkv", part), tensor.select(range(start, stop))
        else:
            yield name, tensor


def _split_experts(projections: list[str], kind: str, stack: StoredTensor, config: Config) -> Named:
    count = next((config.count(key) for key in _EXPERT_COUNT_KEYS if key in config), 0)
    dimensions = 3 if kind == "weight" else 2
    if (
        len(stack.shape) != dimensions
        or stack.shape[0] != count
        or stack.shape[1] % len(projections)
    ):
        raise CheckpointError(
            f"{stack.path}: {stack.name} has shape {list(stack.shape)}, "
            f"but there are {count} experts"
        )
    size = stack.shape[1] // len(projections)
    for expert in range(count):
        own = stack.unstack(expert)
        for index, projection in enumerate(projections):
            rows = (
                own
                if len(projections) == 1
                else own.select(range(index * size, (index + 1) * size))
            )
            yield f"{expert}.{projection}_proj.{kind}", rows


def _translated(name: str, names: Mapping[str, str]) -> str:
    """An unknown name is passed on, for the loader to refuse."""
    owner, dot, kind = name.rpartition(".")
    return names.get(name) or names.get(owner, owner) + dot + kind


def _in_layer(name: str, tensor: StoredTensor, config: Config, names: Mapping[str, str]) -> Named:
    if stack := _EXPERT_STACK.fullmatch(name):
        for own_name, own in _split_experts(stack[1].split("_"), stack[2], tensor, config):
            yield f"{names[EXPERTS]}.{own_name}", own
    elif expert := _ONE_EXPERT.fullmatch(name):
        yield expert.expand(r"mlp.experts.\2.\1_proj.\3"), tensor
    elif name == "ffn_gate_inp_shexp.weight" and len(tensor.shape) == 1:
        yield _translated(name, names), replace(tensor.transpose(), shape=(1, *tensor.shape))
    else:
        yield _translated(name, names), tensor


def _renamed(tensors: Tensors, config: Config, names: Mapping[str, str]) -> Named:
    for name, tensor in tensors.items():
        if layer := _IN_LAYER.fullmatch(name):
            for own_name, own in _in_layer(layer[2], tensor, config, names):
                yield f"model.layers.{layer[1]}.{own_name}", own
        else:
            yield _translated(name, names), tensor


def _distinct(named: Named) -> Tensors:
    tensors: Tensors = {}
    for name, view in named:
        if (other := tensors.setdefault(name, view)) is not view:
            raise CheckpointError(f"{view.path}: {view.name} and {other.name} are the same weight")
    return tensors


def in_hugging_face_layout(
    stored: Tensors, architecture: Architecture, config: Config, spec: DecoderSpec
) -> Tensors:
    tensors = _distinct(_with_separate_qkv(stored, spec))
    for transform in architecture.transforms:
        tensors = transform(tensors, config)
    return _distinct(_renamed(tensors, config, {**_NAMES, **architecture.names}))
