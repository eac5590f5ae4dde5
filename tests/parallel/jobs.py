"""Starts a program that uses several ranks, and observes its processes from outside."""

import itertools
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import textwrap
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from paddle_moe.parallel.network import external_addresses
from tests.support.processes import ROOT

MPIEXEC = Path(sysconfig.get_path("scripts")) / "mpiexec"
PREAMBLE = """
import json, os, sys, time
from paddle_moe import LLM, SamplingParams
from paddle_moe.parallel import RankError
MODEL = sys.argv[1]
def say(value):
    os.write(1, f"{json.dumps(value)}\\n".encode())
def answer(llm, tokens=8):
    return llm.generate([5, 6, 7], SamplingParams(tokens, ignore_eos=True))[0].token_ids
"""


def program(code):
    return PREAMBLE + textwrap.dedent(code)


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Job:
    """A running program. An environment variable marks its processes, even orphaned ones."""

    def __init__(self, command, env=None, **options):
        self._mark = uuid.uuid4().hex
        self.process = subprocess.Popen(
            list(map(str, command)),
            env=os.environ | {"TEST_JOB": self._mark, "PYTHONPATH": str(ROOT)} | (env or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            start_new_session=True,
            **options,
        )

    @classmethod
    def python(cls, code, *arguments, **options):
        return cls([sys.executable, "-c", program(code), *arguments], **options)

    def processes(self):
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("TEST_JOB") == self._mark
        ]

    def rank(self, number):
        [found] = [
            process
            for process in self.processes()
            if str(number) in map(process.info["environ"].get, ("PMI_RANK", "PADDLE_TRAINER_ID"))
        ]
        return found

    def ports_open_beyond_loopback(self):
        """Tries to connect, as a socket bound to every address may still be limited to loopback."""
        listening = {
            connection.laddr.port
            for process in self.processes()
            for connection in process.net_connections("tcp")
            if connection.status == psutil.CONN_LISTEN
        }
        reached = []
        for address in itertools.product(external_addresses(), listening):
            with suppress(ConnectionRefusedError), socket.create_connection(address, 5):
                reached.append(address)
        return reached

    def interrupt(self):
        """Sends SIGINT to the process group, as Ctrl-C in a terminal does."""
        os.killpg(self.process.pid, signal.SIGINT)

    def line(self):
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        return line

    def resume(self):
        self.process.stdin.write("\n")
        self.process.stdin.flush()

    def finish(self, status=0):
        """Returns stdout and stderr once every process has exited. `None` accepts any failure."""
        out, err = self.process.communicate(timeout=120)
        code = self.process.returncode
        assert code != 0 if status is None else code == status, out + err
        wait_until(lambda: not self.processes(), 15)
        return out, err

    def kill(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
