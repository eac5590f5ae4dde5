"""`paddle-moe predict`: PaddleNLP's predictor.py on our engine."""

import signal
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from paddle_moe.cli.examples import Example, OrderedOutput, check_output, read_examples
from paddle_moe.cli.loading import load_llm
from paddle_moe.cli.predictor_flags import refuse_unsupported
from paddle_moe.engine.locate import locate
from paddle_moe.engine.requests import SamplingParams
from paddle_moe.engine.zoo import read_spec
from paddle_moe.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from paddle_moe.engine.llm import LLM

_BUILT_IN_PROMPT = "解释一下温故而知新"


def _report(affected: Sequence[Example], what: str) -> None:
    if affected:
        print(
            f"paddle-moe: {what}: {len(affected)}, the first at {affected[0].place}",
            file=sys.stderr,
        )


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
            seed=None if arguments.seed is None else arguments.seed + index,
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


def _encode(
    examples: list[Example], tokenizer: Tokenizer, as_chat: bool, limit: int
) -> list[list[int]]:
    prompts, cut = [], []
    for example in examples:
        try:
            text = tokenizer.render_chat(example.messages) if as_chat else str(example.source)
            ids = tokenizer.encode(text, add_special_tokens=not as_chat)
            if not ids:
                raise ValueError("the prompt is empty")
            prompts.append(tokenizer.keep_last(ids, limit, has_special_tokens=not as_chat))
        except ValueError as error:
            raise ValueError(f"{example.place}: {error}") from None
        if len(ids) > limit:
            cut.append(example)
    _report(cut, f"prompts cut to their last {limit} tokens (--src_length)")
    return prompts


def _answer(
    llm: "LLM",
    tokenizer: Tokenizer,
    examples: list[Example],
    prompts: list[list[int]],
    params: list[SamplingParams],
    arguments: Namespace,
) -> None:
    output, failures, new_tokens = OrderedOutput(arguments.output_file), [], 0
    start = time.perf_counter()
    bar = tqdm(total=len(examples), unit="line", disable=None if arguments.progress else True)
    try:
        with bar, closing(output), closing(llm.as_completed(prompts, params)) as completions:
            for index, completion in completions:
                ids = completion.token_ids
                text = tokenizer.decode(ids[:-1] if completion.finish_reason == "stop" else ids)
                record = examples[index].record(text)
                if completion.error:
                    record["error"] = completion.error
                    failures.append(f"{examples[index].place}: {completion.error}")
                output.add(index, record)
                new_tokens += len(ids)
                bar.update()
                if not arguments.data_file:
                    sys.stdout.buffer.write(f"{text}\n".encode())
    finally:
        share = f"{output.written} of {len(examples)} lines"
        print(f"paddle-moe: wrote {share} to {arguments.output_file}", file=sys.stderr)
    if arguments.benchmark:
        rate = new_tokens / (time.perf_counter() - start)
        print(f"paddle-moe: {new_tokens} new tokens, {rate:.1f} a second", file=sys.stderr)
    if failures:
        raise RuntimeError(f"{len(failures)} of {len(examples)} prompts failed; {failures[0]}")


def predict(arguments: Namespace) -> None:
    refuse_unsupported(arguments)
    _check_length(arguments, arguments.total_max_length, "--total_max_length")
    examples = [Example("the built-in prompt", _BUILT_IN_PROMPT, "")] * arguments.batch_size
    if arguments.data_file:
        examples = list(read_examples(arguments.data_file))
        if not examples:
            raise ValueError(f"{arguments.data_file} has no prompts")
    params = _sampling_params(arguments, len(examples))
    check_output(arguments.output_file, arguments.data_file)

    folder = locate(arguments.model_name_or_path)
    _check_length(arguments, read_spec(folder).rope.max_positions, "the model")
    template = arguments.chat_template or arguments.model_name_or_path
    no_template = template.lower() == "none"
    is_own = no_template or template == arguments.model_name_or_path
    tokenizer = Tokenizer(folder, None if is_own else Path(template))
    as_chat = tokenizer.has_chat_template and not no_template
    if not as_chat:
        chats = [example for example in examples if len(example.messages) > 1]
        _report(chats, "chats of which only the first turn is answered, with no chat template")
        examples = [example.first_turn() for example in examples]
    prompts = _encode(examples, tokenizer, as_chat, arguments.src_length)

    with load_llm(arguments) as llm:
        _check_length(arguments, llm.limits.max_length, llm.limits.max_length_reason)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
        _answer(llm, tokenizer, examples, prompts, params, arguments)
