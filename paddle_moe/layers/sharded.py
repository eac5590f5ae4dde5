"""Tensor-parallel layers for anyone's model.

Weights are [outputs, inputs], as `ops.linear` takes them, and start as zeros. Each parameter has a
`weight_loader(param, loaded_weight)`, which takes this rank's shard out of the whole tensor, and
`sharded_over`, the groups whose ranks hold different parts of it.
"""

import copy
from functools import partial
from typing import Any

import numpy as np

from paddle_moe import ops
from paddle_moe.ops.memory import from_numpy
from paddle_moe.ops.native import paddle
from paddle_moe.parallel.differentiable import (
    copy_to_group,
    gather_from_group,
    reduce_from_group,
    scatter_to_group,
)
from paddle_moe.parallel.group import Group
from paddle_moe.parallel.launch.context import join


def load_shard(
    shape: tuple[int, ...], kept: tuple[range, ...], param: paddle.Tensor, loaded_weight: Any
) -> None:
    """Copies the `kept` ranges of a tensor, an array or a safetensors slice into `param`. Nothing
    outside those ranges is read."""
    given = (
        loaded_weight.get_shape() if hasattr(loaded_weight, "get_shape") else loaded_weight.shape
    )
    if tuple(given) != shape:
        raise ValueError(f"weight_loader needs the whole tensor, {list(shape)}; got {list(given)}")
    if all(kept):
        shard = loaded_weight[tuple(slice(axis.start, axis.stop) for axis in kept)]
        if not isinstance(shard, paddle.Tensor):
            shard = from_numpy(np.array(shard, order="C"))
        param.set_value(shard.astype(param.dtype).contiguous())


class ShardedLayer(paddle.nn.Layer):
    def __init__(self, group: Group | None, dtype: str | None) -> None:
        super().__init__(dtype=dtype or paddle.get_default_dtype())
        self.group = group or join().tensor

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedLayer":
        """Also copies our attributes of the parameters, which Paddle's deep copy drops."""
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(vars(self), memo))
        for name, param in self._parameters.items():
            if param is not None:
                for key in vars(param).keys() & {"weight_loader", "no_sync", "sharded_over"}:
                    setattr(twin._parameters[name], key, getattr(param, key))
        return twin

    def sharded_parameter(self, shape: tuple[int, ...], *kept: range) -> paddle.Tensor:
        """Creates the shard `kept` of the first axes. An empty range gets one channel of zeros."""
        if min(shape) < 1:
            raise ValueError(f"{type(self).__name__}: sizes must be positive, got {list(shape)}")
        sharded_over = (self.group,) if kept else ()
        kept = (*kept, *map(range, shape[len(kept) :]))
        param = self.create_parameter(
            [max(len(axis), 1) for axis in kept],
            dtype=self._dtype,
            default_initializer=paddle.nn.initializer.Constant(),
        )
        param.sharded_over = sharded_over
        param.weight_loader = partial(load_shard, shape, kept)
        return param


class VocabParallelEmbedding(ShardedLayer):
    """An embedding that is sharded by vocabulary. Every rank gets the full output."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        group: Group | None = None,
        dtype: str | None = None,
    ) -> None:
        super().__init__(group, dtype)
        self.num_embeddings, self.shard = num_embeddings, self.group.shard(num_embeddings)
        self.weight = self.sharded_parameter((num_embeddings, embedding_dim), self.shard)

    def forward(self, ids: paddle.Tensor) -> paddle.Tensor:
        dtype = self.weight.dtype.name.lower()
        rows = ops.embedding(
            ids, self.weight, dtype=dtype, first_id=self.shard.start, vocabulary=self.num_embeddings
        )
        return reduce_from_group(self.group, rows)


class ColumnParallelLinear(ShardedLayer):
    """Each rank computes the output channels in `shard`. `gather_output` all-gathers them."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        gather_output: bool = False,
        *,
        group: Group | None = None,
        dtype: str | None = None,
    ) -> None:
        super().__init__(group, dtype)
        self.out_features, self.gather_output = out_features, gather_output
        self.shard = self.group.shard(out_features)
        self.weight = self.sharded_parameter((out_features, in_features), self.shard)
        self.bias = self.sharded_parameter((out_features,), self.shard) if bias else None

    def forward(self, x: paddle.Tensor, *, float32_output: bool = False) -> paddle.Tensor:
        x = copy_to_group(self.group, x)
        y = ops.linear(x, self.weight, self.bias, float32_output=float32_output)
        return gather_from_group(self.group, y, self.out_features) if self.gather_output else y


class VocabParallelHead(ColumnParallelLinear):
    """Gives every rank the float32 logits of the whole vocabulary, with no padding.

    Its shard is that of `VocabParallelEmbedding`, so `head.weight = embedding.weight` ties them.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        bias: bool = False,
        *,
        group: Group | None = None,
        dtype: str | None = None,
    ) -> None:
        super().__init__(embedding_dim, num_embeddings, bias, True, group=group, dtype=dtype)

    def forward(self, x: paddle.Tensor, *, float32_output: bool = True) -> paddle.Tensor:
        return super().forward(x, float32_output=float32_output)


class RowParallelLinear(ShardedLayer):
    """Each rank multiplies the input channels in `shard`, and the results are all-reduced.

    With `input_is_parallel`, x is that shard, as a `ColumnParallelLinear` leaves it.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        input_is_parallel: bool = True,
        *,
        group: Group | None = None,
        dtype: str | None = None,
    ) -> None:
        super().__init__(group, dtype)
        self.in_features, self.input_is_parallel = in_features, input_is_parallel
        self.shard = self.group.shard(in_features)
        shape = out_features, in_features
        self.weight = self.sharded_parameter(shape, range(out_features), self.shard)
        self.bias = self.sharded_parameter((out_features,)) if bias else None

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        if not self.input_is_parallel:
            if x.shape[-1] != self.in_features:
                raise ValueError(f"x must have {self.in_features} channels, got shape {x.shape}")
            x = scatter_to_group(self.group, x)
        y = reduce_from_group(self.group, ops.linear(x, self.weight))
        if self.bias is None:
            return y
        return (y.astype("float32") + self.bias.astype("float32")).astype(y.dtype)
