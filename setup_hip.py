"""`python setup_hip.py install` builds and installs paddle_moe for Hygon DCUs.

This is setup.py with the HIP back end required. `install` goes through pip, since setuptools' own
command no longer installs dependencies; any options after it are passed to pip.
"""

import os
import subprocess
import sys
from pathlib import Path


def run(*arguments: str) -> None:
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parent,
        env=os.environ | {"PADDLE_MOE_GPU": "hip"},
    )
    if done.returncode:
        sys.exit(done.returncode)


if sys.argv[1:2] == ["install"]:
    run("-m", "pip", "install", "setuptools>=77", "ninja")
    run("-m", "pip", "install", "--no-build-isolation", "--verbose", *sys.argv[2:], ".")
else:
    run("setup.py", *sys.argv[1:])
