"""The plug-in that runs PaddleNLP's models and scripts on our ops and engine."""

from typing import TYPE_CHECKING

from paddle_moe._lazy import lazy_names

if TYPE_CHECKING:
    from paddle_moe.paddlenlp.acceleration import accelerate as accelerate
    from paddle_moe.paddlenlp.auto import disable as disable
    from paddle_moe.paddlenlp.auto import enable as enable

__all__, __getattr__ = lazy_names(__name__)
