"""The custom ops. They work in eager mode, under `paddle.jit.to_static` and in exported programs.

`paddle_moe.ops.reference` has a NumPy version of each, and imports without Paddle.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paddle_moe.ops.attention_ops import *  # noqa: F403
    from paddle_moe.ops.cpu import *  # noqa: F403
    from paddle_moe.ops.dense import *  # noqa: F403
    from paddle_moe.ops.device import *  # noqa: F403
    from paddle_moe.ops.fp8 import *  # noqa: F403
    from paddle_moe.ops.gradients import *  # noqa: F403
    from paddle_moe.ops.moe import *  # noqa: F403
    from paddle_moe.ops.native import *  # noqa: F403
    from paddle_moe.ops.packing import *  # noqa: F403
    from paddle_moe.ops.sampling import *  # noqa: F403

# The public names are those in each module's `__all__`. The modules that import fastest are first.
_MODULES = "native cpu attention_ops fp8 gradients sampling device packing dense moe"


def __getattr__(name: str) -> Any:
    """Imports an op's module, and with it Paddle, only when the op is first used."""
    modules = (import_module(f"{__name__}.{module}") for module in _MODULES.split())
    if name == "__all__":
        return sorted(["reference", *(each for module in modules for each in module.__all__)])
    if name.isidentifier() and not name.startswith("_"):
        if find_spec(f"{__name__}.{name}"):
            return import_module(f"{__name__}.{name}")
        for module in modules:
            if name in module.__all__:
                return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
