"""The entry point of a rank that `SpawnExecutor` has started."""

import os
import signal

from paddle_moe.parallel.launch.launcher import launcher_rank, launcher_world_size
from paddle_moe.parallel.launch.worker import Worker
from paddle_moe.parallel.network import LOOPBACK


def main() -> None:
    # mpiexec interrupts the others when one rank dies, which would hide the cause.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    port, key = os.environ.pop("PADDLE_MOE_COORDINATOR").split()
    rank, size = launcher_rank(), launcher_world_size()
    # Connecting before Paddle is imported lets a failure of that import be reported.
    worker = Worker(rank, size, [LOOPBACK], int(port), bytes.fromhex(key), spawned=True)
    with worker.reporting_errors():
        from paddle_moe.ops.device import select_gpu
        from paddle_moe.ops.native import paddle
        from paddle_moe.parallel.launch.context import get_context

        paddle.disable_signal_handler()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if "FLAGS_selected_gpus" in os.environ:
            select_gpu(rank)
        get_context(worker)
    worker.serve()
