"""A layer's experts as two stacked parameters, under PaddleNLP's names in a state dict."""

from collections import OrderedDict

import numpy as np

from paddle_moe import ops
from paddle_moe.ops.native import paddle

FLOAT_TYPES = (paddle.float32, paddle.float16, paddle.bfloat16)

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "relu": "relu",
}

# The linear layers of an expert that make up each stack, in the order of its rows.
_LAYOUTS: tuple[dict[str, tuple[str, ...]], ...] = (
    {"gate_up": ("w1", "w3"), "down": ("w2",)},
    {"gate_up": ("gate_proj", "up_proj"), "down": ("down_proj",)},
    {"gate_up": ("gate_up_fused_proj",), "down": ("down_proj",)},
)


def _layout(expert: paddle.nn.Layer) -> dict[str, tuple[str, ...]]:
    return next(layout for layout in _LAYOUTS if hasattr(expert, layout["gate_up"][0]))


def _projections(expert: paddle.nn.Layer) -> list[str]:
    """In the order of the expert's state dict."""
    stacked = {name for names in _layout(expert).values() for name in names}
    return [name for name, _ in expert.named_children() if name in stacked]


def has_hooks(layer: paddle.nn.Layer) -> bool:
    return bool(layer._forward_pre_hooks or layer._forward_post_hooks) or "forward" in vars(layer)


def check_experts(path: str, experts: paddle.nn.LayerList, activation: str) -> None:
    """Raises unless `StackedExperts` would compute what `experts` do."""
    if activation not in _ACTIVATIONS:
        raise ValueError(
            f"accelerate: hidden_act must be one of {', '.join(_ACTIVATIONS)}; got {activation!r}"
        )
    kinds = set()
    for index, expert in enumerate(experts):
        if expert is None:
            raise ValueError(f"accelerate: expert parallelism put {path}.{index} on another rank")
        if type(expert).__name__ not in ("MixtralMLP", "Qwen2MoeMLP"):
            raise TypeError(f"accelerate: {path}.{index} is an unknown {type(expert).__name__}")
        if any(map(has_hooks, expert.sublayers(include_self=True))):
            raise ValueError(f"accelerate: {path}.{index} has a forward hook, which would be lost")
        for name in _projections(expert):
            linear, where = getattr(expert, name), f"{path}.{index}.{name}"
            if type(linear) is not paddle.nn.Linear or linear.bias is not None:
                raise TypeError(
                    f"accelerate: {where} must be a plain Linear without a bias, "
                    f"got a {type(linear).__name__}"
                )
            weight = linear.weight
            if not weight._is_initialized():
                raise ValueError(f"accelerate: {where} has no values yet")
            if weight.dtype not in FLOAT_TYPES:
                raise TypeError(
                    f"accelerate: {where} must be float32, float16 or bfloat16, "
                    f"got {weight.dtype.name.lower()}"
                )
            kinds.add((weight.dtype, weight.stop_gradient))
            if len(kinds) > 1:
                raise ValueError(
                    f"accelerate: {where} differs in dtype or stop_gradient from the experts "
                    "that it would be stacked with"
                )


def _as_op_input(parameter: paddle.Tensor) -> paddle.Tensor:
    """Even under no_grad, an op takes its slower way in if an input could have a gradient."""
    return parameter if paddle.is_grad_enabled() else parameter.detach()


class _ExpertMatrix(paddle.Tensor):
    """An entry of a state dict. `set_value` also reaches `home`, its view of the stack."""

    def __init__(self, values: paddle.Tensor, home: paddle.Tensor) -> None:
        super().__init__()
        self._set_impl(values)
        self.home = home

    def set_value(self, value: paddle.Tensor | np.ndarray) -> None:
        # Paddle's set_value checks shape and type, but ignores a view's strides for an array.
        checked = paddle.empty(self.shape, self.dtype, device=self.place)
        checked.set_value(value)
        for target in (self.home, self):
            paddle.assign(checked, target)


class StackedExperts(paddle.nn.Layer):
    """`gate_up` [E, 2I, H] and `down` [E, H, I], which the op reads as they are."""

    def __init__(self, experts: paddle.nn.LayerList, activation: str) -> None:
        super().__init__()
        self.training = experts.training
        self.activation = _ACTIVATIONS[activation]
        homes = {}
        for stack, names in _layout(experts[0]).items():
            first = getattr(experts[0], names[0]).weight
            inputs, outputs = first.shape
            shape = [len(experts), len(names) * outputs, inputs]
            parameter = paddle.base.framework.EagerParamBase.from_tensor(
                paddle.empty(shape, first.dtype, device=first.place),
                trainable=not first.stop_gradient,
            )
            self.add_parameter(stack, parameter)
            for part, name in enumerate(names):
                homes[name] = stack, slice(part * outputs, (part + 1) * outputs)
        self._homes = {name: homes[name] for name in _projections(experts[0])}
        self.set_state_dict(experts.state_dict())

    def forward(
        self, x: paddle.Tensor, weights: paddle.Tensor, expert_ids: paddle.Tensor
    ) -> paddle.Tensor:
        gate_up, down = _as_op_input(self.gate_up), _as_op_input(self.down)
        return ops.fused_moe(x, weights, expert_ids, gate_up, down, activation=self.activation)

    def extra_repr(self) -> str:
        return f"gate_up={list(self.gate_up.shape)}, activation={self.activation}"

    # Paddle's public hook is not told the layer's prefix, and set_state_dict skips it. This method
    # serves state_dict and set_state_dict, of this layer and of any that holds it.
    def _state_dict_impl(
        self,
        destination: dict[str, paddle.Tensor] | None = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        include_non_persistable_buffer: bool = False,
        use_hook: bool = True,
        keep_vars: bool = True,
    ) -> dict[str, paddle.Tensor]:
        # Only to_static_state_dict sets this, and an exported program needs the real parameters.
        if include_non_persistable_buffer:
            return super()._state_dict_impl(
                destination, include_sublayers, structured_name_prefix, True, use_hook, keep_vars
            )
        entries = OrderedDict() if destination is None else destination
        for index in range(self.down.shape[0]):
            for name, (stack, rows) in self._homes.items():
                parameter = getattr(self, stack)
                rows_of_expert = parameter.detach()[index, rows]
                # Two views, because `contiguous` cuts the one it is called on from the stack.
                values, home = rows_of_expert.t(), rows_of_expert.t()
                # Safetensors writes a strided view in the wrong order, so readers get a copy.
                # set_state_dict, which asks without hooks, needs none.
                entry = _ExpertMatrix(values.contiguous() if use_hook else values, home)
                # Unified checkpoints file an optimiser's state under the entry of the same name.
                is_first = index == 0 and rows.start == 0
                entry.name = parameter.name if is_first else f"{parameter.name}.{index}.{name}"
                entries[f"{structured_name_prefix}{index}.{name}.weight"] = entry
        return entries
