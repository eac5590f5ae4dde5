"""The `paddle-moe` command. Answers go to stdout, and everything else to stderr."""

import os
import signal
import sys
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    try:
        from paddle_moe.cli.loading import should_run_command
        from paddle_moe.cli.parser import build_parser

        arguments = build_parser().parse_args(argv)
        if should_run_command(arguments):
            arguments.command(arguments)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes stdout at exit, which would fail again on the closed pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (ValueError, OSError, MemoryError, RuntimeError, ImportError) as error:
        message = " ".join(str(error).split()) or type(error).__name__
        print("paddle-moe: error:", message, file=sys.stderr)
        return 1
    return 0
