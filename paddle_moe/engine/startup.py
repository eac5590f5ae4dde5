"""Checks that a model can run before its weights are downloaded, and starts its engine."""

import os
import sys
from dataclasses import replace

from paddle_moe import host
from paddle_moe.checkpoint.footprint import Footprint
from paddle_moe.checkpoint.locate import locate
from paddle_moe.checkpoint.zoo import describe, read_config, read_spec
from paddle_moe.config import ModelFolder
from paddle_moe.engine.client import EngineClient
from paddle_moe.engine.distributed import DistributedEngine
from paddle_moe.engine.engine import Engine
from paddle_moe.engine.options import Options
from paddle_moe.ops.device import card_bytes, means_gpu
from paddle_moe.parallel.launch.executor import create_executor
from paddle_moe.parallel.launch.launcher import launcher_name
from paddle_moe.parallel.layout import Layout, choose_layout
from paddle_moe.parallel.ranks import Ranks


def find_model(name: str | os.PathLike[str], options: Options) -> tuple[ModelFolder, Layout]:
    """The model's folder, downloaded if need be, and its layout over the ranks."""
    on_gpu, size = means_gpu(options.device), options.rank_count

    def available() -> int:
        # How many of a launcher's ranks share this host is known only once they have connected.
        local_ranks = 1 if launcher_name() else size
        return card_bytes() if on_gpu else host.available_memory() // local_ranks

    def check_size(file_bytes: int) -> None:
        if not options.quant_type:
            what = "the model" if size == 1 else "each rank's part of the model"
            host.require_memory(file_bytes // size, available(), what)

    spec = read_spec(locate(name, weights=False, check_size=check_size)) if size > 1 else None
    num_heads = spec.max_tensor_parallel_degree if spec else None
    layout = choose_layout(size, *options.degrees, num_heads)

    def check_config(folder: ModelFolder) -> None:
        config = read_config(folder)
        options.check_model(describe(config), on_gpu)
        footprint = Footprint(config, options.quant_type, options.dtype, layout)
        footprint.require(footprint.weight_bytes(on_gpu), available(), on_gpu)

    return locate(name, check=check_config, check_size=check_size), layout


def start_engine(
    name: str, folder: ModelFolder, layout: Layout, options: Options, eos_token_ids: set[int]
) -> EngineClient:
    has_terminal = sys.stderr is not None and sys.stderr.isatty()
    options = replace(options, progress=options.progress and has_terminal)
    if layout.size == 1:
        return EngineClient(Engine(folder, options, eos_token_ids, Ranks()))
    executor = create_executor(layout.size, options.device)
    engine = DistributedEngine(executor, layout, name, folder, options, eos_token_ids)
    # Under a launcher every rank may run the user's script, and all must take the same steps.
    return EngineClient(engine, lockstep=bool(launcher_name()))
