from typing import Any


class SharedByCopies:
    """It stands for a connection, so a deep copy of a layer refers to the same one."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "SharedByCopies":
        return self
