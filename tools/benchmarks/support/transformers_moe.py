"""Prints the seconds of a forward and backward pass through transformers' Qwen3 MoE block.

It uses grouped GEMMs, the default, as transformers' loop over the experts is many times slower.
"""

import statistics
import sys
import timeit
from collections.abc import Callable

HIDDEN, EXPERTS, TOP_K = 1024, 64, 8


def median_seconds(step: Callable[[], None]) -> float:
    return statistics.median(timeit.repeat(step, number=1, repeat=4)[1:])


def _time(width: int, tokens: int, threads: int) -> float:
    import torch
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

    torch.set_num_threads(threads)
    config = qwen.Qwen3MoeConfig(
        hidden_size=HIDDEN,
        moe_intermediate_size=width,
        num_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        norm_topk_prob=True,
        experts_implementation="grouped_mm",
    )
    block = qwen.Qwen3MoeSparseMoeBlock(config)
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.03)
    x, gradient = torch.randn(1, tokens, HIDDEN, requires_grad=True), torch.randn(1, tokens, HIDDEN)

    def step() -> None:
        block(x).backward(gradient)
        block.zero_grad()
        x.grad = None

    return median_seconds(step)


if __name__ == "__main__":
    print(_time(*map(int, sys.argv[1:])))
