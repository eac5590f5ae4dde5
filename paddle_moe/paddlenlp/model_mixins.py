"""Mixins for PaddleNLP's decoder stacks and causal language models."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from paddlenlp.transformers.llama.modeling import get_use_casual_mask

from paddle_moe.ops.native import paddle
from paddle_moe.paddlenlp.attention_plan import AttentionPlan, MaskShape, Padding, Rope, rope_at
from paddle_moe.paddlenlp.layer_mixins import KeysAndValues
from paddle_moe.paddlenlp.stacked_experts import FLOAT_TYPES

Cache = Sequence[KeysAndValues | None]

_MAX_GPU_HEAD_DIM = 256
# With one of these, Llama ignores the mask or has no RoPE table of the usual form.
_UNPLANNED_OPTIONS = ("alibi", "use_long_sequence_strategies", "use_flash_attention_for_generation")


class Decoder(paddle.nn.Layer):
    """Plans attention once for all layers. Without a plan, they run PaddleNLP's code."""

    def forward(
        self,
        input_ids: paddle.Tensor | None = None,
        position_ids: paddle.Tensor | None = None,
        attention_mask: paddle.Tensor | None = None,
        inputs_embeds: paddle.Tensor | None = None,
        use_cache: bool | None = None,
        past_key_values: Cache | None = None,
        *more: Any,
        **options: Any,
    ) -> Any:
        tokens = inputs_embeds if input_ids is None else input_ids
        # Malformed inputs go to PaddleNLP, which has the error messages for them.
        if tokens is not None and tokens.ndim >= 2:
            batch, q_len = tokens.shape[0], tokens.shape[1]
            past = past_key_values[0] if past_key_values else None
            shape = batch, q_len, q_len if past is None else q_len + past[0].shape[1]
            attention_mask = self._apply_window(attention_mask, shape)
            if self._can_plan() and not self._needs_gradient(tokens, past_key_values):
                position_ids = self._planned(position_ids, attention_mask, shape)
        inputs = input_ids, position_ids, attention_mask, inputs_embeds, use_cache, past_key_values
        return self.stock_forward(*inputs, *more, **options)

    def _apply_window(self, mask: paddle.Tensor | None, shape: MaskShape) -> paddle.Tensor | None:
        """Masks the keys outside the sliding window, in a family that has one."""
        return mask

    def _can_plan(self) -> bool:
        weight, attention = self.norm.weight, self.layers[0].self_attn
        return (
            paddle.in_dynamic_mode()
            and not paddle.is_autocast_enabled()
            and weight.dtype in FLOAT_TYPES
            and (weight.place.is_cpu_place() or attention.head_dim <= _MAX_GPU_HEAD_DIM)
            and not any(getattr(self.config, option, False) for option in _UNPLANNED_OPTIONS)
            and not get_use_casual_mask()
        )

    def _needs_gradient(self, tokens: paddle.Tensor, cache: Cache | None) -> bool:
        if not paddle.is_grad_enabled():
            return False
        cached = [tensor for layer in cache or () for tensor in layer or ()]
        return not all(tensor.stop_gradient for tensor in (tokens, *cached, *self.parameters()))

    def _planned(
        self, positions: paddle.Tensor | None, mask: paddle.Tensor | None, shape: MaskShape
    ) -> paddle.Tensor | None:
        """Returns the positions, with a plan attached if our attention op supports the mask."""
        batch, q_len, kv_len = shape
        if positions is None:
            # PaddleNLP counts from 0 even after a cache.
            positions = paddle.arange(q_len).expand([batch, q_len])
        if batch * q_len == 0 or positions.ndim != 2:
            return positions
        padding = Padding.of(mask, shape, self.norm.weight.place)
        if padding is None:
            return positions
        frees_past = getattr(self.config, "immediate_clear_past_key_value", False)
        plan = AttentionPlan(padding, self._rope(positions, kv_len), frees_past)
        return plan.attached_to(positions)

    def _rope(self, positions: paddle.Tensor, kv_len: int) -> Rope:
        values = positions.numpy()
        # Paddle does not check an index, and counts a negative one from the end.
        rows = int(max(values.max() + 1, -values.min()))
        embedding = self.layers[0].self_attn.rotary_emb
        # The first argument only sets the dtype of the tables.
        cosines, sines = embedding(self.norm.weight, seq_len=max(rows, kv_len))
        if rows > cosines.shape[1]:
            raise ValueError(
                f"position_ids run from {values.min()} to {values.max()}, but "
                f"max_position_embeddings gives the model {cosines.shape[1]} positions"
            )
        return rope_at(positions, cosines, sines)


class SlidingWindowDecoder(Decoder):
    """Honours `sliding_window`, which PaddleNLP's Mixtral ignores."""

    def _apply_window(self, mask: paddle.Tensor | None, shape: MaskShape) -> paddle.Tensor | None:
        window = self.config.sliding_window
        if not window:
            return mask
        batch, q_len, kv_len = shape
        cached = kv_len - q_len
        bias = self._prepare_decoder_attention_mask(mask, (batch, q_len), cached, paddle.float32)
        distances = paddle.arange(cached, kv_len).unsqueeze(1) - paddle.arange(kv_len)
        return paddle.logical_and(bias == 0, distances < window)


class CausalLM(paddle.nn.Layer):
    @staticmethod
    def prepare_attention_mask_for_generation(
        input_ids: paddle.Tensor, pad_token_id: int | None, eos_token_id: int | list[int] | None
    ) -> paddle.Tensor:
        """PaddleNLP's default is an additive mask, which these models cannot read."""
        end_ids = [] if eos_token_id is None else eos_token_id
        if pad_token_id is None or np.isin(pad_token_id, end_ids):
            return paddle.ones_like(input_ids)
        return (input_ids != pad_token_id).astype(input_ids.dtype)


class MoeCausalLM(CausalLM):
    def forward(
        self,
        input_ids: paddle.Tensor | None = None,
        position_ids: paddle.Tensor | None = None,
        attention_mask: paddle.Tensor | None = None,
        *more: Any,
        **options: Any,
    ) -> Any:
        # The auxiliary loss multiplies floats by the mask, and Paddle promotes no integer or bool.
        if attention_mask is not None:
            attention_mask = attention_mask.astype("float32")
        return self.stock_forward(input_ids, position_ids, attention_mask, *more, **options)
