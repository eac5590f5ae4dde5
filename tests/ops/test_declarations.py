"""An op is declared once, and docs/ops.md's recipe for a new one stays complete."""

import inspect
import re

import pytest

from paddle_moe import ops
from paddle_moe.ops import reference
from tests.support.op_calls import valid_calls
from tests.support.processes import ROOT

SOURCE = "".join(path.read_text() for path in (ROOT / "csrc/ops").glob("*.cc"))
PARAMETERS = dict(re.findall(r'const Op \w+\(\s*"(\w+)",\s*\{(.*?)\}', SOURCE, re.S))
PUBLIC_OPS = sorted(set(PARAMETERS) - {"pack"})  # which has no NumPy counterpart
assert len(PARAMETERS) == SOURCE.count("\nconst Op ") > 0


def test_an_op_is_named_in_at_most_eight_files():
    """A new op needs no entry in the frozen files, and the model code only calls it."""
    frozen = {"released_ops.h", "saved_programs.py", "test_declarations.py"}
    naming = [
        str(path.relative_to(ROOT))
        for folder in ("csrc", "native_build", "paddle_moe/ops", "tools", "tests", "docs")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".h", ".cc", ".cu", ".py", ".md")
        and path.name not in frozen
        and re.search("add_shared|AddShared", path.read_text())
    ]
    assert "csrc/kernels.h" in naming and len(naming) <= 8, naming


@pytest.mark.parametrize("op", PUBLIC_OPS)
def test_an_op_has_a_function_a_reference_a_test_call_and_docs(op):
    assert op in ops.__all__ and callable(getattr(reference, op))
    assert op in valid_calls() or op == "tally"  # which has no result to compare
    assert f"`{op}" in (ROOT / "docs/ops.md").read_text().replace("ops.", "`")


@pytest.mark.parametrize("op", PUBLIC_OPS)
def test_an_argument_has_one_name_and_one_default(op):
    """tools/gpu_check.py passes a reference's arguments to the native op by name."""
    native = set(re.findall(r'"(\w+)"', PARAMETERS[op]))
    public = inspect.signature(getattr(ops, op)).parameters
    assert set(public) <= native
    for name, parameter in inspect.signature(getattr(reference, op)).parameters.items():
        if parameter.kind != parameter.VAR_KEYWORD:
            assert parameter.default == public[name].default
