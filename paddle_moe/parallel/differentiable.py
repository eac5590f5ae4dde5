"""Collectives with gradients, named as in Megatron. A group's ranks must compute the same loss."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

from paddle_moe.ops.native import paddle
from paddle_moe.parallel.group import Group

Map = Callable[[paddle.Tensor], paddle.Tensor]


class _LinearMap(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context: Any, x: paddle.Tensor, forward: Map, backward: Map) -> paddle.Tensor:
        context.transpose = backward
        x = x.detach()
        result = forward(x)
        return result.clone() if result is x else result  # or Paddle would see an in-place op

    @staticmethod
    def backward(context: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        return context.transpose(gradient)


def forbid_second_backward(output: paddle.Tensor) -> paddle.Tensor:
    """Makes a second backward pass through a PyLayer's output raise, where Paddle would crash."""
    passes = itertools.count()

    def check(_: paddle.Tensor) -> None:
        if next(passes):
            raise RuntimeError("on several ranks, a forward pass allows only one backward pass")

    if not output.stop_gradient:
        output.register_hook(check)
    return output


def linear_map(x: paddle.Tensor, forward: Map, backward: Map) -> paddle.Tensor:
    """Returns `forward(x)`, and has autograd apply `backward` to the result's gradient."""
    if x.stop_gradient or not paddle.is_grad_enabled():
        return forward(x)
    return forbid_second_backward(_LinearMap.apply(x, forward, backward))


def _identity(x: paddle.Tensor) -> paddle.Tensor:
    return x


def scale_gradient(x: paddle.Tensor, factor: float) -> paddle.Tensor:
    return x if factor == 1 else linear_map(x, _identity, lambda gradient: gradient * factor)


def copy_to_group(group: Group, x: paddle.Tensor) -> paddle.Tensor:
    """Returns a replicated `x` unchanged, and all-reduces its gradient."""
    if group.size == 1:
        return x
    return linear_map(x, _identity, group.all_reduce)


def reduce_from_group(group: Group, x: paddle.Tensor) -> paddle.Tensor:
    """All-reduces `x`, and passes its gradient on unchanged."""
    return x if group.size == 1 else linear_map(x, group.all_reduce, _identity)


def _local_columns(group: Group, x: paddle.Tensor) -> paddle.Tensor:
    """Returns this rank's shard of the last axis, or one column of zeros if that is empty."""
    shard = group.shard(x.shape[-1])
    return x[..., shard.start : shard.stop].contiguous() if shard else paddle.zeros_like(x[..., :1])


def gather_from_group(group: Group, x: paddle.Tensor, count: int) -> paddle.Tensor:
    """All-gathers the last axis, whose full length is `count`."""
    gather = partial(group.gather_columns, count=count)
    return x if group.size == 1 else linear_map(x, gather, partial(_local_columns, group))


def scatter_to_group(group: Group, x: paddle.Tensor) -> paddle.Tensor:
    """Keeps this rank's shard of the last axis, and all-gathers the gradient."""
    gather = partial(group.gather_columns, count=x.shape[-1])
    return x if group.size == 1 else linear_map(x, partial(_local_columns, group), gather)
