"""The names of the parts of a split GGUF file."""

import re
from collections.abc import Iterable

SUFFIX = ".gguf"
_PART = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})\.gguf", re.DOTALL)
# A repository keeps a vision projector, a drafting head or calibration data beside its models.
_COMPANION = re.compile(r"(mmproj|(^|/)(mtp-|imatrix))[^/]*$|\.imatrix\.gguf$")


def part_names(name: str) -> list[str]:
    """Every part's name, given that of any part. A file that is not split is its only part."""
    split = _PART.fullmatch(name)
    if not split or not (count := int(split[2])):
        return [name]
    return [f"{split[1]}-{number:05}-of-{count:05}{SUFFIX}" for number in range(1, count + 1)]


def models_among(names: Iterable[str]) -> list[str]:
    """The language models' GGUF files among these, with only the first part of each split one."""
    files = (name for name in names if name.endswith(SUFFIX) and not _COMPANION.search(name))
    return sorted({part_names(name)[0] for name in files})
