"""Two MPI ranks in network namespaces of their own, joined by a link of limited rate."""

import json
import os
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psutil

RATE = "1gbit"
_DEVICE = "link0"
# Linux marks a new link as running up to a second late, and until then MPI ignores it.
_CARRIER_SECONDS = 1.5
# MPI would otherwise use shared memory, as the ranks are on one host. UCX cannot leave a namespace.
_OVER_TCP = {
    "MPIR_CVAR_NOLOCAL": "1",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": _DEVICE,
}


def bytes_on_link() -> int:
    """Returns the bytes that this rank's interface has sent, headers included."""
    return psutil.net_io_counters(pernic=True)[_DEVICE].bytes_sent


def _run(line: str) -> None:
    subprocess.run(line.split(), check=True)


def run_on_both(function: Callable[[], Any]) -> Any:
    """Runs `function` on both ranks, and returns rank 0's JSON result. Needs root, ip and tc."""
    names = [f"paddle-moe-{os.getpid()}-{rank}" for rank in range(2)]
    code = (
        f"import json, os; from {function.__module__} import {function.__name__} as f; "
        "result = f(); os.environ['PMI_RANK'] == '0' and print(json.dumps(result))"
    )
    with ExitStack() as cleanup:
        for name in names:
            _run(f"ip netns add {name}")
            cleanup.callback(_run, f"ip netns delete {name}")
        _run(f"ip -n {names[0]} link add {_DEVICE} type veth peer {_DEVICE} netns {names[1]}")
        command = [str(Path(sysconfig.get_path("scripts"), "mpiexec"))]
        for host, name in enumerate(names, 1):
            _run(f"ip -n {name} address add 192.0.2.{host}/24 dev {_DEVICE}")
            _run(f"ip -n {name} link set lo up")
            _run(f"ip -n {name} link set {_DEVICE} up")
            _run(
                f"tc -n {name} qdisc add dev {_DEVICE} root tbf rate {RATE} burst 64k latency 50ms"
            )
            command += ["-n", "1", "ip", "netns", "exec", name, sys.executable, "-c", code, ":"]
        time.sleep(_CARRIER_SECONDS)
        output = subprocess.check_output(command[:-1], env=os.environ | _OVER_TCP)
    return json.loads(output.splitlines()[-1])
