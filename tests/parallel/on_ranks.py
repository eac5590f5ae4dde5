"""Functions that the tests run on every rank."""

import copy
import ctypes
import os
import time
from contextlib import ExitStack, nullcontext
from functools import partialmethod
from unittest import mock

import numpy as np

from paddle_moe import layers, ops, parallel
from paddle_moe.engine.runner import Runner
from paddle_moe.ops.device import Device, select_gpu
from paddle_moe.ops.native import library, paddle
from paddle_moe.ops.recording import Recording
from paddle_moe.parallel.exchange import Exchange
from paddle_moe.parallel.launch.launcher import launcher_rank
from tests.emulator import build as emulator
from tests.emulator.device import TARGET, counting


def transport_name():
    return parallel.join().tensor.communicator.name


def use_backend(path, nccl=""):
    library.override_cpu_backend(path)
    os.environ["PADDLE_MOE_NCCL_LIBRARY"] = nccl


def card_name():
    return paddle.get_device()


def set_on_rank_one(variable, value):
    if launcher_rank() == 1:
        os.unsetenv(variable) if value is None else os.putenv(variable, value)


_patches, _steps = ExitStack(), []


def count_steps():
    """Starts counting what each step asks of the emulated card, before its logits are sampled."""

    def counted(runner, method, *arguments):
        with counting() as counts:
            result = method(runner, *arguments)
        if any(counts.as_dict().values()):  # a burst may go on after the last request has ended
            _steps.append(counts.as_dict())
        return result

    _steps.clear()
    for method in (Runner.run, Runner.run_without_tokens):
        replacement = partialmethod(counted, method)
        _patches.enter_context(mock.patch.object(Runner, method.__name__, replacement))


def counted_steps():
    _patches.close()
    return _steps


def collectives(x, ids, counts):
    """Each argument has a part for every rank."""
    group = parallel.join().tensor
    rank, rows, shard = group.index, ids.shape[1], group.shard(x.shape[2]) or [0]
    own, columns = paddle.to_tensor(x[rank]), x[0, :rows][:, shard].astype(np.float16)
    gathered = group.all_gather(paddle.to_tensor(x[rank, :rows]), paddle.to_tensor(ids[rank]))
    return (
        group.all_reduce(own).numpy(),
        group.reduce_scatter(own).numpy(),
        [each.numpy() for each in gathered],
        group.gather_columns(paddle.to_tensor(columns), x.shape[2]).numpy(),
        group.all_to_all(own, counts[rank], counts[:, rank]).numpy(),
        group.share(counts[rank].tolist()),
    )


def sharded_gated_norm(*arrays):
    """Each rank takes an equal part of the columns of x, the gate and the weight."""
    group = parallel.join().tensor
    own = [paddle.to_tensor(np.split(each, group.size, -1)[group.index]) for each in arrays]
    options = 1e-6, 1, True, 0, len(arrays[2]), group.communicator.number
    return library.sharded_gated_norm(*own, *options)[0].numpy()


def error_of(function, *arguments):
    try:
        function(*arguments)
    except ValueError as error:
        return str(error)


def collective_errors():
    group = parallel.join().tensor
    x, ones = paddle.ones([group.size, 4]), [1] * group.size
    return [
        error_of(group.reduce_scatter, x[1:]),
        error_of(group.gather_columns, x, 100),
        error_of(group.all_to_all, x, ones, [-1] * group.size),
        error_of(group.all_to_all, x[1:], ones, ones),
        error_of(Recording, lambda: group.all_to_all(x, ones, ones)),
        error_of(library.all_reduce, x, 10**6),
    ]


def sum_of_unequal_sizes():
    group = parallel.join().tensor
    return error_of(group.all_reduce, paddle.ones([1 + group.index]))


class CountingReads:
    def __init__(self, array):
        self.array, self.shape, self.read = array, array.shape, 0

    def __getitem__(self, index):
        self.read += self.array[index].size
        return self.array[index]


def load(layer, **tensors):
    """Loads each parameter, and returns the number of elements that were read."""
    sources = {name: CountingReads(tensor) for name, tensor in tensors.items()}
    for name, param in layer.named_parameters():
        param.weight_loader(param, sources[name])
    return sum(source.read for source in sources.values())


@paddle.no_grad()
def embed_and_score(table, ids, x):
    embedding, head = (
        layers.VocabParallelEmbedding(*table.shape),
        layers.VocabParallelHead(*table.shape),
    )
    read = load(embedding, weight=table)
    head.weight = embedding.weight
    held = embedding.weight.numpy()[: len(embedding.shard)]
    return read, held, embedding(paddle.to_tensor(ids)).numpy(), head(paddle.to_tensor(x)).numpy()


def embedding_error(rows, token):
    return error_of(layers.VocabParallelEmbedding(rows, 4), paddle.to_tensor([token]))


@paddle.no_grad()
def linears(x, up, up_bias, down, down_bias, dtype):
    width, hidden = up.shape
    column = layers.ColumnParallelLinear(hidden, width, dtype=dtype)
    gathering = layers.ColumnParallelLinear(hidden, width, gather_output=True, dtype=dtype)
    row = layers.RowParallelLinear(width, hidden, dtype=dtype)
    splitting = layers.RowParallelLinear(width, hidden, input_is_parallel=False, dtype=dtype)
    for layer in (column, gathering):
        load(layer, weight=up, bias=up_bias)
    for layer in (row, splitting):
        load(layer, weight=down, bias=down_bias)
    x = paddle.to_tensor(x).astype(dtype)
    results = gathering(x), row(column(x)), splitting(gathering(x))
    return [result.astype("float32").numpy() for result in results]


def dispatch_and_combine(layout, steps, gate_up, down):
    """`steps` hold each replica's (x, weights, ids). Returns each step's result and bytes."""
    ranks = parallel.join(layout.tensor, layout.data, layout.expert)
    count, _, width = down.shape
    own, channels = layout.experts(ranks.rank, count), layout.expert_channels(ranks.rank, width)
    halves = gate_up.reshape(count, 2, width, -1)[own][:, :, channels]
    shards = (
        halves.reshape(len(own), 2 * len(channels), halves.shape[-1]),
        down[own][:, :, channels],
    )
    exchange = Exchange(ranks, count, Device.named("cpu"))

    def local(x, weights, ids):
        if not own:
            return paddle.zeros_like(x)
        return ops.fused_moe(x, weights, ids, *map(paddle.to_tensor, shards), exchange.expert_map)

    results = []
    for step in steps:
        before = ranks.data.bytes_sent
        x, weights, ids = map(paddle.to_tensor, step[ranks.data.index])
        x = ranks.tensor.all_reduce(exchange(local, x, weights, ids))
        results.append((np.array(x.numpy()), ranks.data.bytes_sent - before))
    return results


def process_id():
    return os.getpid()


def sum_after_a_slow_rank(seconds):
    ranks = parallel.join()
    time.sleep(seconds * ranks.rank)
    return ranks.tensor.all_reduce(paddle.ones([1])).item()


def fail_on_rank_one():
    ranks = parallel.join()
    if ranks.rank == 1:
        raise OSError("no such shard")
    ranks.tensor.all_reduce(paddle.ones([1]))


def train_step(layout, options, weights, batches, seeds):
    """Returns y, the balance loss, dx, (actual, expected) gradient shards, and the bytes sent."""
    ranks = parallel.join(layout.tensor, layout.data, layout.expert)
    layer, shards = (layers.MoE(**options, ranks=ranks) for _ in range(2))
    load(layer, **weights["values"])
    load(shards, **weights["gradients"])
    x = paddle.to_tensor(batches[ranks.data.index], stop_gradient=False)
    y, balance = layer(x, return_balance_loss=True)
    ((y * paddle.to_tensor(seeds[ranks.data.index])).sum() + balance).backward()
    pairs = zip(layer.parameters(), shards.parameters(), strict=True)
    gradients = [(ours.grad.numpy(), expected.numpy()) for ours, expected in pairs]
    return y.numpy(), float(balance), x.grad.numpy(), gradients, ranks.data.bytes_sent


def initial_output(layout, x, lazy):
    ranks = parallel.join(layout.tensor, layout.data, layout.expert)
    paddle.seed(ranks.rank)
    with paddle.LazyGuard() if lazy else nullcontext():
        layer = layers.MoE(8, 70, 5, 2, latent_size=4, gated=True, ranks=ranks)
    for parameter in layer.parameters() if lazy else ():
        parameter.initialize()
    return layer(paddle.to_tensor(x)).numpy()


def linear_gradients(x, up, down):
    column = layers.ColumnParallelLinear(*up.shape[::-1], bias=False)
    row = layers.RowParallelLinear(*down.shape[::-1], bias=False)
    load(column, weight=up)
    load(row, weight=down)
    x = paddle.to_tensor(x, stop_gradient=False)
    row(column(x)).sum().backward()
    return x.grad.numpy(), column.weight.grad.numpy()[: len(column.shard)]


def backward_errors(layout):
    layer, errors = (
        copy.deepcopy(layers.MoE(8, 4, 4, 2, ranks=parallel.join(layout.tensor, layout.data))),
        [],
    )
    for change in (
        lambda y: y.backward(retain_graph=True),
        lambda y: layer.down.detach().scale_(0.0),
    ):
        loss = layer(paddle.ones([3, 8])).sum()
        change(loss)
        try:
            loss.backward()
        except (OSError, RuntimeError) as error:
            errors.append(str(error))
    return errors


def clipped_training(layout, options, batches, clip):
    """Trains sharded linear layers and a `MoE` briefly, and returns the output or the error."""
    ranks = parallel.join(layout.tensor, layout.data, layout.expert) if layout.size > 1 else None
    group, replica = (ranks.tensor, ranks.data.index) if ranks else (parallel.Group(), None)
    paddle.seed(0)
    moe = layers.MoE(**options, ranks=ranks)
    model = paddle.nn.Sequential(moe)
    if len(batches) == 1:  # with replicas, these would need DataParallel
        column = layers.ColumnParallelLinear(7, 3, group=group)
        row = layers.RowParallelLinear(3, 7, group=group)
        load(column, weight=np.eye(3, 7, dtype=np.float32), bias=np.ones(3, np.float32))
        load(row, weight=np.eye(7, 3, dtype=np.float32), bias=np.ones(7, np.float32))
        model = copy.deepcopy(paddle.nn.Sequential(column, row, moe))
    optimizer = paddle.optimizer.SGD(1.0, model.parameters(), grad_clip=clip)
    x = paddle.to_tensor(batches[replica] if ranks else np.concatenate(batches))
    try:
        for _ in range(4):
            (model(x) - 5 * x).square().mean().backward()
            optimizer.step()
            optimizer.clear_grad()
        return model(paddle.to_tensor(batches[0])).numpy()
    except RuntimeError as error:
        return str(error)


def launches_when_rank_one_lacks_blas():
    """The launches of a GEMM that suits split_depth, and the library calls of one for blas."""
    os.environ["PADDLE_MOE_GPU_VARIANTS"] = "split_depth" if launcher_rank() == 1 else "all"
    parallel.join(2)
    device = Device.named(None)
    deep, tall = (device.tensor(np.ones(shape, np.float16)) for shape in ((1, 1024), (64, 8)))
    with counting() as counts:
        ops.linear(deep, deep)
    ops.linear(tall, tall)
    return counts.launches, ctypes.CDLL(emulator.library(TARGET)).emulated_library_calls()


def swap_cards():
    rank = parallel.join().rank
    select_gpu(1 - rank)
    try:
        parallel.join()
    except ValueError as error:
        return str(error)
    finally:
        select_gpu(rank)
