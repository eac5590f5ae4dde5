"""The rules of docs/architecture.md that can be read off the source."""

import ast
import re

import pytest

from tests.support.processes import ROOT

# A part may import those on lower lines, and none on its own.
LEVELS = [
    {"__main__"},
    {"cli"},
    {"server", "paddlenlp", "models"},
    {"engine", "export"},
    {"checkpoint"},
    {"decoder", "layers", "text"},
    {"parallel"},
    {"ops"},
    {"config", "host", "formats", "_lazy"},
]
LEVEL_OF = {part: level for level, parts in enumerate(LEVELS) for part in parts}


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def files_of(part):
    home = ROOT / "models" if part == "models" else ROOT / "paddle_moe" / part
    return list(home.rglob("*.py")) or [home.with_suffix(".py")]


def test_every_part_has_a_level():
    parts = {
        path.stem
        for path in (ROOT / "paddle_moe").iterdir()
        if path.suffix == ".py" or (path / "__init__.py").exists()
    }
    assert parts - {"__init__"} | {"models"} == set(LEVEL_OF)


@pytest.mark.parametrize("part", sorted(LEVEL_OF))
def test_imports_point_one_way(part):
    for path in files_of(part):
        for module in imported_modules(path):
            package, other, *_ = f"{module}.".split(".")
            assert package not in ("tests", "tools"), path
            is_for_paddlenlp = part == "paddlenlp" or path.name == "paddlenlp_hub.py"
            assert package != "paddlenlp" or is_for_paddlenlp, path
            if package == "paddle_moe" and other in LEVEL_OF and other != part:
                assert LEVEL_OF[other] > LEVEL_OF[part] and other != "models", (path, module)


def test_no_import_hides_from_that_rule():
    """Only lazy public names, the compiled library and the zoo's families are imported by name."""
    paths = [path for part in LEVEL_OF for path in files_of(part)]
    by_name = {
        path.name for path in paths if re.search("import_module|__import__", path.read_text())
    }
    assert by_name == {"_lazy.py", "native.py", "zoo.py"}


@pytest.mark.parametrize("folder", ["cpu", "gpu", "common", "ops"])
def test_kernels_and_ops_include_nothing_of_paddle_or_of_another_back_end(folder):
    for path in [ROOT / "csrc/kernels.h", *(ROOT / "csrc" / folder).rglob("*.*")]:
        for quote, name in re.findall(r'#include (["<])(.*)[">]', path.read_text()):
            assert not re.search("paddle|pybind|Python", name), path
            assert quote == "<" or name.split("/")[0] in (folder, "common", "kernels.h"), path
