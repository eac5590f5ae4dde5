"""A model in which no layer is like another, against a float64 forward pass written here."""

import zlib

import numpy as np
import pytest

from paddle_moe import LLM, SamplingParams
from paddle_moe.config import Config
from paddle_moe.decoder.rope import read_rope
from paddle_moe.decoder.spec import AttentionSpec, DecoderSpec, LayerSpec, MlpSpec, NormSpec
from paddle_moe.models import llama
from tests.support import tiny_models
from tests.support.tiny_models import PROMPT, VOCABULARY

HIDDEN = 40
# Attention as (heads, KV heads, head_dim, RoPE base, window); MLP size; epsilon; residual scale.
LAYERS = [
    ((4, 2, 16, 100.0, 20), 24, 1e-6, 1.0),
    ((3, 1, 24, None, None), None, 0.3, 0.5),
    (None, 56, 1e-2, 2.0),
    ((2, 2, 8, 1e4, 70), 32, 1e-5, 1.0),
    ((6, 3, 10, 1e4, None), 16, 1e-5, 1.0),
    (None, 8, 1e-5, 1.0),
]


def describe(_):
    layers = []
    for attention, mlp, epsilon, scale in LAYERS:
        if attention:
            heads, kv_heads, head_dim, base, window = attention
            rope = base and read_rope(Config({"rope_theta": base}, "config"), head_dim)
            attention = AttentionSpec(heads, kv_heads, head_dim, rope, window)
        norms = NormSpec("first_norm", epsilon), NormSpec("second_norm", 2 * epsilon, offset=1)
        layers.append(LayerSpec(norms[0], attention, norms[1], mlp and MlpSpec(mlp, "relu"), scale))
    return DecoderSpec(VOCABULARY, HIDDEN, 1024, tuple(layers), NormSpec("last_norm", 0.1))


def forward(token_ids):
    """The logits, and the tensors that were made up for them."""
    tensors, positions = {}, np.arange(len(token_ids))

    def weight(name, *shape):
        values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape)
        values = values * shape[1] ** -0.5 if len(shape) == 2 else 1 + 0.3 * values
        return tensors.setdefault(f"{name}.weight", values.astype(np.float32)).astype(np.float64)

    def linear(x, name, outputs):
        return x @ weight(name, outputs, x.shape[1]).T

    def norm(x, name, epsilon, offset=0):
        return (
            x / np.sqrt((x**2).mean(1, keepdims=True) + epsilon) * (offset + weight(name, HIDDEN))
        )

    def attend(x, prefix, heads, kv_heads, head_dim, base, window):
        q, k, v = (
            linear(x, f"{prefix}{name}_proj", count * head_dim)
            .reshape(len(x), count, head_dim)
            .repeat(heads // count, axis=1)
            for name, count in (("q", heads), ("k", kv_heads), ("v", kv_heads))
        )
        if base:
            half = head_dim // 2
            rotation = np.exp(1j * positions[:, None, None] * base ** (-np.arange(half) / half))
            q, k = ((each[..., :half] + 1j * each[..., half:]) * rotation for each in (q, k))
        scores = np.exp(np.einsum("qhc,khc->hqk", q, k.conj()).real / head_dim**0.5)
        distance = positions[:, None] - positions
        scores *= (distance >= 0) & (distance < (window or len(x)))
        mixed = np.einsum("hqk,khc->qhc", scores / scores.sum(2, keepdims=True), v)
        return linear(mixed.reshape(len(x), -1), f"{prefix}o_proj", HIDDEN)

    x = weight("model.embed_tokens", VOCABULARY, HIDDEN)[token_ids]
    for index, (attention, mlp, epsilon, scale) in enumerate(LAYERS):
        prefix = f"model.layers.{index}."
        if attention:
            h = norm(x, f"{prefix}first_norm", epsilon)
            x = x + scale * attend(h, f"{prefix}self_attn.", *attention)
        if mlp:
            h = norm(x, f"{prefix}second_norm", 2 * epsilon, offset=1)
            gate, up = (linear(h, f"{prefix}mlp.{name}_proj", mlp) for name in ("gate", "up"))
            x = x + scale * linear(gate.clip(0) * up, f"{prefix}mlp.down_proj", HIDDEN)
    return linear(norm(x, "model.last_norm", 0.1), "lm_head", VOCABULARY), tensors


@pytest.mark.parametrize("max_step_tokens", [33, 1024])
def test_layers_that_differ(tmp_path, monkeypatch, backend, max_step_tokens):
    monkeypatch.setattr(llama, "describe", describe)
    expected, tensors = forward(PROMPT)
    folder = tiny_models.write("llama", tmp_path, tensors=tensors)
    llm = LLM(folder, dtype="float32", max_step_tokens=max_step_tokens)
    np.testing.assert_allclose(llm.logits(PROMPT), expected, atol=1e-4)
    [answer] = llm.generate([PROMPT], SamplingParams(5, ignore_eos=True))
    assert answer.token_ids == forward(PROMPT + answer.token_ids)[0][-6:-1].argmax(1).tolist()
