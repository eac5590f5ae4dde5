"""Runs a sequence of ops again without Python."""

import warnings
from collections.abc import Callable
from typing import Any

from paddle_moe.ops.native import library, paddle


class Recording:
    """Calls `function` once, recording the kernels that it launches.

    `replay` launches them again on whatever their input tensors then hold, and refreshes `output`.
    Only paddle_moe's ops and collectives are recorded, so `function` must do no other work.
    """

    def __init__(
        self,
        function: Callable[[], paddle.Tensor],
        *,
        use_graph: bool = True,
        sharing: "Recording | None" = None,
        on_all_ranks: Callable[[bool], bool] = bool,
    ) -> None:
        """With `use_graph`, a GPU replays the kernels as a CUDA graph. This recording uses the same
        buffers as `sharing`, so running either may overwrite the other's output. `on_all_ranks`
        says whether something holds on every rank that takes part in the recorded collectives."""
        self._launches: Any = library.Recording(sharing and sharing._launches)
        self.output: paddle.Tensor = self._launches.borrow(self._launches.record(function))
        self._wants_graph, self._on_all_ranks = use_graph, on_all_ranks

    def replay(self) -> paddle.Tensor:
        if self._wants_graph:  # Capture waits until now, as many recordings are never replayed.
            self._wants_graph = False
            self._capture()
        self._launches.replay()
        return self.output

    def _capture(self) -> None:
        failure = None
        try:
            self._launches.capture()
        except ValueError as error:
            failure = str(error)
        # NCCL lets a collective be in a graph only if it is in one on all of its ranks.
        if not self._on_all_ranks(failure is None):
            self._launches.discard_graph()
        if failure:
            message = f"{failure}; the kernels are launched one by one instead"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
