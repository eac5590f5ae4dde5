"""Folders written by PaddleNLP's own `save_pretrained`."""

import json

import numpy as np
from paddlenlp import transformers

from paddle_moe.ops.native import paddle
from tests.paddlenlp_plugin import stock_models
from tests.support import paddlenlp_tokenizers, tiny_models

TURNS = {
    "system": "Be brief.\n",
    "conversation": ["[{{index}}] {{user}}\n", "> {{bot}}\n"],
    "query": "[{{index}}] {{query}}\n> ",
}


def with_tokenizer(folder, family="Llama", tokenizer="llama2", turns=None):
    """Saves a tokenizer and a model in `folder`, and returns the model."""
    vocabulary = len(paddlenlp_tokenizers.write(tokenizer, folder))
    model = stock_models.build(family, vocab_size=vocabulary, max_position_embeddings=256)
    model.save_pretrained(str(folder))
    if turns:
        (folder / "chat_template.json").write_text(json.dumps(turns))
    return model


def tiny_twin(name, stock_name, folder, **options):
    """One of the tiny models that transformers was run on, in PaddleNLP's class for it."""
    config = tiny_models.CONFIGS[name] | options
    family = config.pop("model_type")
    model = getattr(transformers, f"{stock_name}ForCausalLM")(
        getattr(transformers, f"{stock_name}Config")(**config)
    )
    state = {
        tensor.replace("model.", f"{family}."): np.ascontiguousarray(
            values if "embed" in tensor else values.T
        )
        for tensor, values in tiny_models.weights(name).items()
    }
    assert model.set_state_dict(state) == ([], [])
    model.save_pretrained(str(folder))
    return folder


def stock_logits(model, ids):
    tokens = paddle.to_tensor([ids])
    return model(tokens, attention_mask=paddle.ones_like(tokens))[0][0].numpy()
