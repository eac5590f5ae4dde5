"""The custom ops. They work in eager mode, under `paddle.jit.to_static` and in exported programs.

`paddle_moe.ops.reference` has a NumPy version of each, and imports without Paddle.
"""

from typing import TYPE_CHECKING

from paddle_moe._lazy import lazy_names

if TYPE_CHECKING:
    from paddle_moe.ops.attend import *  # noqa: F403
    from paddle_moe.ops.dense import *  # noqa: F403
    from paddle_moe.ops.device import *  # noqa: F403
    from paddle_moe.ops.fp8 import *  # noqa: F403
    from paddle_moe.ops.gradients import *  # noqa: F403
    from paddle_moe.ops.moe import *  # noqa: F403
    from paddle_moe.ops.packing import *  # noqa: F403
    from paddle_moe.ops.sampling import *  # noqa: F403
    from paddle_moe.ops.settings import *  # noqa: F403

__all__, __getattr__ = lazy_names(
    __name__,
    {
        "attend": [
            "CACHE_BLOCK_TOKENS",
            "attention",
            "latent_attention",
            "paged_attention",
            "rope_table",
        ],
        "dense": ["embedding", "head_linear", "linear", "qk_norm", "rms_norm"],
        "device": ["synchronize"],
        "fp8": ["dequantize_fp8", "quantize_fp8"],
        "gradients": ["activation_backward", "transposed_matmul", "grouped_outer"],
        "moe": [
            "Dispatch",
            "add_shared",
            "combine",
            "dispatch",
            "fused_moe",
            "grouped_matmul",
            "route",
            "tally",
            "token_ranks",
        ],
        "packing": ["PackedWeight", "pack"],
        "reference": [],
        "sampling": ["sample"],
        "settings": [
            "available_isas",
            "get_isa",
            "get_num_threads",
            "register",
            "set_isa",
            "set_num_threads",
        ],
    },
)
