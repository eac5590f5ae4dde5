"""An engine whose model is spread over ranks, each of which runs an `Engine` of its own."""

import itertools
import time
import weakref
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

from paddle_moe.checkpoint.locate import locate
from paddle_moe.config import ModelFolder
from paddle_moe.engine.engine import Engine, Limits
from paddle_moe.engine.options import Options
from paddle_moe.engine.requests import Request, Status, StepOutput
from paddle_moe.parallel.launch.context import join
from paddle_moe.parallel.launch.executor import Executor
from paddle_moe.parallel.layout import Layout
from paddle_moe.parallel.ranks import Ranks

# The name of a method of `Engine`, and its arguments.
_Command = tuple[str, tuple[Any, ...]]
# The engines on this rank, by the key of the `DistributedEngine` that loaded them.
_engines: dict[int, tuple[Engine, Ranks]] = {}
_keys = itertools.count()
# A round trip to the ranks takes about half a millisecond, which is several percent of a step.
_STEPS_PER_BURST = 16
# Other threads' calls, and Ctrl-C, wait for a burst to end.
_BURST_SECONDS = 0.25


def _load(
    name: str,
    folder: ModelFolder,
    progress: bool,
    key: int,
    options: Options,
    layout: Layout,
    eos_token_ids: list[int],
) -> tuple[Limits, int]:
    ranks = join(layout.tensor, layout.data, layout.expert, options.device)
    options = replace(options, progress=progress and ranks.rank == 0)
    # On another host the folder may not exist, so the model is found by its name there.
    engine = Engine(folder if folder.exists() else locate(name), options, eos_token_ids, ranks)
    _engines[key] = engine, ranks
    return engine.limits, engine.weight_bytes


def _run(
    key: int, commands: list[list[_Command]], query: str, times: int
) -> tuple[list[Any], float]:
    """Runs this replica's commands, then `query` that many times. Only its first rank answers.

    Also returns the seconds that the slowest query took.
    """
    engine, ranks = _engines[key]
    for method, arguments in commands[ranks.data.index]:
        getattr(engine, method)(*arguments)
    results, slowest = [], 0.0
    for _ in range(times):
        start = time.perf_counter()
        results.append(getattr(engine, query)())
        slowest = max(slowest, time.perf_counter() - start)
    return results if ranks.tensor.index == 0 else [], slowest


def _unload(key: int) -> None:
    _engines.pop(key, None)


class DistributedEngine:
    """Routes each request to the least loaded replica. Adds and aborts are sent with a step."""

    def __init__(
        self,
        executor: Executor,
        layout: Layout,
        name: str,
        folder: ModelFolder,
        options: Options,
        eos_token_ids: Collection[int],
    ) -> None:
        self._executor, self._replicas, self._key = executor, range(layout.data), next(_keys)
        self.close = weakref.finalize(self, executor.release, partial(_unload, self._key))
        # A launcher's ranks must pass equal arguments, so those that may differ are bound here.
        load = partial(_load, name, folder.absolute(), options.progress)
        try:
            loaded = executor.call(
                load, self._key, replace(options, progress=False), layout, sorted(eos_token_ids)
            )
        except BaseException:
            self.close()
            raise
        self.limits = loaded[0][0]
        self.weight_bytes = max(weight_bytes for _, weight_bytes in loaded)
        self._burst_steps = 1
        self.reset()

    @property
    def failure(self) -> Exception | None:
        return self._executor.failure

    def reset(self) -> None:
        self._commands: list[list[_Command]] = [[("reset", ())] for _ in self._replicas]
        self._loads = [0 for _ in self._replicas]
        self._placed: dict[int, tuple[int, int]] = {}
        self._before_first_token: set[int] = set()

    def add(self, request: Request) -> None:
        replica = min(self._replicas, key=self._loads.__getitem__)
        max_tokens = request.params and (request.params.max_tokens or self.limits.max_length)
        tokens = len(request.prompt) + (max_tokens or 0)
        self._loads[replica] += tokens
        self._placed[request.id] = replica, tokens
        self._before_first_token.add(request.id)
        self._commands[replica].append(("add", (request,)))

    def abort(self, request_id: int) -> None:
        if request_id in self._placed:
            replica, tokens = self._placed.pop(request_id)
            self._loads[replica] -= tokens
            self._before_first_token.discard(request_id)
            self._commands[replica].append(("abort", (request_id,)))

    def step(self, *, may_burst: bool = False) -> list[StepOutput]:
        """With `may_burst`, it takes several steps at once if every request is decoding."""
        is_decoding = not self._before_first_token
        results, seconds = self._ask_replicas(
            "step", self._burst_steps if may_burst and is_decoding else 1
        )
        if is_decoding:  # A launcher's ranks all get the same seconds, and so agree on the steps.
            self._burst_steps = int(max(min(_BURST_SECONDS / seconds, _STEPS_PER_BURST), 1))
        outputs = list(itertools.chain(*results))
        self._before_first_token -= {out.request_id for out in outputs if out.token_id is not None}
        return outputs

    def status(self) -> Status:
        *counts, by_replica = zip(*self._ask_replicas("status")[0], strict=True)
        tokens = {layer: sum(each[layer] for each in by_replica) for layer in by_replica[0]}
        return Status._make([*map(sum, counts), tokens])

    def _ask_replicas(self, query: str, times: int = 1) -> tuple[list[Any], float]:
        commands, self._commands = self._commands, [[] for _ in self._replicas]
        results, seconds = zip(
            *self._executor.call(_run, self._key, commands, query, times), strict=True
        )
        return list(itertools.chain(*results)), max(seconds)
