"""Spawns ranks as child processes on this host, and stops them."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, BinaryIO

import psutil

import paddle_moe
from paddle_moe import host, ops
from paddle_moe.ops.device import gpu_count
from paddle_moe.parallel.launch.coordinator import Coordinator
from paddle_moe.parallel.launch.errors import RankError, timeout_seconds
from paddle_moe.parallel.launch.launcher import LAUNCHER_VARIABLES
from paddle_moe.parallel.launch.machine import SHARED_MEMORY, unlink_shared_memory
from paddle_moe.parallel.network import LOOPBACK

# A rank gets its parent's import paths, but never imports the user's script.
_PROGRAM = """
import json, sys
sys.path[:], package_path = json.loads(sys.argv[1])
import paddle_moe
paddle_moe.__path__[:] = package_path
from paddle_moe.parallel.launch.spawned_main import main
main()
"""
# The memory of a process that has imported Paddle, and of MPICH's queues for one rank.
_RANK_BYTES, _MPI_SHARED_BYTES = 250 << 20, 5_400_000
_EXIT_SECONDS = 3
# Loading Paddle or starting MPI holds the GIL, which stops the heartbeat.
_STARTUP_SECONDS = 60
# A service manager sends SIGTERM to every process, but the parent needs its ranks to finish up.
_IGNORING_SIGTERM = ["/bin/sh", "-c", 'trap "" TERM; exec "$@"', "sh"]
# A rank exits when its connection to the parent closes, but a suspended rank cannot notice that.
# This background script sends SIGCONT at the end of its input, a pipe from the parent.
_SIGCONT_AT_EOF = 'exec 3<&0; (trap "" TERM; read line <&3; kill -CONT "$@") &'
_DEFAULT_ENV = {
    "GLOG_minloglevel": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
    "FI_TCP_IFACE": "lo",
    "FI_SOCKETS_IFACE": "lo",
}


def _mpiexec() -> str | None:
    """Finds mpiexec if MPI is to be used. It prefers gforker, as hydra listens on every address."""
    wanted = os.environ.get("PADDLE_MOE_TRANSPORT")
    if wanted not in (None, "", "mpi", "paddle"):
        raise ValueError(f"PADDLE_MOE_TRANSPORT must be mpi or paddle, got {wanted!r}")
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    found = shutil.which("mpiexec.gforker", path=path) or shutil.which("mpiexec", path=path)
    if found and wanted != "paddle" and importlib.util.find_spec("mpi4py"):
        return found
    if wanted == "mpi":
        raise ImportError('PADDLE_MOE_TRANSPORT=mpi needs paddle_moe\'s "mpi" extra')
    return None


def _paddle_variables(size: int, on_gpu: bool) -> list[dict[str, str]]:
    """Returns each rank's environment variables, which are a few of those of Paddle's launcher."""
    return [
        {
            "PADDLE_CURRENT_ENDPOINT": f"{LOOPBACK}:0",
            "PADDLE_TRAINERS_NUM": str(size),
            "PADDLE_TRAINER_ID": str(rank),
            **({"FLAGS_selected_gpus": str(rank)} if on_gpu else {}),
        }
        for rank in range(size)
    ]


def _commands(size: int, on_gpu: bool) -> list[tuple[list[str], dict[str, str]]]:
    paths = [[str(folder) for folder in path] for path in (sys.path, paddle_moe.__path__)]
    program = [sys.executable, "-c", _PROGRAM, json.dumps(paths)]
    mpiexec = None if on_gpu else _mpiexec()
    if not mpiexec:
        return [(program, variables) for variables in _paddle_variables(size, on_gpu)]
    host.require_memory(
        size * _MPI_SHARED_BYTES,
        shutil.disk_usage(SHARED_MEMORY).free,
        f"in {SHARED_MEMORY}, MPI for {size} ranks",
        "; enlarge it (Docker's --shm-size), or set PADDLE_MOE_TRANSPORT=paddle",
    )
    return [([mpiexec, "-n", str(size), *program], {})]


def _kill(children: list[subprocess.Popen[bytes]]) -> None:
    for child in children:
        ranks: list[psutil.Process] = []
        if child.poll() is None:
            with suppress(psutil.Error):
                ranks = psutil.Process(child.pid).children(recursive=True)
        for rank in ranks:
            with suppress(psutil.Error):
                unlink_shared_memory(rank.pid)
                rank.kill()
        with suppress(subprocess.TimeoutExpired):
            child.wait(_EXIT_SECONDS if ranks else 0)  # lets mpiexec reap the ranks
        child.kill()
        child.wait()


def _wake_when_closed(children: list[subprocess.Popen[bytes]]) -> BinaryIO:
    """Returns a pipe whose closing, as at this process's death, resumes suspended ranks."""
    roots = [psutil.Process(child.pid) for child in children]
    ids = [str(each.pid) for root in roots for each in (root, *root.children(recursive=True))]
    reader, writer = os.pipe()
    with open(reader, "rb") as stdin:
        subprocess.run(
            ["/bin/sh", "-c", _SIGCONT_AT_EOF, "sh", *ids],
            env={},
            stdin=stdin,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    return open(writer, "wb")


def _stop(
    coordinator: Coordinator, children: list[subprocess.Popen[bytes]], pipes: ExitStack, owner: int
) -> None:
    pipes.close()
    if os.getpid() == owner:
        try:
            # Healthy ranks are asked to exit first, as mpiexec prints an error for a killed rank.
            if coordinator.all_joined.is_set() and not coordinator.failure:
                coordinator.stop_workers()
                with suppress(subprocess.TimeoutExpired):
                    children[0].wait(_EXIT_SECONDS)
        finally:
            coordinator.close()
            _kill(children)


class SpawnExecutor:
    """An `Executor` whose ranks are child processes. They end with this one, however it ends."""

    def __init__(self, size: int, on_gpu: bool) -> None:
        if on_gpu and size > gpu_count():
            raise ValueError(f"{size} ranks need a card each, and Paddle sees {gpu_count()}")
        host.require_memory(size * _RANK_BYTES, host.available_memory(), f"starting {size} ranks")
        commands = _commands(size, on_gpu)
        self._coordinator = coordinator = Coordinator(size, startup_seconds=_STARTUP_SECONDS)
        children: list[subprocess.Popen[bytes]] = []
        pipes = ExitStack()
        self.close = weakref.finalize(self, _stop, coordinator, children, pipes, os.getpid())
        hidden = *LAUNCHER_VARIABLES, "FLAGS_selected_gpus"
        inherited = {name: value for name, value in os.environ.items() if name not in hidden}
        settings = {
            "PADDLE_MOE_COORDINATOR": f"{coordinator.port} {coordinator.key.hex()}",
            "PADDLE_MOE_NUM_THREADS": str(max(ops.get_num_threads() // size, 1)),
            "PADDLE_MOE_ISA": ops.get_isa(),
        }
        try:
            for command, variables in commands:
                # Each child gets a session of its own, so that Ctrl-C reaches only this process.
                child = subprocess.Popen(
                    [*_IGNORING_SIGTERM, *command],
                    env=_DEFAULT_ENV | inherited | settings | variables,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    start_new_session=True,
                )
                children.append(child)
            self._wait_for_ranks(children)
            pipes.enter_context(_wake_when_closed(children))
        except BaseException:
            self.close()
            raise
        coordinator.on_failure = lambda: _kill(children)

    def call(
        self, function: Callable[..., Any], *arguments: Any, timeout: float | None = None
    ) -> list[Any]:
        return self._coordinator.call(function, *arguments, timeout=timeout)

    @property
    def failure(self) -> Exception | None:
        return self._coordinator.failure

    def release(self, cleanup: Callable[[], None]) -> None:
        self.close()

    def _wait_for_ranks(self, children: list[subprocess.Popen[bytes]]) -> None:
        deadline = time.monotonic() + max(timeout_seconds(), _STARTUP_SECONDS)
        while not self._coordinator.all_joined.wait(0.05):
            if codes := [code for child in children if (code := child.poll()) is not None]:
                raise RankError(f"a rank exited during start-up, with exit status {codes[0]}")
            if time.monotonic() > deadline:
                raise RankError("the ranks did not start in time (PADDLE_MOE_RANK_TIMEOUT)")
