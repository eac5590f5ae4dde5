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
from paddle_moe.server.config import API_KEY_VARIABLE, ServerConfig

_MODEL_HELP = "a folder, a GGUF file, or a name on Hugging Face or PaddleNLP's hub"


def _add(
    group: Any,
    name: str,
    metavar: str,
    help: str,
    type: Any = str,
    default: Any = None,
    **more: Any,
) -> None:
    """Adds a flag that takes a value. Its help gets the default, unless that is None."""
    help += "" if default is None else " (default: %(default)s)"
    group.add_argument(f"--{name}", type=type, default=default, metavar=metavar, help=help, **more)


def _add_count(group: Any, name: str, default: int, help: str) -> None:
    _add(group, name, "N", help, count, default)


def _add_option(group: Any, name: str, help: str = "") -> None:
    option = Options.__dataclass_fields__[name]
    help, choices = help or option.metadata["help"], option.metadata["choices"]
    if option.type is bool:
        add_boolean(group, name, f"{help} (default: %(default)s)", bool(option.default))
    elif choices:
        _add(group, name, "|".join(choices), help, partial(one_of, choices), option.default)
    else:
        _add(group, name, "N", help, count, option.default)


def _add_engine_options(parser: argparse.ArgumentParser, *, with_model: bool = True) -> None:
    group = parser.add_argument_group("model")
    if with_model:
        _add(group, "model_name_or_path", "MODEL", _MODEL_HELP, required=True)
    for option in dataclasses.fields(Options):
        _add_option(group, option.name)


def _add_sampling_options(
    group: Any, *, temperature: float, top_p: float, from_model: bool
) -> None:
    """With `from_model`, flags default to None, so that generation_config.json can fill them."""
    _add_count(group, "max_length", 1024, "maximum number of new tokens")
    for name, metavar, help, kind, default in (
        ("temperature", "T", "0 is greedy", float, temperature),
        ("top_k", "K", "0 keeps every token", int, 0),
        ("top_p", "P", "1 keeps every token", float, top_p),
        ("repetition_penalty", "R", "1 is no penalty", float, 1),
    ):
        help += f" (default: generation_config.json's, or else {default})" if from_model else ""
        _add(group, name, metavar, help, kind, None if from_model else default)
    _add(group, "seed", "N", "makes sampling repeatable", int)
    help = "a Jinja file or chat_template.json that replaces the model's template, or 'none'"
    _add(group, "chat_template", "FILE", help)
    help = "parse special tokens such as <|im_end|> in messages, instead of keeping them as text"
    add_boolean(group, "allow_control_tokens", help)


def _add_answer_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("answer")
    _add_sampling_options(group, temperature=0, top_p=1, from_model=True)
    _add(group, "system", "TEXT", "a system message")
    _add(group, "stop", "TEXT", "a stop string; may be repeated", action="append")


def _add_predict_options(parser: argparse.ArgumentParser) -> None:
    files = parser.add_argument_group("files")
    help = 'JSON Lines or an array, with "src" and optional "tgt" (default: a built-in prompt)'
    _add(files, "data_file", "FILE", help, lambda text: Path(text) if text else None)
    _add(files, "output_file", "FILE", "gets a JSON line for each prompt", Path, "output.json")
    add_boolean(files, "resume", "reuse the answers of an interrupted run")
    help = "copies of the built-in prompt; --max_batch_size limits a batch"
    _add_count(files, "batch_size", 1, help)
    group = parser.add_argument_group("answer")
    _add_count(group, "src_length", 1024, "maximum prompt tokens; longer prompts lose their start")
    _add(group, "min_length", "N", "minimum number of new tokens", int, 1)
    _add(group, "decode_strategy", "NAME", "sampling or greedy_search", default="sampling")
    _add_sampling_options(group, temperature=0.95, top_p=0.7, from_model=False)
    add_boolean(group, "benchmark", "decode to --max_length, and report the rate")
    predictor_flags.add_flags(parser)


def _add_export_options(parser: argparse.ArgumentParser) -> None:
    _add(parser, "model_name_or_path", "MODEL", _MODEL_HELP, required=True)
    _add(
        parser,
        "output_path",
        "FOLDER",
        "a new or empty folder, or an earlier export",
        Path,
        required=True,
    )
    _add_option(parser, "quant_type", "quantise the weights; a8w8 and a8w4 run on CPU only")
    _add_option(parser, "dtype", "a 16-bit type rounds float32 weights to it")
    _add(
        parser, "calibration_file", "FILE", "a UTF-8 text that guides the rounding to 4 bits", Path
    )
    _add_count(parser, "calibration_tokens", 16384, "tokens to take from all over that text")
    _add_option(parser, "progress", "show a progress bar on a terminal")
    predictor_flags.add_flags(parser)
    predictor_flags.add_run_time_flags(parser)


def _add_server_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("server")
    _add(group, "host", "HOST", "the address to listen on", default="127.0.0.1")
    _add(group, "port", "N", "0 picks a free port", int, 8000)
    help = f"accepted keys (default: ${API_KEY_VARIABLE}, split at commas, and not shown by ps)"
    _add(group, "api_key", "KEY", help, action="extend", nargs="+")
    add_boolean(group, "allow_no_api_key", "allow a --host other than loopback without a key")
    _add(group, "served_model_name", "NAME", "the API's model name (default: --model_name_or_path)")
    _add(group, "chat_template", "FILE", "replaces the model's chat template")
    for name, help in {
        "max_body_bytes": "size limit of a request",
        "max_choices": "limit on a request's prompts times n",
        "max_queue": "limit on running and waiting choices",
        "max_queue_tokens": "limit on the prompt tokens of running and waiting choices",
        "shutdown_seconds": "time that running requests get to finish after SIGTERM",
    }.items():
        _add_count(group, name, getattr(ServerConfig, name), help)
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
        if command not in (commands.doctor, commands.export):
            _add_engine_options(subparser, with_model=command is not commands.run)
        return subparser

    generate = add_command(commands.generate)
    _add(generate, "prompt", "TEXT", "'-' reads it from stdin", required=True)
    _add_answer_options(generate)
    _add_answer_options(add_command(commands.chat))
    _add_predict_options(add_command(commands.predict))
    _add_export_options(add_command(commands.export))
    _add_server_options(add_command(commands.serve))

    run = add_command(commands.run)
    run.add_argument("script", type=Path, metavar="SCRIPT")
    run.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGS", help="passed to SCRIPT")

    work = add_command(commands.bench).add_argument_group("work")
    _add_count(work, "src_length", 512, "tokens to prefill")
    _add_count(work, "max_length", 64, "tokens to decode")
    _add_count(work, "batch_size", 16, "sequences to decode together")
    _add_count(work, "repeats", 3, "runs to take the median of")

    text = add_command(commands.accuracy).add_argument_group("text")
    _add(text, "text_file", "FILE", "a UTF-8 text", Path, required=True)
    help = "the original of a model that is stored quantised (default: the same model)"
    _add(text, "reference_model", "MODEL", help)
    _add_count(text, "tokens", 4096, "tokens to use, from the start of the text")
    _add_count(text, "src_length", 512, "window length in tokens; the second half is scored")

    doctor = add_command(commands.doctor)
    for name in ("device", *(f"{kind}_parallel_degree" for kind in ("tensor", "data", "expert"))):
        _add_option(doctor, name)
    return parser
