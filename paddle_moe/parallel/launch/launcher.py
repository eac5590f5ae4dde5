"""Detects mpiexec or Paddle's launcher from the environment, without importing Paddle."""

import os

# Each launcher's variable for the world size. Paddle's is first, as mpiexec may have started it.
_SIZES = {"PADDLE_TRAINERS_NUM": "paddle", "PMI_SIZE": "mpi", "OMPI_COMM_WORLD_SIZE": "mpi"}
_RANKS = {"paddle": ["PADDLE_TRAINER_ID"], "mpi": ["PMI_RANK", "OMPI_COMM_WORLD_RANK"]}
LAUNCHER_VARIABLES = tuple(_SIZES)


def launcher_name() -> str | None:
    """Returns "paddle" or "mpi" if that launcher has started several ranks, and otherwise None."""
    return next((_SIZES[name] for name in _SIZES if int(os.environ.get(name) or 1) > 1), None)


def launcher_world_size() -> int:
    """Returns the number of ranks that a launcher has started, or 1 without a launcher."""
    return next((size for name in _SIZES if (size := int(os.environ.get(name) or 1)) > 1), 1)


def launcher_rank() -> int:
    """Returns this process's rank under a launcher, or 0 without one."""
    names = _RANKS.get(launcher_name() or "", [])
    return next((int(os.environ[name]) for name in names if name in os.environ), 0)
