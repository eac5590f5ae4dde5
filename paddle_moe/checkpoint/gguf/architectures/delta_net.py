"""Qwen3-Next and Qwen3.5, whose layers are mostly gated delta nets."""

import numpy as np

from paddle_moe.checkpoint.gguf.architectures.llama_like import read_qwen_experts
from paddle_moe.checkpoint.gguf.layout import Architecture, recurrent_names
from paddle_moe.checkpoint.gguf.model_config import (
    Model,
    Values,
    read_attention,
    shared_expert_size,
)
from paddle_moe.checkpoint.gguf.transforms import (
    RECURRENT_TRANSFORMS,
    for_each,
    less_one,
    with_columns,
)
from paddle_moe.checkpoint.stored import StoredTensor
from paddle_moe.config import Config


def _qwen35(model: Model) -> Values:
    model.ignore("rope.dimension_sections")  # they matter only for images
    interval = model.count("full_attention_interval", 4)
    is_recurrent = [(index + 1) % interval for index in range(model.layer_count)]
    if "attention.recurrent_layers" in model:
        is_recurrent = model.for_each_layer("attention.recurrent_layers")
    heads = model.count("ssm.time_step_rank")
    return {
        "model_type": "qwen3_5_text",
        **read_attention(model, partial_rope=True),
        "layer_types": ["linear_attention" if each else "full_attention" for each in is_recurrent],
        "linear_conv_kernel_dim": model.count("ssm.conv_kernel"),
        "linear_num_key_heads": model.count("ssm.group_count"),
        "linear_key_head_dim": model.count("ssm.state_size"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": model.quotient("ssm.inner_size", heads),
    }


def _qwen35moe(model: Model) -> Values:
    return _qwen35(model) | {
        "model_type": "qwen3_5_moe_text",
        **read_qwen_experts(model),
        "norm_topk_prob": model.flag("expert_weights_norm", True),
        "shared_expert_intermediate_size": shared_expert_size(model),
    }


def _qwen3next(model: Model) -> Values:
    return _qwen35moe(model) | {"model_type": "qwen3_next"}


def _value_order(config: Config, head_size: int) -> np.ndarray:
    """Where each channel of the value heads is. The converter puts every key head's first value
    head first, then every second one, and so on."""
    channels = np.arange(config.count("linear_num_value_heads") * head_size)
    tiled = channels.reshape(-1, config.count("linear_num_key_heads"), head_size)
    return tiled.swapaxes(0, 1).ravel()


def _heads_in_order(tensor: StoredTensor, config: Config) -> StoredTensor:
    order = _value_order(config, 1)
    tensor.expect_shape((len(order), *tensor.shape[1:2]))
    return tensor.select(order)


def _values_in_order(tensor: StoredTensor, config: Config) -> StoredTensor:
    """The rows of the values come last, after any of queries and keys."""
    order = _value_order(config, config.count("linear_value_head_dim"))
    before = max(tensor.shape[0] - len(order), 0)
    tensor.expect_shape((before + len(order), *tensor.shape[1:2]))
    return tensor.select(np.concatenate([np.arange(before), before + order]))


def _inputs_in_order(tensor: StoredTensor, config: Config) -> StoredTensor:
    order = _value_order(config, config.count("linear_value_head_dim"))
    tensor.expect_shape((config.count("hidden_size"), len(order)))
    return with_columns(tensor, order)


_NAMES = recurrent_names(
    "linear_attn",
    {
        "attn_qkv": "in_proj_qkv",
        "attn_gate": "in_proj_z",
        "ssm_alpha": "in_proj_a",
        "ssm_beta": "in_proj_b",
        "ssm_in": "in_proj_qkvz",
        "ssm_ba": "in_proj_ba",
    },
)
_NEXT_TRANSFORMS = (for_each(r"(?<!ssm_)norm\.weight$", less_one), *RECURRENT_TRANSFORMS)
_TRANSFORMS = (
    for_each(r"\.ssm_(a|dt|alpha|beta)\b", _heads_in_order),
    for_each(r"\.(attn_qkv|attn_gate|ssm_conv1d)\.", _values_in_order),
    for_each(r"\.ssm_out\.weight$", _inputs_in_order),
    *_NEXT_TRANSFORMS,
)
ARCHITECTURES = {
    "qwen35": Architecture(_qwen35, _TRANSFORMS, _NAMES),
    "qwen35moe": Architecture(_qwen35moe, _TRANSFORMS, _NAMES),
    "qwen3next": Architecture(_qwen3next, _NEXT_TRANSFORMS, _NAMES),
}
