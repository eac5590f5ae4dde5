"""Mixins for PaddleNLP's layers. Where our ops do not apply, they call `stock_forward`."""

from typing import Any

from paddle_moe import ops
from paddle_moe.ops.native import paddle
from paddle_moe.paddlenlp.attention_plan import AttentionPlan
from paddle_moe.paddlenlp.stacked_experts import FLOAT_TYPES, has_hooks

KeysAndValues = tuple[paddle.Tensor, paddle.Tensor]


def _apply_linear(owner: paddle.nn.Layer, name: str, x: paddle.Tensor) -> paddle.Tensor:
    """Runs Paddle's own kernel, without the wrappers that take a tenth of a small model's step."""
    layer = owner._sub_layers[name]
    if (
        type(layer) is paddle.nn.Linear
        and not has_hooks(layer)
        and (weight := layer._parameters["weight"]).dtype == x.dtype
    ):
        return paddle._C_ops.linear(x, weight, layer.bias)
    return layer(x)


class Norm(paddle.nn.Layer):
    def forward(self, hidden_states: paddle.Tensor) -> paddle.Tensor:
        weight = self.weight
        if (
            not paddle.in_dynamic_mode()
            or (
                paddle.is_grad_enabled()
                and not (hidden_states.stop_gradient and weight.stop_gradient)
            )
            or hidden_states.dtype != weight.dtype
            or weight.dtype not in FLOAT_TYPES
        ):
            return self.stock_forward(hidden_states)
        return ops.rms_norm(hidden_states, weight, self.variance_epsilon)


class Attention(paddle.nn.Layer):
    def forward(
        self,
        hidden_states: paddle.Tensor,
        position_ids: paddle.Tensor | None = None,
        past_key_value: KeysAndValues | None = None,
        attention_mask: paddle.Tensor | None = None,
        output_attentions: bool = False,
        use_cache: bool = False,
        *more: Any,
        **options: Any,
    ) -> Any:
        plan = AttentionPlan.carried_by(position_ids)
        if (
            plan is None
            or output_attentions
            or (self.training and getattr(self.config, "attention_dropout", 0))
            # The only other tensor arguments are alibi and attn_mask_startend_row_indices.
            or any(isinstance(value, paddle.Tensor) for value in (*more, *options.values()))
        ):
            inputs = hidden_states, position_ids, past_key_value, attention_mask
            return self.stock_forward(*inputs, output_attentions, use_cache, *more, **options)

        q, k, v = self._project(hidden_states)
        q, k = plan.rotate(q), plan.rotate(k)
        if past_key_value is not None:
            k = paddle.concat([past_key_value[0], k], axis=1)
            v = paddle.concat([past_key_value[1], v], axis=1)
            if plan.frees_past:
                for past in past_key_value:
                    past._clear_data()
        out = _apply_linear(self, "o_proj", plan.padding.attend(q, k, v).flatten(2))
        return (out, (k, v)) if use_cache else out

    def _project(self, x: paddle.Tensor) -> list[paddle.Tensor]:
        batch, seq_len, _ = x.shape
        head_dim = self.head_dim
        if "qkv_proj" in self._sub_layers:
            fused = _apply_linear(self, "qkv_proj", x)
            # Each KV head's queries, key and value are adjacent.
            groups = fused.reshape([batch, seq_len, self.num_key_value_heads, -1])
            query_size = self.num_key_value_groups * head_dim
            parts = groups.split([query_size, head_dim, head_dim], axis=-1)
        else:
            parts = [_apply_linear(self, name, x) for name in ("q_proj", "k_proj", "v_proj")]
        return [paddle._C_ops.reshape(part, [batch, seq_len, -1, head_dim]) for part in parts]


class Mlp(paddle.nn.Layer):
    """Runs the same kernels as PaddleNLP's MLP, with less Python between them."""

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        # Llama's MLP is always SwiGLU, and has no fuse_swiglu attribute.
        is_swiglu = vars(self).get("fuse_swiglu", True)
        if paddle.is_grad_enabled() or not (is_swiglu and paddle.in_dynamic_mode()):
            return self.stock_forward(x)
        if self.fuse_attention_ffn:
            gate_up = _apply_linear(self, "gate_up_fused_proj", x), None
        else:
            gate_up = _apply_linear(self, "gate_proj", x), _apply_linear(self, "up_proj", x)
        return _apply_linear(self, "down_proj", paddle._C_ops.swiglu(*gate_up))


class MoeBlock(paddle.nn.Layer):
    """The base of the MoE mixins, whose `forward` returns the output and the router logits."""

    def _routed(self, x: paddle.Tensor, logits: paddle.Tensor, renormalize: bool) -> paddle.Tensor:
        weights, expert_ids = ops.route(logits, self.top_k, renormalize=renormalize)
        return self.experts(x.flatten(0, -2), weights, expert_ids).reshape(x.shape)


class MixtralBlock(MoeBlock):
    def forward(self, hidden_states: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
        logits = self.gate(hidden_states.flatten(0, -2))
        return self._routed(hidden_states, logits, renormalize=True), logits


class Qwen2MoeBlock(MoeBlock):
    def forward(self, hidden_states: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
        logits = paddle.matmul(hidden_states.flatten(0, -2), self.gate.weight)
        gate = paddle.nn.functional.sigmoid(self.shared_expert_gate(hidden_states))
        routed = self._routed(hidden_states, logits, self.norm_topk_prob)
        return routed + gate * self.shared_expert(hidden_states), logits
