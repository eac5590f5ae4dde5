"""The commands' options. Nothing here imports Paddle, so `--help` answers at once."""

import argparse
import dataclasses
from functools import partial
from pathlib import Path
from typing import Any

from paddle_moe import __version__
from paddle_moe.cli import commands, predictor_flags
from paddle_moe.cli.values import add_boolean, count, one_of
from paddle_moe.engine.options import Options
from paddle_moe.server.settings import API_KEY_VARIABLE, Settings


def _add_count(group: Any, name: str, default: int, help: str) -> None:
    group.add_argument(
        f"--{name}", type=count, default=default, metavar="N", help=f"{help} (default: %(default)s)"
    )


def _add_option(group: Any, name: str) -> None:
    option = Options.__dataclass_fields__[name]
    help, choices = option.metadata["help"], option.metadata["choices"]
    help += "" if option.default is None else " (default: %(default)s)"
    if option.type is bool:
        add_boolean(group, name, default=bool(option.default), help=help)
        return
    group.add_argument(
        f"--{name}",
        type=partial(one_of, choices) if choices else count,
        default=option.default,
        metavar="|".join(choices) if choices else "N",
        help=help,
    )


def _add_engine_options(parser: argparse.ArgumentParser, *, with_model: bool = True) -> None:
    group = parser.add_argument_group("model")
    if with_model:
        group.add_argument(
            "--model_name_or_path",
            required=True,
            metavar="MODEL",
            help="a folder, or a name on Hugging Face or PaddleNLP's hub",
        )
    for option in dataclasses.fields(Options):
        _add_option(group, option.name)


def _add_sampling_options(
    group: Any, *, temperature: float, top_p: float, from_model: bool
) -> None:
    """With `from_model`, a flag that is not given stays None, for the model's value to fill."""
    add = group.add_argument
    _add_count(group, "max_length", 1024, "new tokens at most")
    flags = (
        ("temperature", float, temperature, "T", "0 is greedy "),
        ("top_k", int, 0, "K", "0 keeps every token "),
        ("top_p", float, top_p, "P", ""),
        ("repetition_penalty", float, 1, "R", ""),
    )
    origin = "generation_config.json's, or else " if from_model else ""
    for name, kind, default, metavar, help in flags:
        add(
            f"--{name}",
            type=kind,
            default=None if from_model else default,
            metavar=metavar,
            help=f"{help}(default: {origin}{default})",
        )
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add(
        "--chat_template",
        metavar="FILE",
        help="a Jinja file or a chat_template.json instead of the model's template, or 'none'",
    )
    add_boolean(
        group,
        "allow_control_tokens",
        default=False,
        help="a message's <|im_end|> and the like become that token, instead of staying text",
    )


def _add_answer_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("answer")
    _add_sampling_options(group, temperature=0, top_p=1, from_model=True)
    group.add_argument("--system", metavar="TEXT", help="a system message")
    group.add_argument(
        "--stop",
        action="append",
        default=[],
        metavar="TEXT",
        help="ends the answer; may be repeated",
    )


def _add_predict_options(parser: argparse.ArgumentParser) -> None:
    files = parser.add_argument_group("files")
    files.add_argument(
        "--data_file",
        type=lambda text: Path(text) if text else None,
        metavar="FILE",
        help='JSON Lines or an array, with "src" and perhaps "tgt" (default: a built-in prompt)',
    )
    files.add_argument(
        "--output_file",
        type=Path,
        default=Path("output.json"),
        metavar="FILE",
        help="(default: %(default)s)",
    )
    add_boolean(files, "resume", default=False, help="keep the answers of a run that was cut short")
    _add_count(
        files, "batch_size", 1, "copies of the built-in prompt; --max_batch_size limits a batch"
    )
    group = parser.add_argument_group("answer")
    _add_count(group, "src_length", 1024, "longer prompts are cut from the left")
    group.add_argument(
        "--min_length",
        type=int,
        default=1,
        metavar="N",
        help="new tokens before one may end the answer (default: %(default)s)",
    )
    group.add_argument(
        "--decode_strategy",
        default="sampling",
        metavar="NAME",
        help="sampling, the default, or greedy_search",
    )
    _add_sampling_options(group, temperature=0.95, top_p=0.7, from_model=False)
    add_boolean(
        group, "benchmark", default=False, help="decode to --max_length, and report the rate"
    )
    predictor_flags.add_flags(parser)


def _add_server_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("server")
    add = group.add_argument
    add("--host", default="127.0.0.1", help="(default: %(default)s)")
    add("--port", type=int, default=8000, metavar="N", help="0 takes a free one (default: 8000)")
    add(
        "--api_key",
        action="extend",
        nargs="+",
        default=[],
        metavar="KEY",
        help=f"one or more (default: ${API_KEY_VARIABLE}, hidden from others, split at commas)",
    )
    add_boolean(group, "allow_no_api_key", default=False, help="on a --host beyond loopback")
    add("--served_model_name", metavar="NAME", help="(default: --model_name_or_path)")
    add("--chat_template", metavar="FILE", help="instead of the model's template")
    _add_count(group, "max_body_bytes", Settings.max_body_bytes, "of one request")
    _add_count(group, "max_choices", Settings.max_choices, "n, for all of a request's prompts")
    _add_count(group, "max_queue", Settings.max_queue, "choices that are running or waiting")
    _add_count(group, "max_queue_tokens", Settings.max_queue_tokens, "of those choices' prompts")
    _add_count(group, "shutdown_seconds", Settings.shutdown_seconds, "for requests after SIGTERM")
    parser.set_defaults(count_expert_tokens=True, max_pause_ms=250)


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
            _add_engine_options(subparser, with_model=command is not commands.run)
        return subparser

    generate = add_command(commands.generate)
    generate.add_argument("--prompt", required=True, metavar="TEXT", help="'-' reads it from stdin")
    _add_answer_options(generate)

    _add_answer_options(add_command(commands.chat))
    _add_predict_options(add_command(commands.predict))

    _add_server_options(add_command(commands.serve))

    run = add_command(commands.run)
    run.add_argument("script", type=Path, metavar="SCRIPT")
    run.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGS", help="the script's own")

    work = add_command(commands.bench).add_argument_group("work")
    _add_count(work, "src_length", 512, "tokens to prefill")
    _add_count(work, "max_length", 64, "tokens to decode")
    _add_count(work, "batch_size", 16, "sequences to decode together")
    _add_count(work, "repeats", 3, "runs to take the median of")

    text = add_command(commands.accuracy).add_argument_group("text")
    text.add_argument("--text_file", type=Path, required=True, metavar="FILE", help="in UTF-8")
    _add_count(text, "tokens", 4096, "from the start of the text")
    _add_count(text, "src_length", 512, "tokens of a window, whose second half is scored")

    doctor = add_command(commands.doctor)
    for name in ("device", *(f"{kind}_parallel_degree" for kind in ("tensor", "data", "expert"))):
        _add_option(doctor, name)
    return parser
