"""Loads the compiled library, registers its ops with Paddle, and calls them."""

import importlib
import json
import logging
import numbers
import os
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from paddle_moe import host

# Importing Paddle sets the root logger to print INFO, and with it every request of a download.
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


@cache
def _register(name: str) -> str:
    """Registers one of the ops' Paddle signatures, or all of them for an empty name.

    They are registered on demand because Paddle copies its whole table of custom ops on each eager
    call of one, so every entry slows training down.
    """
    library.declare_graph_ops(name)
    paddle.utils.cpp_extension.load_op_meta_info_and_register_op(library.__file__)
    return name


def register() -> None:
    """Registers every op with Paddle. Call it before loading a saved program."""
    _register("")


_SCALARS: dict[str, tuple[Any, type]] = {
    "a bool": ((bool, np.bool_), bool),
    "an integer": (numbers.Integral, int),
    "a number": (numbers.Real, float),
    "a string": (str, str),
}


def is_tensor(value: object) -> bool:
    """Whether the value is an eager tensor or a tensor in a static graph."""
    return isinstance(value, paddle.Tensor | paddle.pir.Value)


def without_gradient(value: Any) -> Any:
    """Detaches an input that gets no gradient, such as the indices of `paddle.topk`.

    Paddle's autograd waits for a gradient along every edge, and silently skips everything behind an
    edge that never gets one.
    """
    return value.detach() if is_tensor(value) and not value.stop_gradient else value


def _checked(op: str, name: str, kind: str, value: Any) -> Any:
    """Paddle aborts the process if an argument of a graph's custom op has the wrong type."""
    is_eager = type(value) is not paddle.pir.Value and isinstance(value, paddle.Tensor)
    if kind in _SCALARS:
        accepted, convert = _SCALARS[kind]
        if isinstance(value, accepted):
            return convert(value)
    elif is_eager and not (
        paddle.in_dynamic_mode() or paddle.base.dygraph.base.in_to_static_mode()
    ):
        raise TypeError(f"{op}: {name} is an eager tensor, but paddle.enable_static() is in force")
    elif is_eager or type(value) is paddle.pir.Value:
        return without_gradient(value) if value.dtype in (paddle.int32, paddle.int64) else value
    raise TypeError(f"{op}: {name} must be {kind}, got {type(value).__name__}")


def _call_registered(op: str, arguments: tuple[Any, ...]) -> list[paddle.Tensor]:
    """Runs an op as a Paddle custom op, in the form that csrc/paddle/graph_ops.h describes."""
    required: dict[str, Any] = {}
    optional: dict[str, Any] = {}
    options = []
    for (name, kind, default), value in zip(library.PARAMETERS[op], arguments, strict=True):
        if type(value) is type(default) and value == default and kind != "a paddle.Tensor":
            continue
        value = _checked(op, name, kind, value)
        if kind in _SCALARS:
            options.append(f"{name}={value}")
        else:
            (required if kind == "a paddle.Tensor" else optional)[name] = value
    tensors = required | optional
    words = [op, *tensors, *options]
    registered_name = _register(library.graph_op_name(words))
    return paddle._C_ops._run_custom_op(registered_name, *tensors.values(), words)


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
    return _call_registered(op, arguments)
