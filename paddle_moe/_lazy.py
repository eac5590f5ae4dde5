"""Public names that import their module, and with it Paddle, only when first used."""

import importlib
import sys
from collections.abc import Callable
from typing import Any


def lazy_names(
    package: str, modules: dict[str, list[str]]
) -> tuple[list[str], Callable[[str], Any]]:
    """`__all__` and `__getattr__` for a package. A module with no names is exported itself."""
    homes = {name: module for module, names in modules.items() for name in names or [module]}

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{homes[name]}")
        value = module if name == homes[name] else getattr(module, name)
        setattr(sys.modules[package], name, value)
        return value

    return sorted(homes), find
