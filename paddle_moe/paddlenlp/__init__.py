"""The plug-in for PaddleNLP, and the only package here that imports it."""

from typing import TYPE_CHECKING

from paddle_moe._lazy import lazy_names

if TYPE_CHECKING:
    from paddle_moe.paddlenlp.acceleration import accelerate as accelerate
    from paddle_moe.paddlenlp.auto import disable as disable
    from paddle_moe.paddlenlp.auto import enable as enable

__all__, __getattr__ = lazy_names(
    __name__, {"acceleration": ["accelerate"], "auto": ["disable", "enable"]}
)
