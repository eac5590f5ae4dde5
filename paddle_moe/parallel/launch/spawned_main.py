"""The entry point of a rank that `SpawnExecutor` has started."""

import os
import signal

from paddle_moe.parallel.launch.launcher import launcher_name, launcher_rank, launcher_world_size
from paddle_moe.parallel.launch.worker import Worker
from paddle_moe.parallel.network import LOOPBACK, confine_to_loopback


def main() -> None:
    # mpiexec interrupts the others when one rank dies, which would hide the cause.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    port, key = os.environ.pop("PADDLE_MOE_COORDINATOR").split()
    kind, size = launcher_name(), launcher_world_size()
    rank = launcher_rank()
    # Connecting before Paddle is imported lets a failure of that import be reported.
    worker = Worker(rank, size, [LOOPBACK], int(port), bytes.fromhex(key), spawned=True)
    with worker.reporting_errors():
        from paddle_moe.ops.native import paddle
        from paddle_moe.parallel.launch.context import get_context

        paddle.disable_signal_handler()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        get_context(worker)
        if kind == "paddle":
            confine_to_loopback(int(os.environ["PADDLE_MASTER"].rpartition(":")[2]))
    worker.serve()
