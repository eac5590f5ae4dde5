"""`paddle-moe predict`: PaddleNLP's predictor.py on our engine."""

import hashlib
import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from paddle_moe.checkpoint.locate import locate
from paddle_moe.checkpoint.zoo import read_spec
from paddle_moe.cli.answers import Answers, check_output, open_answers
from paddle_moe.cli.examples import Example, read_examples
from paddle_moe.cli.loading import exit_on_signals, load_llm
from paddle_moe.cli.predictor_flags import refuse_unsupported
from paddle_moe.engine.requests import SamplingParams, derive_seed
from paddle_moe.text.tokenizer import MAX_CHARACTERS_PER_TOKEN, Tokenizer

if TYPE_CHECKING:
    from paddle_moe.engine.llm import LLM

_BUILT_IN_PROMPT = "解释一下温故而知新"
_TOTAL_MAX_LENGTH = 4096
# This exceeds what a chat template adds, so that cutting the text cannot change the kept tokens.
_MIN_TAIL_TOKENS = 1024
# The flags that an answer depends on, besides its prompt and its SamplingParams.
_MODEL_FLAGS = ("model_name_or_path", "dtype", "quant_type", "kv_cache_dtype", "cachekv_int8_type")


def _log(message: str) -> None:
    print(f"paddle-moe: {message}", file=sys.stderr)


def _report(affected: Sequence[Example], what: str) -> None:
    if affected:
        _log(f"{what}: {len(affected)}, the first at {affected[0].location}")


def _sampling_params(arguments: Namespace, count: int) -> list[SamplingParams]:
    if arguments.decode_strategy not in ("sampling", "greedy_search"):
        raise ValueError(
            f"--decode_strategy {arguments.decode_strategy} is not supported: "
            "use sampling or greedy_search"
        )
    return [
        SamplingParams(
            max_tokens=arguments.max_length,
            min_tokens=arguments.min_length,
            temperature=arguments.temperature if arguments.decode_strategy == "sampling" else 0,
            top_k=arguments.top_k,
            top_p=arguments.top_p,
            repetition_penalty=arguments.repetition_penalty,
            seed=derive_seed(arguments.seed, index),
            ignore_eos=arguments.benchmark,
        )
        for index in range(count)
    ]


def _check_length(arguments: Namespace, limit: int, reason: str) -> None:
    if arguments.src_length + arguments.max_length > limit:
        raise ValueError(
            f"--src_length {arguments.src_length} and --max_length {arguments.max_length} "
            f"add up to more than the {limit} tokens that {reason} allows"
        )


def _encode_tail(example: Example, encode: Callable[[Example], list[int]], limit: int) -> list[int]:
    """Encodes the whole prompt, or a tail of well over `limit` tokens, as tokenising a huge prompt
    would take gigabytes."""
    limit = max(limit, _MIN_TAIL_TOKENS)
    characters = MAX_CHARACTERS_PER_TOKEN * limit
    while True:
        ids = encode(tail := example.tail(characters))
        if tail is example or len(ids) > 2 * limit:
            return ids
        characters *= 2


def _encode(
    examples: list[Example], tokenizer: Tokenizer, as_chat: bool, arguments: Namespace
) -> list[list[int]]:
    def encode(example: Example) -> list[int]:
        if not as_chat:
            return tokenizer.encode(str(example.source))
        variables = {"allow_control_tokens": arguments.allow_control_tokens}
        return tokenizer.encode_chat(example.messages, variables)

    prompts, cut, limit = [], [], arguments.src_length
    for example in examples:
        try:
            ids = _encode_tail(example, encode, limit)
            if not ids:
                raise ValueError("the prompt is empty")
            prompts.append(tokenizer.truncate_left(ids, limit, has_special_tokens=not as_chat))
        except ValueError as error:
            raise ValueError(f"{example.location}: {error}") from None
        if len(ids) > limit:
            cut.append(example)
    _report(cut, f"prompts cut to their last {limit} tokens (--src_length)")
    return prompts


def _keys(
    arguments: Namespace, prompts: list[list[int]], params: list[SamplingParams]
) -> list[str]:
    """Returns a hash for each prompt. `--resume` reuses an answer only if its hash matches."""
    model = [os.path.normpath(getattr(arguments, name) or "") for name in _MODEL_FLAGS]
    return [
        hashlib.sha256(ascii([model, *request]).encode()).hexdigest()[:32]
        for request in zip(range(len(prompts)), prompts, params, strict=True)
    ]


def _answer(
    llm: "LLM",
    tokenizer: Tokenizer,
    examples: list[Example],
    requests: dict[int, tuple[list[int], SamplingParams]],
    answers: Answers,
    arguments: Namespace,
) -> None:
    """Generates an answer for each of `requests`, whose keys are indices into `examples`."""
    failures, new_tokens, start = [], 0, time.perf_counter()
    indices, (prompts, params) = list(requests), zip(*requests.values(), strict=True)
    bar = tqdm(
        total=len(examples),
        initial=len(answers.records),
        unit="line",
        disable=None if arguments.progress else True,
    )
    with bar, closing(llm.as_completed(prompts, params)) as completions:
        for position, completion in completions:
            index, ids = indices[position], completion.token_ids
            text = tokenizer.decode(ids[:-1] if completion.finish_reason == "stop" else ids)
            record = examples[index].record(text)
            if completion.error:
                record["error"] = completion.error
                failures.append(f"{examples[index].location}: {completion.error}")
            answers.add(index, record, failed=bool(completion.error))
            new_tokens += len(ids)
            bar.update()
            if not arguments.data_file:
                sys.stdout.buffer.write(f"{text}\n".encode())
    if arguments.benchmark:
        rate = new_tokens / (time.perf_counter() - start)
        _log(f"{new_tokens} new tokens, {rate:.1f} a second")
    if failures:
        raise RuntimeError(f"{len(failures)} of {len(examples)} prompts failed; {failures[0]}")


def predict(arguments: Namespace) -> None:
    refuse_unsupported(arguments)
    _check_length(arguments, arguments.total_max_length or _TOTAL_MAX_LENGTH, "--total_max_length")
    examples = [Example("the built-in prompt", _BUILT_IN_PROMPT, "")] * arguments.batch_size
    if arguments.data_file:
        examples = list(read_examples(arguments.data_file))
        if not examples:
            raise ValueError(f"{arguments.data_file} has no prompts")
    params = _sampling_params(arguments, len(examples))
    check_output(arguments.output_file, arguments.data_file)

    folder = locate(arguments.model_name_or_path)
    context = (
        read_spec(folder).for_context(arguments.src_length + arguments.max_length).max_positions
    )
    _check_length(arguments, context, "the model")
    arguments.total_max_length = arguments.total_max_length or min(_TOTAL_MAX_LENGTH, context)
    template = arguments.chat_template or arguments.model_name_or_path
    no_template = template.lower() == "none"
    is_own = no_template or template == arguments.model_name_or_path
    tokenizer = Tokenizer(folder, None if is_own else Path(template))
    as_chat = tokenizer.has_chat_template and not no_template
    if not as_chat:
        chats = [example for example in examples if len(example.messages) > 1]
        _report(chats, "chats of which only the first turn is answered, with no chat template")
        examples = [example.first_turn() for example in examples]
    prompts = _encode(examples, tokenizer, as_chat, arguments)

    answers = open_answers(arguments.output_file, _keys(arguments, prompts, params))
    try:
        if arguments.resume:
            answers.resume([example.record("") for example in examples])
            _log(f"{len(answers.records)} lines are done already")
        pairs = enumerate(zip(prompts, params, strict=True))
        if requests := {index: pair for index, pair in pairs if index not in answers.records}:
            with load_llm(arguments) as llm:
                _check_length(arguments, llm.limits.max_length, llm.limits.max_length_reason)
                exit_on_signals()
                _answer(llm, tokenizer, examples, requests, answers, arguments)
    finally:
        _log(answers.close())
