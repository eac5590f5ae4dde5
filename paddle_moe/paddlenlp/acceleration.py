"""`accelerate`: checks a built PaddleNLP model, then swaps our ops into it."""

import functools
import inspect
from typing import Any, TypeVar

from paddlenlp.transformers.llama import modeling as llama
from paddlenlp.transformers.mixtral import modeling as mixtral
from paddlenlp.transformers.qwen2 import modeling as qwen2
from paddlenlp.transformers.qwen2_moe import modeling as qwen2_moe

from paddle_moe.ops.native import paddle
from paddle_moe.paddlenlp import layer_mixins, model_mixins
from paddle_moe.paddlenlp.stacked_experts import Experts, check_experts

Model = TypeVar("Model", bound=paddle.nn.Layer)

_FAMILIES = (
    llama.LlamaPretrainedModel,
    qwen2.Qwen2PretrainedModel,
    mixtral.MixtralPretrainedModel,
    qwen2_moe.Qwen2MoePretrainedModel,
)

_MIXINS: dict[Any, type] = {
    llama.LlamaForCausalLM: model_mixins.CausalLM,
    llama.LlamaModel: model_mixins.Decoder,
    llama.LlamaAttention: layer_mixins.Attention,
    llama.LlamaMLP: layer_mixins.Mlp,
    llama.LlamaRMSNorm: layer_mixins.Norm,
    qwen2.Qwen2ForCausalLM: model_mixins.CausalLM,
    qwen2.Qwen2Model: model_mixins.Decoder,
    qwen2.Qwen2Attention: layer_mixins.Attention,
    qwen2.Qwen2MLP: layer_mixins.Mlp,
    qwen2.Qwen2RMSNorm: layer_mixins.Norm,
    mixtral.MixtralForCausalLM: model_mixins.MoeCausalLM,
    mixtral.MixtralModel: model_mixins.SlidingWindowDecoder,
    mixtral.MixtralAttention: layer_mixins.Attention,
    mixtral.MixtralRMSNorm: layer_mixins.Norm,
    mixtral.MixtralSparseMoeBlock: layer_mixins.MixtralBlock,
    qwen2_moe.Qwen2MoeForCausalLM: model_mixins.MoeCausalLM,
    qwen2_moe.Qwen2MoeModel: model_mixins.Decoder,
    qwen2_moe.Qwen2MoeAttention: layer_mixins.Attention,
    qwen2_moe.Qwen2MoeRMSNorm: layer_mixins.Norm,
    qwen2_moe.Qwen2MoeSparseMoEBlock: layer_mixins.Qwen2MoeBlock,
}


def accelerate(model: Model) -> Model:
    """Swaps our attention, norm and MoE ops into a PaddleNLP model, in place, and returns it.

    The model is a Llama, Qwen2, Mixtral or Qwen2-MoE, by itself or inside a wrapper such as
    `LoRAModel`. Its experts become new, stacked parameters, so build an optimizer afterwards. A
    model that is refused is left as it was.
    """
    inner = model if isinstance(model, _FAMILIES) else getattr(model, "model", model)
    for layer, mixin in _checked_swaps(inner):
        if issubclass(mixin, layer_mixins.MoeBlock):
            layer.experts = Experts(layer.experts, inner.config.hidden_act)
        layer.__class__ = _swapped_class(layer.__class__, mixin)
    return model


def _checked_swaps(model: paddle.nn.Layer) -> list[tuple[paddle.nn.Layer, type]]:
    if not isinstance(model, _FAMILIES):
        raise TypeError(
            "accelerate takes a PaddleNLP Llama, Qwen2, Mixtral or Qwen2-MoE model, "
            f"got {type(model).__name__}"
        )
    for kind in ("tensor", "sep", "context", "pipeline"):
        name = f"{kind}_parallel_degree"
        if (degree := getattr(model.config, name, 1)) > 1:
            raise ValueError(f"accelerate needs an unsharded model, but {name} is {degree}")
    if model.config.sequence_parallel:
        raise ValueError("accelerate needs an unsharded model, but sequence_parallel is on")

    swaps = []
    for name, layer in model.named_sublayers(include_self=True):
        stock = next((base for base in layer.__class__.__mro__ if base in _MIXINS), None)
        if stock is None or isinstance(layer, mixin := _MIXINS[stock]):
            continue
        # A subclass's own forward would be bypassed, or given arguments that it may not expect.
        if layer.__class__.forward is not stock.forward:
            raise TypeError(
                f"accelerate: {name or 'the model'} is a {type(layer).__name__}, "
                f"which replaces the forward of {stock.__name__}"
            )
        if issubclass(mixin, layer_mixins.MoeBlock):
            check_experts(f"{name}.experts", layer.experts)
        swaps.append((layer, mixin))
    return swaps


@functools.cache
def _swapped_class(stock: Any, mixin: Any) -> type:
    """A subclass of both that keeps PaddleNLP's class name, which goes in config.json, and the
    signature of its `forward`, which Trainer reads."""
    members: dict[str, Any] = {"__module__": __name__}
    if mixin.forward is not paddle.nn.Layer.forward:

        def forward(self: paddle.nn.Layer, *arguments: Any, **options: Any) -> Any:
            return self.mixin_forward(*arguments, **options)

        vars(forward)["__signature__"] = inspect.signature(stock.forward)
        # These are copied in because to_static resolves a mixin's `super()` to the mixin itself.
        members.update(forward=forward, mixin_forward=mixin.forward, stock_forward=stock.forward)
    return type(stock)(stock.__name__, (mixin, stock), members)
