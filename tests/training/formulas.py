"""The formulas of docs/training.md for parameters, FLOPs and traffic."""


def step_traffic(tokens: int, width: int, copies: float, ranks: int, value_bytes: int) -> float:
    """Returns the bytes of one layer's dispatch and combine, forward and backward."""
    return 4 * tokens * copies * (ranks - 1) / ranks * width * value_bytes


def layer_parameters(hidden: int, experts: int, ratio: float, *, bigmac: bool) -> float:
    """Counts attention, the router, and ungated experts of hidden by ratio * hidden."""
    return (4 + 2 * ratio * (experts + bigmac)) * hidden**2 + experts * hidden


def layer_flops(hidden: int, top_k: int, ratio: float, context: int, *, bigmac: bool) -> float:
    """Counts one token's forward and backward pass, without the router."""
    return 6 * ((4 + 2 * ratio * (top_k + bigmac)) * hidden**2 + 2 * context * hidden)
