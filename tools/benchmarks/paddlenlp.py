"""Times `enable` and `accelerate` beside stock PaddleNLP, and `predict`, on SmolLM2-135M.

python -m tools.benchmarks.paddlenlp
"""

import copy
import json
import os
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from paddlenlp.transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM
from safetensors.numpy import load_file

from paddle_moe import LLM, SamplingParams, cli, ops
from paddle_moe.checkpoint.locate import locate
from paddle_moe.ops.native import paddle
from paddle_moe.paddlenlp import accelerate, enable
from tools.benchmarks.support import report

_ROUNDS = 5


def stock_model(folder: Path) -> Any:
    """Builds PaddleNLP's own Llama, in float32 as Paddle's CPU matmul takes nothing narrower."""
    config = json.loads((folder / "config.json").read_text()) | {"torch_dtype": "float32"}
    model = LlamaForCausalLM(LlamaConfig(**config))
    state = {
        name.replace("model.", "llama."): np.ascontiguousarray(
            values.T if "_proj" in name else values, np.float32
        )
        for name, values in load_file(folder / "model.safetensors").items()
    }
    model.set_state_dict(state | {"lm_head.weight": state["llama.embed_tokens.weight"]})
    model.eval()
    return model


def rate(model: Any, prompt_tokens: int, new_tokens: int) -> float:
    """Returns tokens a second: of the prefill if `new_tokens` is 1, and otherwise of decoding."""
    ids = paddle.randint(100, 40_000, [1, prompt_tokens])
    times = [time.perf_counter()]
    clock = mock.Mock(put=lambda _: times.append(time.perf_counter()))
    model.generate(
        ids,
        attention_mask=paddle.ones_like(ids),
        max_new_tokens=new_tokens,
        eos_token_id=model.config.vocab_size - 1,
        decode_strategy="greedy_search",
        streamer=clock,
    )
    if new_tokens == 1:
        return prompt_tokens / (times[1] - times[0])
    return (len(times) - 2) / (times[-1] - times[1])


def beside_stock(folder: Path) -> None:
    stock = stock_model(folder)
    enable()
    models = [stock, AutoModelForCausalLM.from_pretrained(folder), accelerate(copy.deepcopy(stock))]
    report.print_heading("Work", "PaddleNLP", "`enable`", "`accelerate`")
    for work, sizes in {
        "prefill 512": (512, 1),
        "decode after 32": (32, 33),
        "decode after 512": (512, 33),
    }.items():
        base, *ours = report.medians(_ROUNDS, *(partial(rate, model, *sizes) for model in models))
        report.print_row(work, f"{base:,.1f}", *(f"{x:,.1f} ({x / base:.2f}×)" for x in ours))


def predict_beside_generate(folder: Path, scratch: Path) -> None:
    """Both times include loading the model."""
    words, rng = report.PASSAGE.read_text().split(), np.random.default_rng(0)
    texts = [
        " ".join(rng.choice(words, int(size)))
        for size in rng.permutation(np.geomspace(4, 300, 200))
    ]
    data = scratch / "data.json"
    data.write_text("".join(json.dumps({"src": text}) + "\n" for text in texts))
    files = ["--data_file", str(data), "--output_file", os.devnull]
    flags = ["--chat_template", "none", "--max_length", "64", "--decode_strategy", "greedy_search"]
    command = ["predict", "--model_name_or_path", str(folder), *files, *flags]
    params = SamplingParams(64, min_tokens=1)
    ways = lambda: cli.main(command), lambda: LLM(folder).generate(texts, params)
    predict, generate = report.medians(3, *(partial(report.seconds, way) for way in ways))
    print(f"\n200 prompts: predict {predict:.1f} s, LLM.generate {generate:.1f} s")


if __name__ == "__main__":
    report.make_parser(__doc__).parse_args()
    paddle.base.core.set_num_threads(ops.get_num_threads())
    beside_stock(Path(str(locate(report.SMOL))))
    with tempfile.TemporaryDirectory() as temporary:
        predict_beside_generate(Path(str(locate(report.SMOL))), Path(temporary))
