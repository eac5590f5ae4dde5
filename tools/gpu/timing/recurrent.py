"""A recurrent layer's convolution and recurrence, beside a copy of as many bytes."""

from collections.abc import Iterator
from functools import partial

import torch

from tools.gpu.timing.shapes import RecurrentModel, Shapes
from tools.gpu.timing.workload import Comparison, Workload, arange, copies, normal
from tools.gpu.torch_target import TorchTarget

_TAPS = 4


def _layer(target: TorchTarget, model: RecurrentModel, sequences: int, tokens: int) -> Comparison:
    device, floats = target.device, partial(normal, target.device, dtype=torch.float32)
    channels = 2 * model.key_heads * model.key_dim + model.heads * model.value_dim
    x = normal(device, sequences * tokens, channels + 2 * model.heads)
    weight, history = floats(_TAPS, channels), floats(sequences, _TAPS - 1, channels)
    make_state = partial(floats, sequences, model.heads, model.key_dim, model.value_dim)
    state_bytes, per_head = make_state().nbytes, floats(model.heads)
    state = copies(device, state_bytes, make_state)
    writes = torch.full((sequences, tokens), -1, dtype=torch.int32, device=device)
    writes[:, -1] = reads = arange(device, sequences)
    batch = arange(device, sequences + 1) * tokens, reads, writes.flatten()

    def ours(call: int) -> torch.Tensor:
        inputs = target.ops.causal_conv(x, weight, None, history, *batch), x, per_head, per_head
        return target.ops.recurrence(*inputs, state(call), *batch, rule=model.rule)

    def copy(call: int) -> torch.Tensor:
        x.clone()
        return state(call).clone()

    return Comparison(ours, {}, 2 * (x.nbytes + state_bytes), other_baselines={"a copy": copy})


def workloads(target: TorchTarget, shapes: Shapes) -> Iterator[Workload]:
    for model in shapes.recurrent_models:
        for sequences, tokens in (*((batch, 1) for batch in shapes.batches), (1, shapes.length)):
            name = f"causal_conv and recurrence, {sequences} x {tokens} tokens"
            yield Workload(model.name, name, partial(_layer, target, model, sequences, tokens))
