"""Process-wide settings of the CPU kernels."""

from paddle_moe.ops.native import library


def register() -> None:
    """Makes the ops known to Paddle, as using any of them does. Call it before `jit.load`."""


def available_isas() -> list[str]:
    """The kernel variants that this build and this processor can run, slowest first."""
    return library.available_isas()


def get_isa() -> str:
    return library.current_isa()


def set_isa(name: str) -> None:
    """Overrides the choice of the fastest variant, as PADDLE_MOE_ISA does at start-up."""
    library.select_isa(name)


def get_num_threads() -> int:
    return library.thread_count()


def set_num_threads(threads: int) -> None:
    """Overrides the default of one thread per usable core, as PADDLE_MOE_NUM_THREADS does."""
    library.set_thread_count(threads)
