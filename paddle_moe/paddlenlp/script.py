"""Runs a PaddleNLP script as Python would, with the plug-in enabled."""

import runpy
import sys
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paddle_moe.ops.native import paddle
from paddle_moe.paddlenlp.auto import enable


def _stub_paddlenlp_ops() -> None:
    """Later versions of predictor.py import paddlenlp_ops, and exit with a warning without it."""
    try_import = paddle.utils.try_import

    def lenient(module_name: str, *arguments: Any, **options: Any) -> types.ModuleType:
        try:
            return try_import(module_name, *arguments, **options)
        except ImportError:
            if module_name != "paddlenlp_ops":
                raise
            return types.ModuleType(module_name)

    paddle.utils.try_import = lenient


def run_script(script: Path, arguments: Sequence[str], options: dict[str, Any]) -> None:
    enable(**options)
    _stub_paddlenlp_ops()
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    runpy.run_path(str(script), run_name="__main__")
