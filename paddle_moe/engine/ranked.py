"""An engine whose model is spread over ranks, each of which runs an `Engine` of its own."""

import itertools
import weakref
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from paddle_moe.checkpoint.locate import locate
from paddle_moe.engine.engine import Engine, Limits
from paddle_moe.engine.options import Options
from paddle_moe.engine.requests import Request, Status, StepOutput
from paddle_moe.parallel.launch.context import join
from paddle_moe.parallel.launch.executor import Executor
from paddle_moe.parallel.layout import Layout
from paddle_moe.parallel.ranks import Ranks

# The name of a method of `Engine`, and its arguments.
_Command = tuple[str, tuple[Any, ...]]
# What a rank holds, by the key that the caller's side gave it.
_engines: dict[int, tuple[Engine, Ranks]] = {}
_keys = itertools.count()


def _load(
    name: str,
    folder: Path,
    progress: bool,
    key: int,
    options: Options,
    layout: Layout,
    eos_token_ids: list[int],
) -> tuple[Limits, int]:
    ranks = join(layout.tensor, layout.data, layout.expert, options.device)
    options = replace(options, progress=progress and ranks.rank == 0)
    # Another host keeps a model from a hub in a cache of its own.
    engine = Engine(folder if folder.exists() else locate(name), options, eos_token_ids, ranks)
    _engines[key] = engine, ranks
    return engine.limits, engine.weight_bytes


def _run(key: int, commands: list[list[_Command]], query: str) -> Any:
    """The engine's answer on the first rank of each replica, and None on the others."""
    engine, ranks = _engines[key]
    for method, arguments in commands[ranks.data.index]:
        getattr(engine, method)(*arguments)
    answer = getattr(engine, query)()
    return answer if ranks.tensor.index == 0 else None


def _unload(key: int) -> None:
    _engines.pop(key, None)


class RankedEngine:
    """Gives each request to the replica with the least to do. Changes travel with the next step."""

    def __init__(
        self,
        executor: Executor,
        layout: Layout,
        name: str,
        folder: Path,
        options: Options,
        eos_token_ids: Collection[int],
    ) -> None:
        self._executor, self._replicas, self._key = executor, range(layout.data), next(_keys)
        self.close = weakref.finalize(self, executor.release, partial(_unload, self._key))
        # Bound to the function is what may differ between the ranks of a launcher.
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
        self.reset()

    @property
    def failure(self) -> Exception | None:
        return self._executor.failure

    def reset(self) -> None:
        self._commands: list[list[_Command]] = [[("reset", ())] for _ in self._replicas]
        self._tokens = [0 for _ in self._replicas]
        self._placed: dict[int, tuple[int, int]] = {}

    def add(self, request: Request) -> None:
        replica = min(self._replicas, key=self._tokens.__getitem__)
        answer = request.params and (request.params.max_tokens or self.limits.max_length)
        tokens = len(request.prompt) + (answer or 0)
        self._tokens[replica] += tokens
        self._placed[request.id] = replica, tokens
        self._commands[replica].append(("add", (request,)))

    def abort(self, request_id: int) -> None:
        if request_id in self._placed:
            replica, tokens = self._placed.pop(request_id)
            self._tokens[replica] -= tokens
            self._commands[replica].append(("abort", (request_id,)))

    def step(self) -> list[StepOutput]:
        return list(itertools.chain(*self._ask_replicas("step")))

    def status(self) -> Status:
        *counts, by_replica = zip(*self._ask_replicas("status"), strict=True)
        tokens = {layer: sum(each[layer] for each in by_replica) for layer in by_replica[0]}
        return Status._make([*map(sum, counts), tokens])

    def _ask_replicas(self, query: str) -> list[Any]:
        commands, self._commands = self._commands, [[] for _ in self._replicas]
        answers = self._executor.call(_run, self._key, commands, query)
        return [answer for answer in answers if answer is not None]
