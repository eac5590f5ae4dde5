"""The `paddle-moe` command. Answers go to stdout, and everything else to stderr."""

import os
import signal
import sys
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    try:
        from paddle_moe.cli.loading import runs_command
        from paddle_moe.cli.parser import build_parser

        arguments = build_parser().parse_args(argv)
        if runs_command(arguments):
            arguments.command(arguments)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes stdout once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (ValueError, OSError, MemoryError, RuntimeError, ImportError) as error:
        print(
            "paddle-moe: error:",
            " ".join(str(error).split()) or type(error).__name__,
            file=sys.stderr,
        )
        return 1
    return 0
