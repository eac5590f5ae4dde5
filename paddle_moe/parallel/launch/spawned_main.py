"""The program of a rank that paddle_moe has started."""

import os
import signal

from paddle_moe.parallel.launch.launcher import launcher_name, launcher_world_size
from paddle_moe.parallel.launch.processes import LOOPBACK, confine_to_loopback
from paddle_moe.parallel.launch.worker import Worker


def main() -> None:
    # mpiexec interrupts the others when one rank dies, which would hide the cause.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    port, key = os.environ.pop("PADDLE_MOE_COORDINATOR").split()
    kind, size = launcher_name(), launcher_world_size()
    variables = ("PADDLE_TRAINER_ID", "PMI_RANK", "OMPI_COMM_WORLD_RANK")
    rank = next(int(os.environ[name]) for name in variables[kind == "mpi" :] if name in os.environ)
    # Before Paddle is imported, so that the coordinator hears of it if that fails.
    worker = Worker(rank, size, [LOOPBACK], int(port), bytes.fromhex(key), launched=False)
    with worker.reporting():
        from paddle_moe.ops.native import paddle
        from paddle_moe.parallel.launch.context import get_context

        paddle.disable_signal_handler()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        get_context(worker)
        if kind == "paddle":
            confine_to_loopback(int(os.environ["PADDLE_MASTER"].rpartition(":")[2]))
    worker.serve()
