"""Gradient clipping for a model whose parameters are sharded over ranks."""

from paddle_moe.ops.native import paddle
from paddle_moe.parallel.group import Group

Pairs = list[tuple[paddle.Tensor, paddle.Tensor | None]]


class ClipGradByGlobalNorm(paddle.nn.ClipGradByGlobalNorm):
    """Paddle's clip by global norm, with the norm taken over the shards of all ranks.

    It all-reduces, so every rank must take each step of the optimizer.
    """

    @paddle.no_grad()
    def _dygraph_clip(self, params_grads: Pairs) -> Pairs:
        pairs = [(param, grad) for param, grad in params_grads if grad is not None]
        squares: dict[tuple[Group, ...], list[paddle.Tensor]] = {}
        for param, grad in pairs:
            if _is_clipped(param):
                groups = getattr(param, "sharded_over", ())
                squares.setdefault(groups, []).append(_sum_of_squares(grad))
        if not squares:
            return params_grads
        totals = []
        for groups, parts in squares.items():
            total = paddle.add_n(parts)
            for group in groups:
                total = group.all_reduce(total)
            totals.append(total)
        scale = self.clip_norm / paddle.add_n(totals).sqrt().clip(min=self.clip_norm)[0]
        return [
            (param, paddle.multiply(grad, scale.astype(grad.dtype)) if _is_clipped(param) else grad)
            for param, grad in pairs
        ]


def _is_clipped(param: paddle.Tensor) -> bool:
    return getattr(param, "need_clip", True)


def _sum_of_squares(grad: paddle.Tensor) -> paddle.Tensor:
    if grad.is_selected_rows():  # the gradient of a sparse embedding
        grad = paddle.nn.clip.merge_selected_rows(grad)._get_tensor_from_selected_rows()
    return paddle.nn.clip._squared_l2_norm(grad.astype("float32")).reshape([1])
