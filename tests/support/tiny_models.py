"""Tiny checkpoints with awkward sizes, made from a seed. tools/make_expectations.py runs
transformers on the same ones."""

import json
import zlib
from pathlib import Path

import ml_dtypes  # noqa: F401
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

DATA = Path(__file__).parent.parent / "data"
VOCABULARY = 261
BOS, EOS, END_OF_TURN = 256, 257, 258

_LLAMA = {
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
_YARN_ROPE = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
_GRANITE = {
    **_LLAMA,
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
CONFIGS = {
    "llama": _LLAMA,
    "llama_biased": {
        **_LLAMA,
        "attention_bias": True,
        "mlp_bias": True,
        "head_dim": 20,
        "num_key_value_heads": 6,
        "hidden_act": "gelu_pytorch_tanh",
        "torch_dtype": "float16",
    },
    "llama_old_theta": {**_LLAMA, "rope_theta": 500000.0, "rope_scaling": None},
    "llama_new_theta": {
        **_LLAMA,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500000},
    },
    "llama_linear": {**_LLAMA, "rope_scaling": {"type": "linear", "factor": 2.0}},
    "llama3": {
        **_LLAMA,
        "rope_theta": 5e5,
        "rope_scaling": _LLAMA3_ROPE,
        "tie_word_embeddings": True,
    },
    "llama_yarn": {**_LLAMA, "rope_parameters": {**_YARN_ROPE, "rope_theta": 10000.0}},
    "llama_yarn_tuned": {
        **_LLAMA,
        "rope_scaling": {
            **_YARN_ROPE,
            "beta_fast": 8,
            "beta_slow": 2,
            "mscale": 1.3,
            "mscale_all_dim": 0.7,
            "truncate": False,
        },
    },
    "granite": _GRANITE,
    # Widths in whole 16-byte chunks, which a GPU's matrix instructions need.
    "llama_aligned": {**_LLAMA, "head_dim": 24, "intermediate_size": 104},
    "granite_aligned": {**_GRANITE, "num_attention_heads": 3, "num_key_value_heads": 1},
    "granite_stacked_names": {**_GRANITE, "tie_word_embeddings": False, "attention_bias": True},
}

# Real shapes, whose rotations are compared at the end of the context.
LONG_CONTEXT_CONFIGS = {
    name: {**_LLAMA, "head_dim": 128, "max_position_embeddings": 131072, **rope}
    for name, rope in {
        "plain": {"rope_theta": 1.5e6},
        "llama3": {
            "rope_theta": 5e5,
            "rope_scaling": {**_LLAMA3_ROPE, "original_max_position_embeddings": 8192},
        },
        "yarn": {
            "rope_theta": 1e6,
            "rope_scaling": {**_YARN_ROPE, "original_max_position_embeddings": 32768},
        },
    }.items()
}

CHAT_TEMPLATE = """{{ bos_token }}
{%- if tools %}{{ tools | tojson }}{% endif %}
{% for message in messages %}
    {% if message.role == 'skip' %}{% continue %}{% endif %}
[{{ message.role }}]{% generation %}{{ message.content }}{% endgeneration %}<turn>
{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}"""
CHAT = [
    {"role": "system", "content": "Be <brief> & kind."},
    {"role": "skip", "content": "unseen"},
    {"role": "user", "content": "你好 🙂"},
]
CHAT_TOOLS = [{"name": "天气", "description": "a < b & 'c'"}]

# It crosses two block edges. Logits are stored for these of its positions.
PROMPT = np.random.RandomState(1).randint(VOCABULARY, size=140).tolist()
STORED_POSITIONS = [0, 1, 7, 63, 64, 65, 127, 128, 139]
GREEDY_TOKENS = 12


def _shapes(name):
    config = CONFIGS[name]
    hidden, width = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", hidden // config["num_attention_heads"])
    q, kv = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layer = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}

    def add_linear(prefix, bias, **matrices):
        for part, shape in matrices.items():
            layer[f"{prefix}.{part}_proj.weight"] = shape
            if config.get(bias):
                layer[f"{prefix}.{part}_proj.bias"] = shape[:1]

    add_linear(
        "self_attn", "attention_bias", q=(q, hidden), k=(kv, hidden), v=(kv, hidden), o=(hidden, q)
    )
    if experts := config.get("num_local_experts"):
        names = ["router.layer.weight", "input_linear.weight", "output_linear.weight"]
        if name == "granite_stacked_names":
            names = ["router.weight", "experts.gate_up_proj", "experts.down_proj"]
        shapes = [(experts, hidden), (experts, 2 * width, hidden), (experts, hidden, width)]
        layer |= {f"block_sparse_moe.{n}": shape for n, shape in zip(names, shapes, strict=True)}
    else:
        add_linear(
            "mlp", "mlp_bias", gate=(width, hidden), up=(width, hidden), down=(hidden, width)
        )

    shapes = {"model.embed_tokens.weight": (VOCABULARY, hidden), "model.norm.weight": (hidden,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (VOCABULARY, hidden)
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{part}": shape for part, shape in layer.items()}
    return shapes


def weights(name):
    tensors = {}
    for tensor, shape in _shapes(name).items():
        # RandomState, as its stream is fixed for all versions of NumPy.
        values = np.random.RandomState(zlib.crc32(tensor.encode())).standard_normal(shape)
        values = 1 + 0.3 * values if "norm" in tensor else values * 1.5 * shape[-1] ** -0.5
        tensors[tensor] = values.astype(CONFIGS[name]["torch_dtype"])
    return tensors


def _write_tokenizer(folder):
    """One token for each byte, and a BOS that it adds by itself."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<turn>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": {"__type": "AddedToken", "content": "</s>"},
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=1))


def write(name, folder, *, config=None, tensors=None, shards=1, tokenizer=True):
    """`config` is merged into the model's; `tensors` replaces its weights."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name] | (config or {}), indent=1))
    tensors = weights(name) if tensors is None else tensors
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    else:
        files = {
            tensor: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors"
            for i, tensor in enumerate(tensors)
        }
        for file in set(files.values()):
            save_file({t: tensors[t] for t in tensors if files[t] == file}, folder / file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    if tokenizer:
        _write_tokenizer(folder)
    return folder


def expectations():
    return np.load(DATA / "tiny_models.npz")
