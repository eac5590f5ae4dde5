"""One expert's matrix inside a stacked parameter, as PaddleNLP's tools expect to find it."""

import copy
import re
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from paddle_moe.ops.native import paddle

if TYPE_CHECKING:
    from paddle_moe.paddlenlp.stacked_experts import Experts

Parameter: Any = paddle.base.framework.EagerParamBase


def new_parameter(values: paddle.Tensor, *, frozen: bool) -> paddle.Tensor:
    return Parameter.from_tensor(values, trainable=not frozen)


class ExpertMatrix(Parameter):
    """A copy of one expert's weight, [in_features, out_features], that writes changes back.

    It cannot be a view of the stack: safetensors writes a transposed view in the wrong order.
    """

    _synced_version: tuple[int, int] | None

    @classmethod
    def of(cls, linear: "StackedLinear", values: paddle.Tensor) -> "ExpertMatrix":
        # Optimizer checkpoints use parameters' generated names, so this must not consume a name.
        with paddle.utils.unique_name.guard():
            matrix = new_parameter(values, frozen=True)
        matrix.linear = linear
        matrix.__class__ = cls
        matrix._synced_version = matrix._version
        return matrix

    @property
    def stop_gradient(self) -> bool:
        if isinstance(self.linear, StackedLinear):
            return self.linear.owner.is_frozen(self.linear)
        return self.linear.weight.stop_gradient

    @stop_gradient.setter
    def stop_gradient(self, frozen: bool) -> None:
        if isinstance(self.linear, StackedLinear):
            self.linear.owner.set_frozen(self.linear, bool(frozen))
        else:
            self.linear.weight.stop_gradient = frozen

    @property
    def _version(self) -> tuple[int, int]:
        """An in-place op changes the version, and `_share_data_with` changes the pointer."""
        return self.inplace_version, self.data_ptr()

    def _model_weight(self) -> paddle.Tensor:
        is_stacked = isinstance(self.linear, StackedLinear)
        return self.linear.view() if is_stacked else self.linear.weight.detach()

    def write_back(self) -> None:
        if self._is_initialized() and self._version != self._synced_version:
            paddle.assign(self.detach(), self._model_weight())
            self._synced_version = self._version

    def refresh(self) -> None:
        self.write_back()
        paddle.assign(self._model_weight(), self)
        self._synced_version = self._version

    def set_value(self, value: Any) -> None:
        # Paddle's set_value checks shape and type, but ignores a view's strides for an array.
        checked = paddle.empty(self.shape, self.dtype, device=self.place)
        checked.set_value(value)
        paddle.assign(checked, self)
        self._synced_version = None
        self.write_back()

    def copy_(self, other: paddle.Tensor, *_: Any, **__: Any) -> "ExpertMatrix":
        self.set_value(other.astype(self.dtype))
        return self

    def __del__(self) -> None:
        self.write_back()

    def __deepcopy__(self, memo: dict[int, Any]) -> paddle.Tensor:
        return copy.deepcopy(self.detach())

    def __reduce_ex__(self, _: Any) -> Any:
        """Pickles in the form in which `paddle.save` stores a parameter."""
        return tuple, ((self.name, self.numpy()),)


def _on_current_values(method: Callable[..., Any]) -> Callable[..., Any]:
    """Refreshes the copy before an in-place op, so that writing it back undoes no training."""

    def in_place(self: ExpertMatrix, *arguments: Any, **options: Any) -> Any:
        self.refresh()
        result = method(self, *arguments, **options)
        self._synced_version = None  # not every in-place op changes the version
        self.write_back()
        return result

    return in_place


for _name in dir(paddle.Tensor):
    if re.fullmatch(r"[a-z]\w*_|__setitem__", _name) and _name not in vars(ExpertMatrix):
        setattr(ExpertMatrix, _name, _on_current_values(getattr(paddle.Tensor, _name)))


class StackedLinear(paddle.nn.Linear):
    """An expert's linear layer, whose weight is now a slice of a stacked parameter."""

    @classmethod
    def take_over(
        cls, linear: paddle.nn.Linear, owner: "Experts", stack_name: str, index: int, rows: slice
    ) -> None:
        weight = linear._parameters.pop("weight")
        linear.__class__ = cls
        # Assigning them as attributes would make Paddle register the owner as a sublayer.
        vars(linear).update(owner=owner, stack_name=stack_name, index=index, rows=rows)
        paddle.assign(weight.detach(), linear.view())

    def release(self) -> None:
        """Becomes a plain layer again, with a parameter of its own."""
        weight = new_parameter(self.view().contiguous().clone(), frozen=self.owner.is_frozen(self))
        self.__class__ = paddle.nn.Linear
        self.add_parameter("weight", weight)

    @property
    def stack(self) -> paddle.Tensor:
        return self.owner._parameters[self.stack_name]

    def view(self) -> paddle.Tensor:
        return self.stack.detach()[self.index, self.rows].t()

    @property
    def weight(self) -> ExpertMatrix:
        return self._tracked_matrix(self.view().contiguous())

    def _tracked_matrix(self, values: paddle.Tensor) -> ExpertMatrix:
        matrix, index, rows = ExpertMatrix.of(self, values), self.index, self.rows
        # Unified checkpoints match an optimizer's state to the state dict by this name.
        suffix = f".{index}.{rows.start}" if index or rows.start else ""
        matrix.name = self.stack.name + suffix
        self.owner.track(matrix)
        return matrix

    def _state_dict_impl(
        self,
        destination: dict[str, paddle.Tensor] | None = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        include_non_persistable_buffer: bool = False,
        use_hook: bool = True,
        keep_vars: bool = True,
    ) -> dict[str, paddle.Tensor]:
        entries = OrderedDict() if destination is None else destination
        # Only an export asks for non-persistable buffers, and it gets the stacks instead.
        if not include_non_persistable_buffer:
            # Only set_state_dict turns hooks off. It just writes, so a view will do.
            entry = self.weight if use_hook else self._tracked_matrix(self.view())
            entries[f"{structured_name_prefix}weight"] = entry
        return entries
