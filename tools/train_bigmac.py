"""Trains a small fine-grained MoE and its BigMac twin on a text, with the same tokens and seeds.

    python -m tools.train_bigmac TEXT_FILE OUTPUT_FOLDER

The output folder gets loss.svg, and the last seed's two models, for `paddle-moe generate`. The last
twentieth of the text is kept for validation. It needs matplotlib.
"""

import statistics
import time
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import pyplot
from tokenizers import ByteLevelBPETokenizer

from paddle_moe.cli.values import count
from paddle_moe.ops.native import paddle
from tools.benchmarks.support.report import make_parser
from tools.bigmac_model import LanguageModel

HIDDEN, CONTEXT, BATCH, VOCAB_SIZE = 128, 64, 16, 512
# As in the paper, experts are ungated and the same size in both, and the latent is HIDDEN / 4.
TWINS: dict[str, dict[str, Any]] = {
    "fine_grained": {"intermediate_size": HIDDEN // 4, "moe_latent_size": None},
    "bigmac": {"intermediate_size": HIDDEN, "moe_latent_size": HIDDEN // 4},
}
_SHARED = {
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "gated_experts": False,
    "max_position_embeddings": CONTEXT,
}
_LEARNING_RATE, _BALANCE_WEIGHT, _EVALUATIONS, _VALIDATION_WINDOWS = 4e-3, 0.01, 8, 128


class Point(NamedTuple):
    step: int
    seconds: float
    loss: float


def _losses(model: LanguageModel, ids: np.ndarray, starts: np.ndarray) -> tuple[paddle.Tensor, ...]:
    windows = paddle.to_tensor(ids[starts[:, None] + np.arange(CONTEXT + 1)])
    logits, balance = model(windows[:, :-1])
    return paddle.nn.functional.cross_entropy(logits, windows[:, 1:]), balance


def train(
    model: LanguageModel, ids: np.ndarray, held_out: np.ndarray, steps: int, seed: int
) -> Iterator[Point]:
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters(), beta2=0.95, weight_decay=0.1)
    random, seconds = np.random.default_rng(seed), 0.0
    checks = np.linspace(0, len(held_out) - CONTEXT - 1, _VALIDATION_WINDOWS).astype(int)
    for step in range(1, steps + 1):
        start = time.perf_counter()
        optimizer.set_lr(_LEARNING_RATE * min(20 * step / steps, 1.05 - step / steps))
        loss, balance = _losses(model, ids, random.integers(len(ids) - CONTEXT, size=BATCH))
        (loss + _BALANCE_WEIGHT * balance).backward()
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
        seconds += time.perf_counter() - start
        if step % max(steps // _EVALUATIONS, 1) == 0 or step == steps:
            with paddle.no_grad():
                validation = float(_losses(model, held_out, checks)[0])
            yield Point(step, seconds, validation)


def plot(curves: dict[str, list[list[Point]]], path: Path) -> None:
    figure, axes = pyplot.subplots(1, 2, figsize=(8, 3), sharey=True, layout="constrained")
    for axis, field in zip(axes, ("step", "seconds"), strict=True):
        for color, (name, runs) in enumerate(curves.items()):
            for run in runs:
                xs, losses = zip(*map(attrgetter(field, "loss"), run), strict=True)
                label = name if run is runs[0] else None
                axis.plot(xs, losses, f"C{color}", linewidth=1, label=label)
        axis.set_xlabel(field)
    axes[0].set_ylabel("validation loss, nats a token")
    axes[0].legend()
    figure.savefig(path)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("text_file", type=Path)
    parser.add_argument("output_folder", type=Path)
    parser.add_argument("--steps", type=count, default=400)
    parser.add_argument("--seeds", type=count, default=3)
    arguments = parser.parse_args()
    try:
        text = arguments.text_file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {arguments.text_file} as UTF-8: {error}")
    if any((arguments.output_folder / name).exists() for name in TWINS):
        parser.error(f"{arguments.output_folder} already holds trained models")

    tokenizer, cut = ByteLevelBPETokenizer(), len(text) * 19 // 20
    tokenizer.train_from_iterator(
        text[:cut].splitlines(keepends=True), VOCAB_SIZE, show_progress=False
    )
    ids, held_out = (np.array(tokenizer.encode(part).ids) for part in (text[:cut], text[cut:]))
    if min(len(ids), len(held_out)) <= CONTEXT:
        parser.error(f"the text is too short: its last twentieth must have over {CONTEXT} tokens")

    curves: dict[str, list[list[Point]]] = {name: [] for name in TWINS}
    for seed in range(arguments.seeds):
        for name, config in TWINS.items():
            paddle.seed(seed)
            model = LanguageModel(_SHARED | config | {"vocab_size": tokenizer.get_vocab_size()})
            curves[name].append(list(train(model, ids, held_out, arguments.steps, seed)))
            model.save(arguments.output_folder / name)
            tokenizer.save(str(arguments.output_folder / name / "tokenizer.json"))
            last, size = curves[name][-1][-1], sum(p.size for p in model.parameters())
            result = f"loss {last.loss:.3f} in {last.seconds:.0f} s"
            print(f"seed {seed}, {name}: {size:,} parameters, {result}", flush=True)
    plot(curves, arguments.output_folder / "loss.svg")
    for name, runs in curves.items():
        print(f"{name}: mean loss {statistics.mean(run[-1].loss for run in runs):.3f}")


if __name__ == "__main__":
    main()
