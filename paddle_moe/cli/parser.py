"""The commands' options. Nothing here imports Paddle, so `--help` answers at once."""

import argparse
import dataclasses

from paddle_moe import __version__
from paddle_moe.cli import commands
from paddle_moe.engine.options import Options

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def boolean(text: str) -> bool:
    if text.lower() not in _TRUTH:
        raise ValueError(text)
    return _TRUTH[text.lower()]


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument(
        "--model_name_or_path", required=True, metavar="MODEL", help="a folder or a Hugging Face id"
    )
    for option in dataclasses.fields(Options):
        shown_default = "" if option.default is None else " (default: %(default)s)"
        action = group.add_argument(
            f"--{option.name}",
            default=option.default,
            choices=option.metadata["choices"],
            help=option.metadata["help"] + shown_default,
        )
        if option.type is bool:
            action.type, action.nargs, action.const, action.metavar = boolean, "?", True, "BOOL"
        elif option.type in (int, int | None):
            action.type, action.metavar = count, "N"


def _add_answer_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("answer").add_argument
    add(
        "--chat_template",
        metavar="FILE",
        help="a Jinja file instead of the model's template, or 'none'",
    )
    add("--system", metavar="TEXT", help="a system message")
    add(
        "--max_length",
        type=count,
        default=1024,
        metavar="N",
        help="new tokens at most (default: %(default)s)",
    )
    add("--temperature", type=float, default=0.0, metavar="T", help="0, the default, is greedy")
    add("--top_k", type=int, default=0, metavar="K", help="0, the default, keeps every token")
    add("--top_p", type=float, default=1.0, metavar="P", help="(default: %(default)s)")
    add("--repetition_penalty", type=float, default=1.0, metavar="R", help="(default: %(default)s)")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add(
        "--stop",
        action="append",
        default=[],
        metavar="TEXT",
        help="ends the answer; may be repeated",
    )


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="paddle-moe", description="Run llama and MoE models on fused Paddle ops."
    )
    parser.add_argument("--version", action="version", version=f"paddle-moe {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(command: commands.Command) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(
            command.__name__, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        subparser.set_defaults(command=command)
        if command is not commands.doctor:
            _add_model_options(subparser)
        return subparser

    generate = add_command(commands.generate)
    generate.add_argument("--prompt", required=True, metavar="TEXT", help="'-' reads it from stdin")
    _add_answer_options(generate)

    _add_answer_options(add_command(commands.chat))

    add = add_command(commands.bench).add_argument_group("work").add_argument
    add(
        "--src_length",
        type=count,
        default=512,
        metavar="N",
        help="tokens to prefill (default: %(default)s)",
    )
    add(
        "--max_length",
        type=count,
        default=64,
        metavar="N",
        help="tokens to decode (default: %(default)s)",
    )
    add(
        "--batch_size",
        type=count,
        default=16,
        metavar="N",
        help="sequences to decode together (default: %(default)s)",
    )
    add(
        "--repeats",
        type=count,
        default=3,
        metavar="N",
        help="runs to take the median of (default: %(default)s)",
    )
    add_command(commands.doctor).add_argument(
        "--device", **Options.__dataclass_fields__["device"].metadata
    )
    return parser
