"""What the benchmarks with several parts share."""

import argparse
from collections.abc import Callable


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_heading(*cells: object) -> None:
    print_row(*cells)
    print_row("---", *["---:"] * (len(cells) - 1))


def run_chosen(description: str | None, *parts: Callable[[], None]) -> None:
    """Those that the command line names."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=by_name)
    for name in parser.parse_args().parts:
        by_name[name]()
        print()
