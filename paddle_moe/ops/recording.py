"""Runs a sequence of ops again without Python."""

from collections.abc import Callable

from paddle_moe.ops.native import library, paddle


class Recording:
    """Calls `function` once, recording the kernels that it launches.

    `replay` launches them again on whatever their input tensors then hold, and refreshes `output`.
    Only paddle_moe's ops are recorded, so the function must compute with nothing else.
    """

    def __init__(self, function: Callable[[], paddle.Tensor]) -> None:
        self._launches = library.Recording()
        self.output: paddle.Tensor = self._launches.record(function)

    def replay(self, as_graph: bool = True) -> paddle.Tensor:
        """On a GPU, `as_graph` launches all the kernels as one graph."""
        self._launches.replay(as_graph)
        return self.output
