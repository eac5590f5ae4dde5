"""Imports Paddle and loads a model, once a command's arguments have been checked."""

import dataclasses
import signal
import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddle_moe.cli.predictor_flags import implied_options
from paddle_moe.engine.options import Options
from paddle_moe.parallel.launch.launcher import launcher_name, launcher_rank

if TYPE_CHECKING:
    from paddle_moe.engine.llm import LLM


def import_paddle() -> None:
    # Paddle would report Ctrl-C during its import as a broken installation.
    interrupts: list[bool] = []
    handler = signal.signal(signal.SIGINT, lambda *_: interrupts.append(True))
    from paddle_moe.ops.native import paddle

    signal.signal(signal.SIGINT, handler)
    if interrupts:
        raise KeyboardInterrupt
    paddle.disable_signal_handler()  # Paddle's handler prints a C++ traceback on SIGTERM


def exit_on_signals() -> None:
    """Turns SIGTERM and SIGHUP into an exception, so that unfinished files are dealt with."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup's SIG_IGN must stay
            signal.signal(number, lambda number, _: sys.exit(128 + number))


def read_text_file(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8: {error}") from None


def given_options(arguments: Namespace) -> dict[str, Any]:
    """Returns the options of `LLM` that differ from their defaults."""
    values = {
        option: getattr(arguments, option.name, option.default)
        for option in dataclasses.fields(Options)
    }
    given = {option.name: value for option, value in values.items() if value != option.default}
    return given | implied_options(arguments)


def should_run_command(arguments: Namespace) -> bool:
    """Under a launcher only rank 0 runs a command; other ranks serve its calls here until it exits.

    The exception is `run`, whose script runs on every rank as it would without paddle_moe.
    """
    if not launcher_name() or "script" in arguments:
        return True
    if arguments.command.__name__ == "export":  # one folder suits every layout
        return launcher_rank() == 0
    if Options(**given_options(arguments)).rank_count == 1:
        return True
    import_paddle()
    from paddle_moe.parallel.launch.context import get_context

    context = get_context()
    if "port" in arguments and not context.coordinator:
        # The server on rank 0 needs this rank to finish its requests after a signal.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
    return context.let_rank_zero_drive()


def load_llm(arguments: Namespace, chat_template: str | None = None) -> "LLM":
    import_paddle()
    from paddle_moe.engine.llm import LLM

    options = given_options(arguments)
    return LLM(arguments.model_name_or_path, chat_template=chat_template, **options)
