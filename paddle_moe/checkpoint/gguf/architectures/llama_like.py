"""Llama, and the architectures that differ from it in a few settings."""

from gguf import ExpertGatingFuncType

from paddle_moe.checkpoint.gguf.layout import Architecture
from paddle_moe.checkpoint.gguf.model_config import (
    LONGROPE_FACTORS,
    Model,
    Values,
    expert_size,
    read_attention,
    read_experts,
    read_rope,
    shared_expert_size,
)
from paddle_moe.checkpoint.gguf.transforms import DEINTERLEAVE_HEADS


def _smollm3(model: Model) -> Values:
    values = {"mlp_bias": model.has("ffn_up.bias"), "no_rope_layer_interval": 4}
    return {"model_type": "smollm3", **read_attention(model), **values}


def _llama(model: Model) -> Values:
    if model.get("expert_count"):
        experts = read_experts(model, "num_local_experts")
        return {"model_type": "mixtral", **read_attention(model), **experts}
    return {"model_type": "llama", **read_attention(model), "mlp_bias": model.has("ffn_up.bias")}


def _qwen2(model: Model) -> Values:
    return {"model_type": "qwen2", **read_attention(model)}


def _qwen3(model: Model) -> Values:
    return {"model_type": "qwen3", **read_attention(model)}


def read_qwen_experts(model: Model) -> Values:
    return read_experts(model, "num_experts") | {
        "moe_intermediate_size": expert_size(model),
        "mlp_only_layers": model.layers_with("ffn_down.weight"),
    }


def _qwen2moe(model: Model) -> Values:
    attention = read_attention(model)
    return {
        "model_type": "qwen2_moe",
        **attention,
        **read_qwen_experts(model),
        "qkv_bias": attention["attention_bias"],
        "norm_topk_prob": model.flag("expert_weights_norm", False),
        "shared_expert_intermediate_size": shared_expert_size(model),
    }


def _qwen3moe(model: Model) -> Values:
    values = {"norm_topk_prob": model.flag("expert_weights_norm", True)}
    # Some converters write a size for the shared expert that this family does not have.
    model.ignore("expert_shared_feed_forward_length")
    return {
        "model_type": "qwen3_moe",
        **read_attention(model),
        **read_qwen_experts(model),
        **values,
    }


def _olmoe(model: Model) -> Values:
    values = {"norm_topk_prob": model.flag("expert_weights_norm", False)}
    return {
        "model_type": "olmoe",
        **read_attention(model),
        **read_experts(model, "num_experts"),
        **values,
    }


def _ernie4_5(model: Model) -> Values:
    attention = read_attention(model)
    return {"model_type": "ernie4_5", "use_bias": attention.pop("attention_bias"), **attention}


def _ernie4_5_moe(model: Model) -> Values:
    size = expert_size(model)
    return _ernie4_5(model) | {
        "model_type": "ernie4_5_moe",
        **read_experts(model, "moe_num_experts", "moe_k"),
        "moe_intermediate_size": size,
        "moe_num_shared_experts": shared_expert_size(model) // size,
        "moe_layer_start_index": model.count("leading_dense_block_count", 0, minimum=0),
        "moe_layer_end_index": max(model.layers_with("ffn_gate_inp.weight"), default=-1),
        "moe_layer_interval": model.count("interleave_moe_layer_step", 1),
    }


def _phi3(model: Model) -> Values:
    trained = model.count("rope.scaling.original_context_length", model.get("context_length"))
    values: Values = {
        "model_type": "phi3",
        **read_attention(model, partial_rope=True),
        "original_max_position_embeddings": trained,
        "sliding_window": model.get("attention.sliding_window") or None,
    }
    factors = {key: model.rope_factors(tensor) for key, tensor in LONGROPE_FACTORS.items()}
    if any(factors.values()):
        scale = model.number("rope.scaling.attn_factor", 1)
        values["rope_scaling"] = {"type": "longrope", "attention_factor": scale, **factors}
    return values


def _minimax_m2(model: Model) -> Values:
    model.require("expert_gating_func", ExpertGatingFuncType.SIGMOID)
    return {
        "model_type": "minimax_m2",
        **read_attention(model, partial_rope=True),
        **read_experts(model, "num_local_experts"),
        "intermediate_size": expert_size(model),
    }


def _gpt_oss(model: Model) -> Values:
    scaling = read_rope(model).get("rope_scaling", {"rope_type": "default"})
    return {
        "model_type": "gpt_oss",
        **read_attention(model),
        **read_experts(model, "num_local_experts"),
        "intermediate_size": expert_size(model),
        "sliding_window": model.count("attention.sliding_window"),
        "rope_scaling": scaling | {"truncate": False},
    }


ARCHITECTURES = {
    "ernie4_5": Architecture(_ernie4_5),
    "ernie4_5-moe": Architecture(_ernie4_5_moe),
    "gpt-oss": Architecture(_gpt_oss),
    "llama": Architecture(_llama, [DEINTERLEAVE_HEADS]),
    "minimax-m2": Architecture(_minimax_m2),
    "olmoe": Architecture(_olmoe),
    "phi3": Architecture(_phi3, names={"ffn_up": "mlp.gate_up_proj"}),
    "qwen2": Architecture(_qwen2),
    "qwen2moe": Architecture(_qwen2moe),
    "qwen3": Architecture(_qwen3),
    "qwen3moe": Architecture(_qwen3moe),
    "smollm3": Architecture(_smollm3, [DEINTERLEAVE_HEADS]),
}
