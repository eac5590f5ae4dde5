"""Reads which modules a tool says that it left as floats.

Only estimates use this, as the loader goes by each tensor's type. So what is unclear excludes
nothing, which errs towards trying to load the model.
"""

import fnmatch
import re
from collections.abc import Callable, Iterator
from itertools import combinations
from typing import Any

from paddle_moe.config import Config

# A regular expression from a model's files could take forever, so only these, as globs, are used.
_PLAIN_REGEX = re.compile(r"\^?((?:\w|\\\.|\.\*?)*)(\$?)")
_AS_GLOB = {r"\.": ".", ".*": "*", ".": "?"}


def _strings(value: Any) -> list[str]:
    """A list's strings or an object's keys."""
    return [each for each in value if type(each) is str] if type(value) in (list, dict) else []


def _globs(settings: Config) -> Iterator[str]:
    modelopt = settings.get("quantization")
    for pattern in [
        *_strings(settings.get("ignore")),  # compressed-tensors and ModelOpt
        *_strings(isinstance(modelopt, dict) and modelopt.get("exclude_modules")),
        *(key for key in _strings(settings.get("dynamic")) if key.startswith("-:")),  # GPTQ
    ]:
        if not pattern.startswith(("re:", "-:")):
            yield pattern
        elif plain := _PLAIN_REGEX.fullmatch(pattern.partition(":")[2]):
            glob = re.sub(r"\\\.|\.\*?", lambda match: _AS_GLOB[match[0]], plain[1])
            yield glob if plain[2] else f"{glob}*"


def read_exclusions(settings: Config) -> Callable[[str], bool] | None:
    """A test of a module's name, or None if the settings exclude nothing."""
    globs = re.compile("|".join(map(fnmatch.translate, set(_globs(settings)))))
    # FP8 and AWQ name a module by any run of the words in its path.
    runs = {name.strip(".") for name in _strings(settings.get("modules_to_not_convert"))}

    def is_excluded(module: str) -> bool:
        words = module.split(".")
        own = (".".join(words[i:j]) for i, j in combinations(range(len(words) + 1), 2))
        return bool(globs.fullmatch(module)) or not runs.isdisjoint(own)

    return is_excluded if globs.pattern or runs else None
