"""Fused attention and mixture-of-experts ops for PaddlePaddle, with an inference engine."""

import warnings
from typing import TYPE_CHECKING

from paddle_moe._lazy import lazy_names

if TYPE_CHECKING:
    from paddle_moe import ops as ops
    from paddle_moe import paddlenlp as paddlenlp
    from paddle_moe.engine.llm import LLM as LLM
    from paddle_moe.engine.requests import Completion as Completion
    from paddle_moe.engine.requests import SamplingParams as SamplingParams

__version__ = "0.1.0"

# Importing Paddle warns about a compiler cache that only its own extension builder would use.
warnings.filterwarnings("ignore", message="No ccache found")

__all__, __getattr__ = lazy_names(__name__)
__all__.remove("paddlenlp")  # a star import would hide PaddleNLP itself
