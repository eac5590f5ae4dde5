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
        """With `use_graph`, a GPU replays all the kernels as one graph. Recordings that are
        `sharing` use the same buffers, so running one may overwrite another's output."""
        self._launches: Any = library.Recording(sharing and sharing._launches)
        self._launches.interludes = []
        self.output: paddle.Tensor = self._launches.borrow(self._launches.record(function))
        self._wants_graph = use_graph

    def replay(self) -> paddle.Tensor:
        if self._wants_graph:  # not sooner, as many recordings are never replayed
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
        for stretch, interlude in enumerate(self._launches.interludes, 1):
            interlude()
            self._launches.replay(stretch)
        return self.output


def run_unrecorded(prepare: Callable[..., Callable[[], None]], *tensors: paddle.Tensor) -> None:
    """Calls `prepare(*tensors)()`. A replay repeats only the second call."""
    launches = library.Recording.active()
    if launches is None:
        prepare(*tensors)()
        return
    # Borrowed, so that the layers still share a few buffers.
    borrowed = [launches.borrow(tensor) for tensor in tensors]
    work = prepare(*borrowed)
    launches.interludes.append(work)
    launches.interrupt(work)


def unrecorded(
    function: Callable[..., paddle.Tensor], x: paddle.Tensor, *others: paddle.Tensor
) -> paddle.Tensor:
    """`function(x, *others)`, for work that a replay has to call again, such as a collective.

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
