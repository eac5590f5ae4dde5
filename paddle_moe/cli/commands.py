"""One function for each command. Its docstring is the command's help text."""

import importlib.util
import io
import os
import statistics
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterable
from typing import Any

from paddle_moe.cli.loading import given_options, import_paddle, load_llm, read_text_file
from paddle_moe.cli.predictor_flags import take_from_script
from paddle_moe.engine.options import Options
from paddle_moe.engine.requests import SamplingParams
from paddle_moe.server.config import API_KEY_VARIABLE, ServerConfig, open_listener

Command = Callable[[Namespace], None]


def _sampling_params(arguments: Namespace, model_defaults: dict[str, Any]) -> SamplingParams:
    names = ("temperature", "top_k", "top_p", "repetition_penalty", "seed", "stop")
    given = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    return SamplingParams(arguments.max_length, **model_defaults | given)


def _opening_messages(arguments: Namespace) -> list[dict[str, str]]:
    return [] if arguments.system is None else [{"role": "system", "content": arguments.system}]


def _stdin() -> io.TextIOWrapper:
    if sys.stdin is None:
        raise ValueError("stdin is closed")
    return io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig")


def _print_answer(pieces: Iterable[str]) -> str:
    answer = ""
    for piece in pieces:
        sys.stdout.buffer.write(piece.encode())
        sys.stdout.flush()
        answer += piece
    print(flush=True)
    return answer


def generate(arguments: Namespace) -> None:
    """Answer one prompt."""
    _sampling_params(arguments, {})  # checks the flags before the model loads
    prompt = _stdin().read().rstrip("\n") if arguments.prompt == "-" else arguments.prompt
    if not prompt:
        raise ValueError("the prompt is empty")
    raw = arguments.chat_template == "none"
    llm = load_llm(arguments, None if raw else arguments.chat_template)
    params = _sampling_params(arguments, llm.sampling_defaults)
    if not raw and llm.tokenizer and llm.tokenizer.has_chat_template:
        messages = [*_opening_messages(arguments), {"role": "user", "content": prompt}]
        _print_answer(
            llm.stream(messages, params, allow_control_tokens=arguments.allow_control_tokens)
        )
    elif arguments.system is not None:
        raise ValueError("--system needs a chat template")
    else:
        answer = llm.stream(prompt, params)
        if not raw:
            print("The model has no chat template, so it continues the prompt.", file=sys.stderr)
        _print_answer(answer)


def chat(arguments: Namespace) -> None:
    """Hold a conversation, one line a turn. Ctrl-D ends it."""
    _sampling_params(arguments, {})  # checks the flags before the model loads
    if arguments.chat_template == "none":
        raise ValueError("chat needs a chat template; generate works without one")
    llm = load_llm(arguments, arguments.chat_template)
    if not (llm.tokenizer and llm.tokenizer.has_chat_template):
        raise ValueError(
            "the model has no tokenizer with a chat template; give one with --chat_template"
        )
    params = _sampling_params(arguments, llm.sampling_defaults)
    messages, allowed = _opening_messages(arguments), arguments.allow_control_tokens
    lines = _stdin()
    while True:
        if lines.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := lines.readline()):
            return
        if not line.strip():
            continue
        question = {"role": "user", "content": line.removesuffix("\n")}
        try:
            answer = _print_answer(
                llm.stream([*messages, question], params, allow_control_tokens=allowed)
            )
        except ValueError as error:
            if not lines.isatty():
                raise
            print(f"That message was dropped from the chat: {error}", file=sys.stderr)
        else:
            messages += [question, {"role": "assistant", "content": answer}]


def predict(arguments: Namespace) -> None:
    """Answer a JSON Lines file of prompts, with the flags of PaddleNLP's predictor.py."""
    from paddle_moe.cli import predict

    predict.predict(arguments)


def export(arguments: Namespace) -> None:
    """Save a model in its packed, and optionally quantised, form, which loads at once."""
    import_paddle()
    from paddle_moe.cli import export

    export.export(arguments)


def run(arguments: Namespace) -> None:
    """Run a PaddleNLP script, unmodified, with its models on our engine."""
    script_arguments, options = take_from_script(arguments.arguments)
    options |= given_options(arguments)
    Options(**options)
    if not arguments.script.is_file():
        raise ValueError(f"there is no script {arguments.script}")
    if not importlib.util.find_spec("paddlenlp"):
        raise ImportError('run needs PaddleNLP: install paddle_moe with the "paddlenlp" extra')
    import_paddle()
    from paddle_moe.paddlenlp.script import run_script

    try:
        run_script(arguments.script, script_arguments, options)
    except Exception:  # the script's own errors keep their tracebacks
        traceback.print_exc()
        sys.exit(1)


def serve(arguments: Namespace) -> None:
    """Serve a model over an OpenAI-compatible API."""
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise ImportError('serve needs paddle_moe installed with the "serve" extra')
    if arguments.chat_template == "none":
        raise ValueError("serve needs no --chat_template none: /v1/completions applies no template")
    keys = [*filter(None, arguments.api_key or ())] or [os.environ.get(API_KEY_VARIABLE, "")]
    config = ServerConfig(
        arguments.served_model_name or arguments.model_name_or_path,
        tuple(key.strip() for listed in keys for key in listed.split(",") if key.strip()),
        arguments.max_body_bytes,
        arguments.max_choices,
        arguments.max_queue,
        arguments.max_queue_tokens,
        arguments.shutdown_seconds,
    )
    may_be_public = bool(config.api_keys) or arguments.allow_no_api_key
    with open_listener(arguments.host, arguments.port, may_be_public=may_be_public) as listener:
        import_paddle()
        from paddle_moe.ops.device import means_gpu
        from paddle_moe.server import process

        # Prefill chunks are kept short, as every decoding stream waits for them.
        short = 2048 if means_gpu(arguments.device) else 256
        arguments.max_step_tokens = arguments.max_step_tokens or short
        with load_llm(arguments, arguments.chat_template) as llm:
            process.serve(llm, config, listener)


def bench(arguments: Namespace) -> None:
    """Measure prefill and decode in tokens a second."""
    llm = load_llm(arguments)
    from paddle_moe.cli.speed import Workload, tokens_per_second

    print(llm.device if llm.layout.size == 1 else llm.layout, file=sys.stderr)
    decodes = (Workload(1, arguments.max_length, n) for n in sorted({1, arguments.batch_size}))
    for workload in (Workload(arguments.src_length), *decodes):
        tokens_per_second(llm, workload)  # warms up
        rate = statistics.median(tokens_per_second(llm, workload) for _ in range(arguments.repeats))
        print(f"{workload!s:32}{rate:10.1f} tokens/s", flush=True)


def accuracy(arguments: Namespace) -> None:
    """Measure perplexity on a text, and the KL divergence from the model in full precision."""
    from paddle_moe.checkpoint.locate import locate
    from paddle_moe.text.tokenizer import MAX_CHARACTERS_PER_TOKEN, Tokenizer

    text = read_text_file(arguments.text_file)
    folder = locate(arguments.model_name_or_path, weights=False)
    # Only the start of a huge file is tokenised: enough characters for --tokens in any text.
    start = text[: MAX_CHARACTERS_PER_TOKEN * arguments.tokens]
    ids = Tokenizer(folder, None).encode(start, add_special_tokens=True)[: arguments.tokens]
    window = min(arguments.src_length, len(ids))
    if window < 3:
        raise ValueError(f"accuracy needs 3 tokens or more; {arguments.text_file} gives {window}")
    arguments.kv_cache_tokens = arguments.kv_cache_tokens or window
    unquantized = {"dtype": "float32", "quant_type": None, "kv_cache_dtype": None}
    reference = {"model_name_or_path": arguments.reference_model or arguments.model_name_or_path}
    llm = load_llm(arguments)
    exact = load_llm(Namespace(**vars(arguments) | unquantized | reference))
    if exact.limits.vocab_size != llm.limits.vocab_size:
        raise ValueError(f"{arguments.reference_model} has a vocabulary of another size")
    from paddle_moe.cli.accuracy import measure

    result = measure(llm, exact, ids, window)
    print(f"Tokens scored   {result.tokens}")
    print(f"KL divergence   {result.divergence:.3g}")
    print(f"Perplexity      {result.perplexity:.3f} (exact: {result.exact_perplexity:.3f})")
    print(f"Same top token  {result.same_top_token:.1%}")
    sizes = llm.weight_bytes / 1e9, exact.weight_bytes / 1e9
    print(f"Weights         {sizes[0]:.3f} GB (exact: {sizes[1]:.3f})")


def doctor(arguments: Namespace) -> None:
    """Describe the installation, and check every op on each device, and each collective."""
    import_paddle()
    from paddle_moe.cli.doctor import examine

    for line in examine(Options(**given_options(arguments))):
        print(line, flush=True)
