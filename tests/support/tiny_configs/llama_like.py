"""The families whose layers are attention or MLA, and then an MLP or experts, as in Llama."""

VOCABULARY = 261
BOS, EOS, END_OF_TURN = 256, 257, 258

LLAMA = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "torch_dtype": "float32",
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
YARN_ROPE = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
_GRANITE = {
    **LLAMA,
    "model_type": "granitemoe",
    "intermediate_size": 40,
    "num_local_experts": 7,
    "num_experts_per_tok": 3,
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.5,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
}
_QWEN = {**LLAMA, "num_hidden_layers": 3, "use_sliding_window": True, "sliding_window": 50}
_EXPERTS = {"moe_intermediate_size": 22, "num_experts_per_tok": 3}
DEEPSEEK = {
    **LLAMA,
    **_EXPERTS,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.7,
    "n_group": 4,
    "topk_group": 2,
    "kv_lora_rank": 34,
    "q_lora_rank": 26,
    "qk_nope_head_dim": 14,
    "qk_rope_head_dim": 10,
    "v_head_dim": 18,
    "attention_bias": True,
    "rope_scaling": {**YARN_ROPE, "type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.707},
}
_GLM = {
    **LLAMA,
    **_EXPERTS,
    "model_type": "glm4_moe",
    "head_dim": 20,
    "n_routed_experts": 9,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
}
_ERNIE = {**LLAMA, "model_type": "ernie4_5", "head_dim": 22, "use_bias": True}
_SMOLLM3 = {"model_type": "smollm3", "pad_token_id": None}
CONFIGS = {
    "llama": LLAMA,
    "llama_biased": {
        **LLAMA,
        "attention_bias": True,
        "mlp_bias": True,
        "head_dim": 20,
        "num_key_value_heads": 6,
        "hidden_act": "gelu_pytorch_tanh",
        "torch_dtype": "float16",
    },
    "llama_old_theta": {**LLAMA, "rope_theta": 500000.0, "rope_scaling": None},
    "llama_new_theta": {
        **LLAMA,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500000},
    },
    "llama_linear": {**LLAMA, "rope_scaling": {"type": "linear", "factor": 2.0}},
    "llama3": {
        **LLAMA,
        "rope_theta": 5e5,
        "rope_scaling": _LLAMA3_ROPE,
        "tie_word_embeddings": True,
    },
    "llama_yarn": {**LLAMA, "rope_parameters": {**YARN_ROPE, "rope_theta": 10000.0}},
    "llama_yarn_tuned": {
        **LLAMA,
        "rope_scaling": {
            **YARN_ROPE,
            "beta_fast": 8,
            "beta_slow": 2,
            "mscale": 1.3,
            "mscale_all_dim": 0.7,
            "truncate": False,
        },
    },
    "granite": _GRANITE,
    # Widths in whole 16-byte chunks, which a GPU's matrix instructions need.
    "llama_aligned": {**LLAMA, "head_dim": 24, "intermediate_size": 104},
    "granite_aligned": {**_GRANITE, "num_attention_heads": 3, "num_key_value_heads": 1},
    "granite_stacked_names": {**_GRANITE, "tie_word_embeddings": False, "attention_bias": True},
    "mistral": {**LLAMA, "model_type": "mistral", "head_dim": 20, "sliding_window": 37},
    "mixtral": {
        **LLAMA,
        "model_type": "mixtral",
        "intermediate_size": 34,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
    },
    "qwen2": {**_QWEN, "model_type": "qwen2", "max_window_layers": 2, "tie_word_embeddings": True},
    "qwen3": {
        **_QWEN,
        "model_type": "qwen3",
        "head_dim": 20,
        "attention_bias": True,
        "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    },
    "qwen2_moe": {
        **_QWEN,
        **_EXPERTS,
        "model_type": "qwen2_moe",
        "num_experts": 7,
        "shared_expert_intermediate_size": 50,
        "mlp_only_layers": [1],
        "max_window_layers": 2,
    },
    "qwen3_moe": {
        **_QWEN,
        **_EXPERTS,
        "model_type": "qwen3_moe",
        "num_experts": 7,
        "head_dim": 16,
        "norm_topk_prob": True,
        "decoder_sparse_step": 2,
    },
    "olmoe": {
        **LLAMA,
        "model_type": "olmoe",
        "intermediate_size": 22,
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "attention_bias": True,
    },
    "deepseek_v2": {
        **DEEPSEEK,
        "model_type": "deepseek_v2",
        "topk_method": "group_limited_greedy",
    },
    "deepseek_v2_lite": {
        **DEEPSEEK,
        "model_type": "deepseek_v2",
        "topk_method": "greedy",
        "q_lora_rank": None,
        "attention_bias": False,
        "kv_lora_rank": 40,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 24,
        "moe_intermediate_size": 24,
    },
    "deepseek_v3": {**DEEPSEEK, "model_type": "deepseek_v3"},
    "glm4_moe": {**_GLM, "use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 2.5},
    "glm4_moe_grouped": {
        **_GLM,
        "n_group": 3,
        "topk_group": 2,
        "norm_topk_prob": False,
        "rope_parameters": {**YARN_ROPE, "rope_theta": 1e6, "partial_rotary_factor": 0.3},
    },
    "smollm3": {**LLAMA, **_SMOLLM3, "num_hidden_layers": 5, "mlp_bias": True},
    "smollm3_windowed": {
        **_QWEN,
        **_SMOLLM3,
        "no_rope_layers": [0, 1, 0],
        "attention_bias": True,
        "tie_word_embeddings": False,
    },
    "ernie4_5": _ERNIE,
    "ernie4_5_moe": {
        **_ERNIE,
        "model_type": "ernie4_5_moe",
        "num_hidden_layers": 3,
        "tie_word_embeddings": False,
        "moe_intermediate_size": 22,
        "moe_num_experts": 7,
        "moe_num_shared_experts": 2,
        "moe_k": 3,
        "moe_layer_start_index": 1,
        "moe_layer_end_index": 1,
    },
}
# Where only some layers have experts.
SPARSE_LAYERS = {
    "qwen2_moe": [0, 2],
    **{
        name: [1]
        for name in CONFIGS
        if name.startswith(("qwen3_moe", "deepseek", "glm", "ernie4_5_moe"))
    },
}

# Real shapes, whose rotations are compared at the end of the context.
LONG_CONTEXT_CONFIGS = {
    name: {**LLAMA, "head_dim": 128, "max_position_embeddings": 131072, **rope}
    for name, rope in {
        "plain": {"rope_theta": 1.5e6},
        "llama3": {
            "rope_theta": 5e5,
            "rope_scaling": {**_LLAMA3_ROPE, "original_max_position_embeddings": 8192},
        },
        "yarn": {
            "rope_theta": 1e6,
            "rope_scaling": {**YARN_ROPE, "original_max_position_embeddings": 32768},
        },
    }.items()
}


def linear(name, outputs, inputs, bias=False):
    return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {})


def mlp(prefix, hidden, width, bias=False, names=("gate_proj", "up_proj", "down_proj")):
    sides = [(width, hidden), (width, hidden), (hidden, width)]
    parts = [linear(prefix + name, *side, bias) for name, side in zip(names, sides, strict=True)]
    return parts[0] | parts[1] | parts[2]


def latent_attention(config):
    hidden, heads, rank = (
        config["hidden_size"],
        config["num_attention_heads"],
        config["kv_lora_rank"],
    )
    nope, rope, value = (config[f"{part}_head_dim"] for part in ("qk_nope", "qk_rope", "v"))
    bias, query_rank = config["attention_bias"], config["q_lora_rank"]
    queries = linear("q_proj", heads * (nope + rope), hidden)
    if query_rank:
        queries = {
            **linear("q_a_proj", query_rank, hidden, bias),
            "q_a_layernorm.weight": (query_rank,),
            **linear("q_b_proj", heads * (nope + rope), query_rank),
        }
    return {
        **queries,
        **linear("kv_a_proj_with_mqa", rank + rope, hidden, bias),
        "kv_a_layernorm.weight": (rank,),
        **linear("kv_b_proj", heads * (nope + value), rank),
        **linear("o_proj", hidden, heads * value, bias),
    }


def _attention(config):
    family, hidden = config["model_type"], config["hidden_size"]
    if family.startswith("deepseek"):
        return latent_attention(config)
    head = config.get("head_dim", hidden // config["num_attention_heads"])
    q, kv = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    bias = config.get("attention_bias") or config.get("use_bias")
    shapes = {}
    for name, outputs in (("q_proj", q), ("k_proj", kv), ("v_proj", kv)):
        shapes |= linear(name, outputs, hidden, bias or family.startswith("qwen2"))
    if family == "olmoe":
        shapes |= {"q_norm.weight": (q,), "k_norm.weight": (kv,)}
    if family.startswith("qwen3") or config.get("use_qk_norm"):
        shapes |= {"q_norm.weight": (head,), "k_norm.weight": (head,)}
    return shapes | linear("o_proj", hidden, q, bias and family != "glm4_moe")


def _feed_forward(name, config, layer):
    family, hidden, width = config["model_type"], config["hidden_size"], config["intermediate_size"]
    keys = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
    experts = next((config[key] for key in keys if key in config), 0)
    bias = config.get("mlp_bias") or config.get("use_bias")
    if not experts or layer not in SPARSE_LAYERS.get(name, [layer]):
        return mlp("mlp.", hidden, width, bias)
    if family == "granitemoe":
        names = ["router.layer.weight", "input_linear.weight", "output_linear.weight"]
        if name == "granite_stacked_names":
            names = ["router.weight", "experts.gate_up_proj", "experts.down_proj"]
        sides = [(experts, hidden), (experts, 2 * width, hidden), (experts, hidden, width)]
        return {f"block_sparse_moe.{n}": side for n, side in zip(names, sides, strict=True)}

    block, names = "mlp", ("gate_proj", "up_proj", "down_proj")
    if family == "mixtral":
        block, names = "block_sparse_moe", ("w1", "w3", "w2")
    width = config.get("moe_intermediate_size", width)
    shapes = linear(f"{block}.gate", experts, hidden)
    for expert in range(experts):
        shapes |= mlp(f"{block}.experts.{expert}.", hidden, width, names=names)
    if shared := config.get("n_shared_experts") or config.get("moe_num_shared_experts"):
        shapes |= mlp("mlp.shared_experts.", hidden, shared * width, bias)
    if family == "qwen2_moe":
        shapes |= mlp("mlp.shared_expert.", hidden, config["shared_expert_intermediate_size"])
        shapes |= linear("mlp.shared_expert_gate", 1, hidden)
    if family in ("deepseek_v3", "glm4_moe"):
        shapes["mlp.gate.e_score_correction_bias"] = (experts,)
    if family == "ernie4_5_moe":
        shapes["mlp.moe_statics.e_score_correction_bias"] = (1, experts)
    return shapes


def tensor_shapes(name, config):
    hidden, vocabulary = config["hidden_size"], config["vocab_size"]
    shapes = {"model.embed_tokens.weight": (vocabulary, hidden), "model.norm.weight": (hidden,)}
    if not config.get("tie_word_embeddings", config["model_type"].startswith(("ernie", "smol"))):
        shapes |= linear("lm_head", vocabulary, hidden, config.get("use_bias"))
    for index in range(config["num_hidden_layers"]):
        layer = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
        layer |= {f"self_attn.{part}": shape for part, shape in _attention(config).items()}
        layer |= _feed_forward(name, config, index)
        shapes |= {f"model.layers.{index}.{part}": shape for part, shape in layer.items()}
    return shapes
