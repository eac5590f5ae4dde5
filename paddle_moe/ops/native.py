"""Loads the compiled library, registers its ops with Paddle, and calls them."""

import importlib
import json
import logging
import os
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from paddle_moe import host

# Importing Paddle sets the root logger to INFO, which would log every HTTP request of a download.
_root_logger = logging.getLogger()
_root_state = _root_logger.level, _root_logger.handlers[:]
try:
    import paddle
except ModuleNotFoundError as error:
    if error.name != "paddle":
        raise
    raise ImportError(
        'paddle_moe needs Paddle: install it with the "cpu" extra, or pip install paddlepaddle'
    ) from None
_root_logger.setLevel(_root_state[0])
_root_logger.handlers[:] = _root_state[1]

__all__ = ["register"]

_REBUILD = (
    "rebuild it from its source folder: "
    "pip install --no-build-isolation --force-reinstall --no-deps ."
)


def _load() -> Any:
    places = importlib.import_module("paddle_moe").__path__
    records = [record for place in places if (record := Path(place, "_build.json")).exists()]
    built = json.loads(records[0].read_text())["paddle"] if records else None
    versions = (
        f"built against Paddle {built or '(not built)'}, running on Paddle {paddle.__version__}"
    )
    # Paddle's C++ interface changes between minor versions, and a mismatch can crash.
    if built and built.split(".")[:2] != paddle.version.full_version.split(".")[:2]:
        raise ImportError(f"paddle_moe was {versions}; {_REBUILD}")
    try:
        library = importlib.import_module("paddle_moe._native")
    except ImportError as error:
        if not built and Path(places[0]).with_name("setup.py").exists():
            raise ImportError(
                f"paddle_moe was imported from its source, {places[0]}, which is not built; "
                "run from another folder to use the installed one, or run `make build`"
            ) from None
        raise ImportError(
            f"paddle_moe's library did not load ({error}); {versions}; {_REBUILD}"
        ) from None
    paddle.utils.cpp_extension.load_op_meta_info_and_register_op(library.__file__)

    if isa := os.environ.get("PADDLE_MOE_ISA"):
        library.select_isa(isa)
    threads = os.environ.get("PADDLE_MOE_NUM_THREADS") or str(host.usable_cores())
    if not threads.isdecimal():
        raise ValueError(f"PADDLE_MOE_NUM_THREADS must be a positive integer, got {threads!r}")
    library.set_thread_count(int(threads))
    return library


library = _load()
_paddles_prune = paddle.static.pir_io.pir_prune_with_input


def _writes_in_place(op: Any) -> bool:
    """Whether a graph's op is `tally` or `write_rows`, or is an `if` or a loop that holds one."""
    is_write = op.name().startswith(("custom_op.paddle_moe_tally", "custom_op.paddle_moe_pack"))
    return is_write or any(_writes_in_place(each) for block in op.blocks() for each in block.ops)


def _prune_keeping_writes(program: Any, inputs: list[Any], outputs: list[Any]) -> None:
    """Saving a program prunes each op whose results are unused, even one that writes in place."""
    results = [op.results() for op in program.global_block().ops if _writes_in_place(op)]
    if not all(results):
        raise ValueError("cannot save tally or write_rows under an `if` that yields no value")
    _paddles_prune(program, inputs, list(chain(outputs, *results)))


@cache
def _register(name: str) -> None:
    """Registers one of the ops' Paddle signatures, or all of them for an empty name.

    They are registered on demand because Paddle copies its whole table of custom ops on each eager
    call of one, so every entry slows training down.
    """
    paddle.static.pir_io.pir_prune_with_input = _prune_keeping_writes
    declared = library.declare_graph_ops(name)
    paddle.utils.cpp_extension.load_op_meta_info_and_register_op(library.__file__)
    for each in declared:
        library.attach_symbolic_shapes(each)
    # A graph runs its ops without Python, so its GPU's kernel variants have to be chosen now.
    importlib.import_module("paddle_moe.ops.device").prepare_current_gpu()


def register() -> None:
    """Registers every op with Paddle. Call it before loading a saved program."""
    _register("")


def is_tensor(value: object) -> bool:
    """Whether the value is an eager tensor or a tensor in a static graph."""
    return isinstance(value, paddle.Tensor | paddle.pir.Value)


def without_gradient(value: Any) -> Any:
    """Detaches an input that gets no gradient, such as the indices of `paddle.topk`.

    Paddle's autograd waits for a gradient along every edge, and silently skips everything behind an
    edge that never gets one.
    """
    return value.detach() if is_tensor(value) and not value.stop_gradient else value


def _checked_input(op: str, name: str, value: Any) -> Any:
    """Paddle aborts the process if an input of a graph's custom op is not a tensor."""
    if not is_tensor(value):
        raise TypeError(f"{op}: {name} must be a paddle.Tensor, got {type(value).__name__}")
    accepts_eager = paddle.in_dynamic_mode() or paddle.base.dygraph.base.in_to_static_mode()
    if type(value) is not paddle.pir.Value and not accepts_eager:
        raise TypeError(f"{op}: {name} is an eager tensor, but paddle.enable_static() is in force")
    return without_gradient(value) if value.dtype in (paddle.int32, paddle.int64) else value


# `unified` makes to_static put the call into its graph instead of tracing through it.
@paddle.jit.marker.unified
def call(op: str, *arguments: Any) -> list[paddle.Tensor]:
    """Runs an op on arguments in the order in which csrc/ops declares them.

    In eager mode it bypasses Paddle's dispatch, which costs three times as much, unless an input
    needs a gradient.
    """
    if paddle.in_dynamic_mode():
        outputs = getattr(library, op)(*arguments)
        if outputs is not None:
            return outputs
    paddle_op, words, indices = library.describe_call(op, *arguments)
    tensors = [_checked_input(op, words[1 + n], arguments[i]) for n, i in enumerate(indices)]
    _register(paddle_op)
    return paddle._C_ops._run_custom_op(paddle_op, *tensors, words)
