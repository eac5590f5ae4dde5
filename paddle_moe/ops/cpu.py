"""Process-wide settings of the CPU kernels."""

from paddle_moe.ops.native import library

__all__ = ["available_isas", "get_isa", "get_num_threads", "set_isa", "set_num_threads"]


def available_isas() -> list[str]:
    """Lists the instruction sets that this build and this processor support, slowest first."""
    return library.available_isas()


def get_isa() -> str:
    return library.current_isa()


def set_isa(name: str) -> None:
    """Overrides the choice of the fastest instruction set, as PADDLE_MOE_ISA does at start-up."""
    library.select_isa(name)


def get_num_threads() -> int:
    return library.thread_count()


def set_num_threads(threads: int) -> None:
    """Overrides the default of one thread per usable core, as PADDLE_MOE_NUM_THREADS does."""
    library.set_thread_count(threads)
