"""Whether a launcher has started this process. It needs no Paddle."""

import os

# The variable that holds the number of ranks. Paddle's comes first: mpiexec may have started it.
_SIZES = {"PADDLE_TRAINERS_NUM": "paddle", "PMI_SIZE": "mpi", "OMPI_COMM_WORLD_SIZE": "mpi"}
LAUNCHER_VARIABLES = tuple(_SIZES)


def launcher() -> tuple[str | None, int]:
    """("paddle" or "mpi", the number of ranks), or (None, 1)."""
    for variable, name in _SIZES.items():
        if (size := int(os.environ.get(variable) or 1)) > 1:
            return name, size
    return None, 1
