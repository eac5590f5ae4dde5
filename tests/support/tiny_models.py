"""Tiny checkpoints with awkward sizes, made from a seed. tools/make_expectations.py runs
transformers on the same ones."""

import json
import zlib
from pathlib import Path

import ml_dtypes  # noqa: F401
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.support.tiny_configs import CONFIGS, adjust, stored_config, tensor_shapes
from tests.support.tiny_configs.llama_like import (
    BOS,
    END_OF_TURN,
    EOS,
    LONG_CONTEXT_CONFIGS,
    VOCABULARY,
)

__all__ = ["BOS", "CONFIGS", "END_OF_TURN", "EOS", "LONG_CONTEXT_CONFIGS", "VOCABULARY"]

DATA = Path(__file__).parent.parent / "data"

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


def weights(name, config=None):
    tensors = {}
    for tensor, shape in tensor_shapes(name, CONFIGS[name] | (config or {})).items():
        # RandomState, as its stream is fixed for all versions of NumPy.
        values = np.random.RandomState(zlib.crc32(tensor.encode())).standard_normal(shape)
        values = 1 + 0.3 * values if "norm" in tensor else values * 1.5 * shape[-1] ** -0.5
        tensors[tensor] = adjust(name, tensor, values).astype(CONFIGS[name]["torch_dtype"])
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
    (folder / "config.json").write_text(json.dumps(stored_config(name, config), indent=1))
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
