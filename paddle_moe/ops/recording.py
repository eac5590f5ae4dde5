"""Runs a sequence of ops again without Python."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from paddle_moe.ops.native import library, paddle


class Recording:
    """Calls `function` once, recording the kernels that it launches.

    `replay` launches them again on whatever their input tensors then hold, and refreshes `output`.
    Only paddle_moe's ops are recorded, so any other work must go through `unrecorded`.
    """

    def __init__(
        self,
        function: Callable[[], paddle.Tensor],
        *,
        use_graph: bool = True,
        sharing: "Recording | None" = None,
    ) -> None:
        """With `use_graph`, a GPU replays the kernels as a CUDA graph. This recording uses the same
        buffers as `sharing`, so running either may overwrite the other's output."""
        self._launches: Any = library.Recording(sharing and sharing._launches)
        self._launches.between_segments = []
        self.output: paddle.Tensor = self._launches.borrow(self._launches.record(function))
        self._wants_graph = use_graph

    def replay(self) -> paddle.Tensor:
        if self._wants_graph:  # Capture waits until now, as many recordings are never replayed.
            self._wants_graph = False
            try:
                self._launches.capture()
            except ValueError as error:
                warnings.warn(
                    f"{error}; the kernels are launched one by one instead",
                    RuntimeWarning,
                    stacklevel=2,
                )
        self._launches.replay(0)
        for segment, work in enumerate(self._launches.between_segments, 1):
            work()
            self._launches.replay(segment)
        return self.output


def run_unrecorded(prepare: Callable[..., Callable[[], None]], *tensors: paddle.Tensor) -> None:
    """Calls `work = prepare(*tensors)` and then `work()`. A replay calls only `work()` again."""
    launches = library.Recording.active()
    if launches is None:
        prepare(*tensors)()
        return
    # Borrowing lets the pool go on reusing these buffers for later layers.
    borrowed = [launches.borrow(tensor) for tensor in tensors]
    work = prepare(*borrowed)
    launches.between_segments.append(work)
    launches.interrupt(work)


def unrecorded(
    function: Callable[..., paddle.Tensor], x: paddle.Tensor, *others: paddle.Tensor
) -> paddle.Tensor:
    """Returns `function(x, *others)`, and has each replay call it again, as a collective needs.

    The result must have the shape and type of `x`, and may overwrite it.
    """
    if library.Recording.active() is None:
        return function(x, *others)

    def overwrite(target: paddle.Tensor, *inputs: paddle.Tensor) -> None:
        result = function(target, *inputs)
        if result is not target:
            paddle.assign(result, target)

    run_unrecorded(lambda *tensors: partial(overwrite, *tensors), x, *others)
    return x
