"""The sizes and the traffic that docs/training.md works out."""

import math


def copies(ranks: int, experts: int, top_k: int) -> float:
    """The ranks that hold any of a token's experts, on average, under uniform routing."""
    return ranks * (1 - math.comb(experts - experts // ranks, top_k) / math.comb(experts, top_k))


def step_traffic(tokens: int, width: int, copies: float, ranks: int, value_bytes: int) -> float:
    """One layer's bytes: there and back, in the forward and in the backward pass."""
    return 4 * tokens * copies * (ranks - 1) / ranks * width * value_bytes


def layer_parameters(hidden: int, experts: int, ratio: float, *, bigmac: bool) -> float:
    """Attention, the router, and ungated experts of hidden by ratio * hidden."""
    return (4 + 2 * ratio * (experts + bigmac)) * hidden**2 + experts * hidden


def layer_flops(hidden: int, top_k: int, ratio: float, context: int, *, bigmac: bool) -> float:
    """For one token, forward and backward, without the router."""
    return 6 * ((4 + 2 * ratio * (top_k + bigmac)) * hidden**2 + 2 * context * hidden)
