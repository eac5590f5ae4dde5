"""Public names that import their module, and with it Paddle, only when first used."""

import ast
import importlib
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def _exported_names(statement: ast.ImportFrom, folder: Path) -> list[str]:
    if statement.names[0].name != "*":
        return [alias.name for alias in statement.names if alias.asname]
    source = (folder / f"{str(statement.module).rpartition('.')[2]}.py").read_text("utf-8")
    return re.findall(r"\w+", source.partition("__all__ = [")[2].partition("]")[0])


def lazy_names(package: str) -> tuple[list[str], Callable[[str], Any]]:
    """Returns `__all__` and `__getattr__` for a package, by reading its imports for type checkers.

    It exports each `name as name`, and for a star import the names in that module's `__all__`.
    """
    path = Path(str(sys.modules[package].__file__))
    homes: dict[str, str] = {}
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom):
            homes |= dict.fromkeys(_exported_names(node, path.parent), str(node.module))

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if homes[name] == package:
            return importlib.import_module(f"{package}.{name}")
        value = getattr(importlib.import_module(homes[name]), name)
        setattr(sys.modules[package], name, value)
        return value

    return sorted(homes), find
