"""A small language model built on `MoE`, which can be saved as a `bigmac` checkpoint."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from paddle_moe import ops
from paddle_moe.layers import MoE
from paddle_moe.ops.native import paddle

_NORM_EPSILON, _ROPE_BASE = 1e-6, 10000.0


def _matrix(layer: paddle.nn.Layer, outputs: int, inputs: int) -> paddle.Tensor:
    normal = paddle.nn.initializer.Normal(std=inputs**-0.5)
    return layer.create_parameter([outputs, inputs], default_initializer=normal)


def _norm(layer: paddle.nn.Layer, width: int) -> paddle.Tensor:
    return layer.create_parameter([width], default_initializer=paddle.nn.initializer.Constant(1))


class Block(paddle.nn.Layer):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        hidden, self.heads = config["hidden_size"], config["num_attention_heads"]
        self.attention_norm, self.mlp_norm = _norm(self, hidden), _norm(self, hidden)
        self.q, self.k, self.v, self.o = (_matrix(self, hidden, hidden) for _ in range(4))
        self.mlp = MoE(
            hidden,
            config["intermediate_size"],
            config["num_experts"],
            config["num_experts_per_tok"],
            latent_size=config["moe_latent_size"],
            gated=config["gated_experts"],
        )

    def forward(self, x: paddle.Tensor, rope: list[paddle.Tensor]) -> tuple[paddle.Tensor, ...]:
        normed, (cosines, sines) = ops.rms_norm(x, self.attention_norm, _NORM_EPSILON), rope
        q, k, v = (
            ops.linear(normed, w).unflatten(-1, [self.heads, -1]) for w in (self.q, self.k, self.v)
        )
        q, k = (h * cosines + paddle.roll(h, h.shape[-1] // 2, -1) * sines for h in (q, k))
        x = x + ops.linear(ops.attention(q, k, v).flatten(2), self.o)
        mixed, balance = self.mlp(
            ops.rms_norm(x, self.mlp_norm, _NORM_EPSILON), return_balance_loss=True
        )
        return x + mixed, balance

    def checkpoint_tensors(self) -> dict[str, paddle.Tensor]:
        mlp = self.mlp
        tensors = {f"self_attn.{name}_proj": getattr(self, name) for name in "qkvo"}
        tensors["input_layernorm"] = self.attention_norm
        tensors["post_attention_layernorm"] = self.mlp_norm
        tensors["mlp.gate"] = mlp.router
        if mlp.latent_size:
            tensors |= {"mlp.descend": mlp.descend, "mlp.ascend": mlp.ascend}
        fused = ["gate_proj", "up_proj"] if mlp.gated else ["up_proj"]
        for expert in range(mlp.num_experts):
            parts = [*paddle.split(mlp.gate_up[expert], len(fused)), mlp.down[expert]]
            for name, part in zip([*fused, "down_proj"], parts, strict=True):
                tensors[f"mlp.experts.{expert}.{name}"] = part
        return tensors


class LanguageModel(paddle.nn.Layer):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config: dict[str, Any] = config | {
            "model_type": "bigmac",
            "format_version": 1,
            "tie_word_embeddings": True,
            "rms_norm_eps": _NORM_EPSILON,
            "rope_theta": _ROPE_BASE,
        }
        self.embedding = _matrix(self, config["vocab_size"], config["hidden_size"])
        self.blocks = paddle.nn.LayerList(Block(config) for _ in range(config["num_hidden_layers"]))
        self.norm = _norm(self, config["hidden_size"])

    def forward(self, ids: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
        """Returns the logits, and the layers' mean balance loss."""
        heads = self.config["num_attention_heads"]
        pairs = self.config["hidden_size"] // heads // 2
        angles = np.outer(np.arange(ids.shape[1]), _ROPE_BASE ** -(np.arange(pairs) / pairs))
        # The tables are tiled over the batch and the heads, as Paddle broadcasts slowly on CPU.
        rope = [
            paddle.to_tensor(
                np.tile(np.hstack(halves)[:, None].astype(np.float32), (len(ids), 1, heads, 1))
            )
            for halves in ([np.cos(angles)] * 2, [-np.sin(angles), np.sin(angles)])
        ]
        x, losses = paddle.nn.functional.embedding(ids, self.embedding), []
        for block in self.blocks:
            x, loss = block(x, rope)
            losses.append(loss)
        logits = ops.linear(ops.rms_norm(x, self.norm, _NORM_EPSILON), self.embedding)
        return logits, paddle.stack(losses).mean()

    def save(self, folder: Path) -> None:
        tensors = {"embed_tokens": self.embedding, "norm": self.norm}
        for index, block in enumerate(self.blocks):
            tensors |= {f"layers.{index}.{k}": v for k, v in block.checkpoint_tensors().items()}
        folder.mkdir(parents=True, exist_ok=True)
        arrays = {f"model.{name}.weight": tensor.numpy() for name, tensor in tensors.items()}
        save_file(arrays, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self.config, indent=1))
