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

    def replay(self) -> paddle.Tensor:
        self._launches.replay()
        return self.output
