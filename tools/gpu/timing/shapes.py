"""The models and sizes that are timed: real ones on a card, and tiny ones on the emulator."""

from typing import NamedTuple


class Model(NamedTuple):
    name: str
    hidden_size: int
    intermediate_size: int
    experts: int
    top_k: int
    heads: int
    kv_heads: int
    head_dim: int = 128


class LatentModel(NamedTuple):
    name: str
    heads: int
    latent_dim: int = 512
    rope_dim: int = 64
    head_dim: int = 128
    """The width of a value, and of a key without its RoPE channels."""


class RecurrentModel(NamedTuple):
    name: str
    rule: str
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int


class Shapes(NamedTuple):
    models: list[Model]
    """The whole step, routing and sampling are those of the first."""
    latent_models: list[LatentModel]
    recurrent_models: list[RecurrentModel]
    layers: int
    vocab_size: int
    batches: tuple[int, ...]
    """The numbers of sequences that decode."""
    usual_batch: int
    length: int
    """The tokens of a prefill, and the keys of a sequence in attention."""
    step_length: int
    """The keys of a sequence in the whole step."""
    few_queries: tuple[int, ...]


REAL = Shapes(
    [
        Model("Qwen3-30B-A3B", 2048, 768, 128, 8, 32, 4),
        Model("Mixtral-8x7B", 4096, 14336, 8, 2, 32, 8),
        Model("Llama-2-7B", 4096, 11008, 0, 0, 32, 32),
    ],
    [LatentModel("DeepSeek-V2-Lite", 16), LatentModel("DeepSeek-V3", 128)],
    [
        RecurrentModel("Qwen3.5-35B-A3B", "delta", 32, 16, 128, 128),
        RecurrentModel("Nemotron-3-Nano", "mamba2", 64, 8, 128, 64),
    ],
    layers=48,
    vocab_size=151936,
    batches=(1, 4, 16, 64),
    usual_batch=16,
    length=8192,
    step_length=2048,
    few_queries=(4, 64),
)
TINY = Shapes(
    [Model("tiny MoE", 128, 128, 4, 2, 4, 2, 32), Model("tiny dense", 128, 64, 0, 0, 2, 2, 32)],
    [LatentModel("tiny MLA", 2, 64, 32, 32)],
    [RecurrentModel("tiny delta net", "delta", 2, 1, 16, 16)],
    layers=5,
    vocab_size=200,
    batches=(1, 2),
    usual_batch=2,
    length=128,
    step_length=64,
    few_queries=(4,),
)
