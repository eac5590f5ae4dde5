"""A layer's experts as two stacked parameters, which PaddleNLP still sees as separate matrices."""

import weakref
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from paddle_moe import ops
from paddle_moe.ops.native import paddle
from paddle_moe.paddlenlp.expert_matrix import ExpertMatrix, StackedLinear, new_parameter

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


def has_hooks(layer: paddle.nn.Layer) -> bool:
    return bool(layer._forward_pre_hooks or layer._forward_post_hooks) or "forward" in vars(layer)


def check_experts(path: str, experts: paddle.nn.LayerList) -> None:
    """Raises unless `Experts` can run these experts."""
    for index, expert in enumerate(experts):
        if expert is None:
            raise ValueError(f"accelerate: expert parallelism put {path}.{index} on another rank")
        for name, weight in expert.named_parameters(f"{path}.{index}"):
            if not weight._is_initialized():
                raise ValueError(f"accelerate: {name} has no values yet")
            if weight.dtype == paddle.float64:
                raise TypeError(
                    f"accelerate: {name} must be float32, float16 or bfloat16, got float64"
                )


def _can_stack(experts: paddle.nn.LayerList) -> bool:
    """Whether the fused op would compute, and train, what these layers do."""
    dtypes, frozen = set(), set()
    for expert in experts:
        if type(expert).__name__ not in ("MixtralMLP", "Qwen2MoeMLP"):
            return False
        if any(map(has_hooks, expert.sublayers(include_self=True))):
            return False
        for stack, names in _layout(expert).items():
            for linear in (getattr(expert, name) for name in names):
                if type(linear) is not paddle.nn.Linear or linear.bias is not None:
                    return False
                dtypes.add(linear.weight.dtype)
                frozen.add((stack, linear.weight.stop_gradient))
    return len(dtypes) == 1 and len(frozen) == 2


def _refuse_stale_optimizer() -> NoReturn:
    raise RuntimeError(
        "accelerate: some experts were wrapped or frozen after this optimizer was built, "
        "which gave them new parameters; build the optimizer again"
    )


class Experts(paddle.nn.Layer):
    """Holds `gate_up` [E, 2I, H] and `down` [E, H, I], which the fused op reads as they are.

    A stack cannot have some of its matrices wrapped, as by LoRA, or frozen. Such experts keep
    PaddleNLP's own layers, or get them back, and run one by one between dispatch and combine.
    """

    def __init__(self, experts: paddle.nn.LayerList, activation: str) -> None:
        super().__init__()
        self.training = experts.training
        self.activation = _ACTIVATIONS.get(activation)
        # The stacked layers by expert and name. It is empty while the experts are separate.
        self._stacked: dict[tuple[paddle.nn.Layer, str], StackedLinear] = {}
        self._tracked: weakref.WeakValueDictionary[int, ExpertMatrix] = (
            weakref.WeakValueDictionary()
        )
        # For each stack, the layers whose stop_gradient is the opposite of the stack's.
        self._differing: dict[str, set[StackedLinear]] = {"gate_up": set(), "down": set()}
        self._may_have_changed = False
        for index, expert in enumerate(experts):
            self.add_sublayer(str(index), expert)
        if self.activation and _can_stack(experts):
            self._stack(experts)

    def forward(
        self, x: paddle.Tensor, weights: paddle.Tensor, expert_ids: paddle.Tensor
    ) -> paddle.Tensor:
        self._apply_changes()
        if self._stacked:
            matrices = self.gate_up, self.down
            return ops.fused_moe(x, weights, expert_ids, *matrices, activation=self.activation)
        maps = ops.dispatch(expert_ids, len(self._sub_layers))
        parts = paddle.gather(x, maps.row_tokens).split(np.diff(maps.offsets.numpy()).tolist())
        pairs = zip(self._sub_layers.values(), parts, strict=True)
        rows = paddle.concat([expert(part) for expert, part in pairs if len(part)])
        return ops.combine(rows, weights, maps.token_rows)

    def track(self, matrix: ExpertMatrix) -> None:
        """Remembers a matrix that was handed out, so that changes to it are written back."""
        self._tracked[id(matrix)] = matrix
        self._may_have_changed = True

    def is_frozen(self, linear: StackedLinear) -> bool:
        return linear.stack.stop_gradient != (linear in self._differing[linear.stack_name])

    def set_frozen(self, linear: StackedLinear, frozen: bool) -> None:
        """Freezes or unfreezes one matrix. The stack changes once all its matrices agree."""
        stack, differing = linear.stack, self._differing[linear.stack_name]
        (differing.discard if frozen == stack.stop_gradient else differing.add)(linear)
        experts, stack_rows, _ = stack.shape
        if len(differing) * (linear.rows.stop - linear.rows.start) == experts * stack_rows:
            stack.stop_gradient = frozen
            differing.clear()

    def _stack(self, experts: paddle.nn.LayerList) -> None:
        for stack, names in _layout(experts[0]).items():
            first = getattr(experts[0], names[0]).weight
            in_features, out_features = first.shape
            shape = [len(experts), len(names) * out_features, in_features]
            values = paddle.empty(shape, first.dtype, device=first.place)
            self.add_parameter(stack, new_parameter(values, frozen=first.stop_gradient))
            for index, expert in enumerate(experts):
                for part, name in enumerate(names):
                    rows = slice(part * out_features, (part + 1) * out_features)
                    linear = self._stacked[expert, name] = getattr(expert, name)
                    StackedLinear.take_over(linear, self, stack, index, rows)

    def _apply_changes(self) -> None:
        """Writes changed matrices back, and unstacks the experts if some are wrapped or frozen.
        This waits until the parameters are used, so a loop may freeze all matrices one by one."""
        if not self._may_have_changed:
            return
        for matrix in list(self._tracked.values()):
            matrix.write_back()
        self._may_have_changed = bool(self._tracked)
        is_unwrapped = all(
            expert._sub_layers.get(name) is linear
            for (expert, name), linear in self._stacked.items()
        )
        if not is_unwrapped or any(self._differing.values()):
            self._unstack()

    def _unstack(self) -> None:
        for linear in self._stacked.values():
            linear.release()
        self._stacked.clear()
        self._differing.clear()
        for name in list(self._parameters):
            stack = self._parameters.pop(name)
            stack._clear_data()
            stack._grad_ivar = _refuse_stale_optimizer  # an optimizer's step calls this first
            stack.stop_gradient = False
        # A wrapper such as LoRA has taken the copy as its own parameter, and needs the real one.
        for layer in self.sublayers():
            for name, weight in layer._parameters.items():
                if isinstance(weight, ExpertMatrix):
                    layer._parameters[name] = weight.linear.weight

    def named_sublayers(self, *arguments: Any, **options: Any) -> Iterator[Any]:
        """Every walk over a model's parameters comes through here first."""
        self._apply_changes()
        return super().named_sublayers(*arguments, **options)

    # Paddle's public hook is not told the layer's prefix, and set_state_dict skips it. This method
    # serves state_dict and set_state_dict, of this layer and of any that holds it.
    def _state_dict_impl(
        self,
        destination: dict[str, paddle.Tensor] | None = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        include_non_persistable_buffer: bool = False,
        *more: Any,
        **options: Any,
    ) -> dict[str, paddle.Tensor]:
        self._apply_changes()
        entries = OrderedDict() if destination is None else destination
        prefix, for_export = structured_name_prefix, include_non_persistable_buffer
        super()._state_dict_impl(entries, include_sublayers, prefix, for_export, *more, **options)
        if not for_export:
            for name in self._parameters:
                del entries[prefix + name]
        return entries

    def __getstate__(self) -> dict[str, Any]:
        """The matrices that were handed out write back to this model, and not to a copy of it."""
        self._apply_changes()
        return super().__getstate__() | {"_tracked": weakref.WeakValueDictionary()}
