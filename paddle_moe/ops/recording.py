"""Runs a sequence of ops again without Python."""

import warnings
from collections.abc import Callable
from typing import Any

from paddle_moe.ops.native import library, paddle


class Recording:
    """Calls `function` once, recording the kernels that it launches.

    `replay` launches them again on whatever their input tensors then hold, and refreshes `output`.
    Only paddle_moe's ops are recorded, so the function must compute with nothing else.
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
        self._launches.replay()
        return self.output
