"""The flags of PaddleNLP's predictor.py that choose how it computes, and what we make of them."""

import argparse
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from paddle_moe.cli.values import FALSE, add_boolean, count

# We always compute as these ask.
ALWAYS_ON = ("inference_model", "block_attn", "append_attn", "use_flash_attention")

_SPECULATION = "guesses come from the context, and are verified exactly"
_AVX = "our CPU kernels are always used"
# The values that ask for nothing, and why no other can be had.
UNSUPPORTED: dict[str, tuple[Sequence[str], str]] = {
    "mode": (["dynamic"], "give the checkpoint, not an exported program"),
    "model_prefix": (["model"], "give the checkpoint, not an exported program"),
    "model_type": ([], "the family comes from config.json"),
    "lora_path": ([], "merge the adapter into the model first"),
    "prefix_path": ([], "prefix tuning is not implemented"),
    "export_precache": (FALSE, "prefix tuning is not implemented"),
    "block_size": (["64"], "a block of the cache has 64 tokens"),
    "cachekv_int8_type": (["dynamic"], "scales are found for each token; use dynamic"),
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
_GENERAL_NAMES = ("mode", "model_type", "model_prefix")
_TAKEN_OPTIONS: dict[str, Callable[[str], object]] = {
    "quant_type": str,
    "speculate_method": str,
    "speculate_max_draft_token_num": count,
    "speculate_max_ngram_size": count,
}


def add_flags(parser: argparse.ArgumentParser, *, but: Sequence[str] = ()) -> None:
    for name in ALWAYS_ON:
        add_boolean(parser, name, default=True, help="accepted; that is always how we compute")
    for name in UNSUPPORTED.keys() - but:
        parser.add_argument(
            f"--{name}", nargs="?", const="true", default="", help=argparse.SUPPRESS
        )


def refuse_unsupported(arguments: argparse.Namespace) -> None:
    for name, (harmless, reason) in UNSUPPORTED.items():
        value = getattr(arguments, name, "")
        if value.lower() not in ("", "none", *harmless):
            raise ValueError(f"--{name} {value} is not supported: {reason}")


def implied_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options of `LLM` that predictor.py spells in another way."""
    if getattr(arguments, "cachekv_int8_type", "").lower() != "dynamic":
        return {}
    if (other := getattr(arguments, "kv_cache_dtype", None)) not in (None, "int8"):
        raise ValueError(f"--cachekv_int8_type dynamic contradicts --kv_cache_dtype {other}")
    return {"kv_cache_dtype": "int8"}


def take_from_script(arguments: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """What is left for the script, and the options of `LLM` that the rest stands for."""
    parser = argparse.ArgumentParser("paddle-moe run", add_help=False, allow_abbrev=False)
    add_flags(parser, but=_GENERAL_NAMES)
    for name, kind in _TAKEN_OPTIONS.items():
        parser.add_argument(f"--{name}", type=kind)
    taken, left = parser.parse_known_args(arguments)
    if "--mode=static" in left or ("--mode", "static") in itertools.pairwise(left):
        taken.mode = "static"
    refuse_unsupported(taken)
    values = {name: getattr(taken, name) for name in _TAKEN_OPTIONS}
    given = {
        name: value for name, value in values.items() if str(value).lower() not in ("", "none")
    }
    return left, given | implied_options(taken)
