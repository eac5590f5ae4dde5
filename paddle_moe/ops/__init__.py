"""The custom ops. They work in eager mode, under `paddle.jit.to_static` and in exported programs.

`paddle_moe.ops.reference` has a NumPy version of each, and imports without Paddle.
"""

from typing import TYPE_CHECKING

from paddle_moe._lazy import lazy_names

if TYPE_CHECKING:
    from paddle_moe.ops import reference as reference
    from paddle_moe.ops.attention_ops import *  # noqa: F403
    from paddle_moe.ops.cpu import *  # noqa: F403
    from paddle_moe.ops.dense import *  # noqa: F403
    from paddle_moe.ops.device import *  # noqa: F403
    from paddle_moe.ops.fp8 import *  # noqa: F403
    from paddle_moe.ops.gradients import *  # noqa: F403
    from paddle_moe.ops.moe import *  # noqa: F403
    from paddle_moe.ops.native import *  # noqa: F403
    from paddle_moe.ops.packing import *  # noqa: F403
    from paddle_moe.ops.recurrent import *  # noqa: F403
    from paddle_moe.ops.sampling import *  # noqa: F403

__all__, __getattr__ = lazy_names(__name__)
