"""The program of a rank that paddle_moe has started."""

import os
import signal

from paddle_moe.parallel.launch.launcher import launcher
from paddle_moe.parallel.launch.member import Member
from paddle_moe.parallel.launch.processes import LOOPBACK, confine_to_loopback


def main() -> None:
    # mpiexec interrupts the others when one rank dies, which would hide the cause.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    port, key = os.environ.pop("PADDLE_MOE_HUB").split()
    kind, size = launcher()
    variables = ("PADDLE_TRAINER_ID", "PMI_RANK", "OMPI_COMM_WORLD_RANK")
    rank = next(int(os.environ[name]) for name in variables[kind == "mpi" :] if name in os.environ)
    # Before Paddle is imported, so that the hub hears of it if that fails.
    member = Member(rank, size, [LOOPBACK], int(port), bytes.fromhex(key), launched=False)
    with member.reporting():
        from paddle_moe.ops.native import paddle
        from paddle_moe.parallel import world

        paddle.disable_signal_handler()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        world.enter(member)
        if kind == "paddle":
            confine_to_loopback(int(os.environ["PADDLE_MASTER"].rpartition(":")[2]))
    member.serve()
