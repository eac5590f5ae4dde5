"""What the benchmarks share: their models, command lines, timing loops and Markdown tables."""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

GRANITE, SMOL = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGE = Path(__file__).parents[3] / "tests/data/passage.txt"


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def medians(rounds: int, *measures: Callable[[], float]) -> list[float]:
    """Returns each measure's median. They alternate, so that drift affects all of them alike."""
    samples = [[measure() for measure in measures] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_heading(*cells: object, labels: int = 1) -> None:
    """The first `labels` columns are aligned left, and the others right."""
    print_row(*cells)
    print_row(*["---"] * labels, *["---:"] * (len(cells) - labels))


def make_parser(description: str | None) -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(description=description, formatter_class=formatter)


def run_chosen(description: str | None, *parts: Callable[[], None]) -> None:
    """Runs the parts that the command line names, or all of them if it names none."""
    by_name, parser = {part.__name__: part for part in parts}, make_parser(description)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(by_name))
    names = parser.parse_args().parts or by_name
    if unknown := [name for name in names if name not in by_name]:
        parser.error(f"there is no part {unknown[0]}; choose from {', '.join(by_name)}")
    for name in names:
        by_name[name]()
        print()
