import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "paddle_moe"]


def execute(command, *, env=None, check=True, timeout=600, **options):
    done = subprocess.run(
        list(map(str, command)),
        env=os.environ | (env or {}),
        capture_output=True,
        encoding="utf-8",
        timeout=timeout,
        **options,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def python(code, *arguments, **options):
    return execute([sys.executable, "-c", textwrap.dedent(code), *arguments], **options)
