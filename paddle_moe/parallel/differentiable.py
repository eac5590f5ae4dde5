"""Collectives that autograd passes through. The ranks of a group have the same loss."""

import itertools
from collections.abc import Callable
from typing import Any

from paddle_moe.ops.native import paddle
from paddle_moe.parallel.group import Group

Map = Callable[[paddle.Tensor], paddle.Tensor]


class _LinearMap(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context: Any, x: paddle.Tensor, forward: Map, backward: Map) -> paddle.Tensor:
        context.transpose = backward
        given = x.detach()
        result = forward(given)
        return result.clone() if result is given else result  # or Paddle takes it for `x` itself

    @staticmethod
    def backward(context: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        return context.transpose(gradient)


def only_once(output: paddle.Tensor) -> paddle.Tensor:
    """Refuses a second backward pass through a PyLayer, on which Paddle would crash."""
    passes = itertools.count()

    def check(_: paddle.Tensor) -> None:
        if next(passes):
            raise RuntimeError("on several ranks, a forward pass allows only one backward pass")

    if not output.stop_gradient:
        output.register_hook(check)
    return output


def linear_map(x: paddle.Tensor, forward: Map, backward: Map) -> paddle.Tensor:
    """`forward(x)`, whose gradient is `backward` of the result's."""
    if x.stop_gradient or not paddle.is_grad_enabled():
        return forward(x)
    return only_once(_LinearMap.apply(x, forward, backward))


def _same(x: paddle.Tensor) -> paddle.Tensor:
    return x


def scale_gradient(x: paddle.Tensor, factor: float) -> paddle.Tensor:
    return x if factor == 1 else linear_map(x, _same, lambda gradient: gradient * factor)


def used_by_all(group: Group, x: paddle.Tensor) -> paddle.Tensor:
    """For what every rank has, and uses in its own way: the gradient is the ranks' sum."""
    if group.size == 1:
        return x
    return linear_map(x, _same, lambda gradient: group.all_reduce(gradient.clone()))


def summed(group: Group, x: paddle.Tensor) -> paddle.Tensor:
    """It may overwrite `x`, which our ops' backward passes do not read."""
    return x if group.size == 1 else linear_map(x, group.all_reduce, _same)


def _own(group: Group, x: paddle.Tensor) -> paddle.Tensor:
    """An empty shard is one channel of zeros."""
    shard = group.shard(x.shape[-1])
    return x[..., shard.start : shard.stop].contiguous() if shard else paddle.zeros_like(x[..., :1])


def gathered_columns(group: Group, x: paddle.Tensor, count: int) -> paddle.Tensor:
    if group.size == 1:
        return x
    return linear_map(x, lambda own: group.gather_columns(own, count), lambda all: _own(group, all))


def own_columns(group: Group, x: paddle.Tensor) -> paddle.Tensor:
    if group.size == 1:
        return x
    count = x.shape[-1]
    return linear_map(x, lambda all: _own(group, all), lambda own: group.gather_columns(own, count))
