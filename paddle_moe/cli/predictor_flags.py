"""Accepts, translates or refuses the flags that select a back end in PaddleNLP's predictor.py."""

import argparse
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from paddle_moe.cli.values import FALSE, add_boolean, count

# These flags turn on fused kernels, which our engine always uses.
ALWAYS_ON = ("inference_model", "block_attn", "append_attn", "use_flash_attention")

_SPECULATION = "draft tokens come from the context, and are verified exactly"
_AVX = "our CPU kernels are always used"
# Maps each flag to its harmless values, and to the reason for refusing any other value.
UNSUPPORTED: dict[str, tuple[Sequence[str], str]] = {
    "mode": (["dynamic", "static"], "it is dynamic or static, which run alike"),
    "model_prefix": (["model"], "an exported folder's weights are always model.safetensors"),
    "model_type": ([], "the family comes from config.json"),
    "lora_path": ([], "merge the adapter into the model first"),
    "prefix_path": ([], "prefix tuning is not implemented"),
    "export_precache": (FALSE, "prefix tuning is not implemented"),
    "block_size": (["64"], "a block of the cache has 64 tokens"),
    "cachekv_int8_type": (["dynamic"], "scales are computed for each token; use dynamic"),
    "use_fake_parameter": (FALSE, "weights are quantised while loading, with no scale files"),
    "avx_model": (FALSE, _AVX),
    "avx_type": ([], _AVX),
    "avx_cachekv_type": (["fp16"], "see --kv_cache_dtype"),
    "speculate_verify_window": (["2"], _SPECULATION),
    "speculate_max_candidate_len": (["5"], _SPECULATION),
    "draft_model_name_or_path": ([], _SPECULATION),
    "draft_model_quant_type": ([], _SPECULATION),
    "return_full_hidden_states": (FALSE, "only text is written"),
}
# A script other than predictor.py may mean something else by these, so `run` leaves them to it.
_AMBIGUOUS_FLAGS = ("mode", "model_type", "model_prefix")
# export_model.py takes all of predictor.py's flags. These are not part of an exported folder.
_RUN_TIME_FLAGS = (
    *("device", "batch_size", "src_length", "min_length", "max_length", "total_max_length"),
    *("decode_strategy", "top_k", "top_p", "temperature", "repetition_penalty", "benchmark"),
    *("chat_template", "data_file", "output_file", "speculate_method"),
    *("speculate_max_draft_token_num", "speculate_max_ngram_size"),
)
_TAKEN_OPTIONS: dict[str, Callable[[str], object]] = {
    "quant_type": str,
    "speculate_method": str,
    "speculate_max_draft_token_num": count,
    "speculate_max_ngram_size": count,
}


def add_flags(parser: argparse.ArgumentParser, *, skip: Sequence[str] = ()) -> None:
    for name in ALWAYS_ON:
        add_boolean(parser, name, "has no effect, as it is always on", default=True)
    for name in UNSUPPORTED.keys() - skip:
        parser.add_argument(
            f"--{name}", nargs="?", const="true", default="", help=argparse.SUPPRESS
        )


def add_run_time_flags(parser: argparse.ArgumentParser) -> None:
    """Accepts and ignores the flags that are given again when an exported folder is run."""
    for name in _RUN_TIME_FLAGS:
        parser.add_argument(f"--{name}", nargs="?", help=argparse.SUPPRESS)


def refuse_unsupported(arguments: argparse.Namespace) -> None:
    for name, (harmless, reason) in UNSUPPORTED.items():
        value = getattr(arguments, name, "")
        if value.lower() not in ("", "none", *harmless):
            raise ValueError(f"--{name} {value} is not supported: {reason}")


def implied_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the options of `LLM` that predictor.py sets through flags of other names."""
    if getattr(arguments, "cachekv_int8_type", "").lower() != "dynamic":
        return {}
    if (other := getattr(arguments, "kv_cache_dtype", None)) not in (None, "int8"):
        raise ValueError(f"--cachekv_int8_type dynamic contradicts --kv_cache_dtype {other}")
    return {"kv_cache_dtype": "int8"}


def take_from_script(arguments: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Splits a script's arguments into those that it keeps, and options for `LLM`."""
    parser = argparse.ArgumentParser("paddle-moe run", add_help=False, allow_abbrev=False)
    add_flags(parser, skip=_AMBIGUOUS_FLAGS)
    for name, kind in _TAKEN_OPTIONS.items():
        parser.add_argument(f"--{name}", type=kind)
    taken, left = parser.parse_known_args(arguments)
    # In static mode the script would look for a Paddle program instead of loading the model.
    left = [
        word.replace("static", "dynamic")
        if word == "--mode=static" or (flag, word) == ("--mode", "static")
        else word
        for flag, word in itertools.pairwise(["", *left])
    ]
    refuse_unsupported(taken)
    values = {name: getattr(taken, name) for name in _TAKEN_OPTIONS}
    given = {
        name: value for name, value in values.items() if str(value).lower() not in ("", "none")
    }
    return left, given | implied_options(taken)
