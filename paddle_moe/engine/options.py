"""The options of `LLM`. The command line offers the same ones, with the help given here."""

from dataclasses import dataclass, field
from typing import Any

from paddle_moe.engine.requests import check_integer
from paddle_moe.formats import CPU_ONLY_QUANT_TYPES, KV_CACHE_TYPES, QUANT_TYPES
from paddle_moe.parallel.launch.launcher import launcher_world_size
from paddle_moe.parallel.layout import rank_count


def _option(default: Any, help: str, choices: tuple[str, ...] | None = None) -> Any:
    return field(default=default, metadata={"help": help, "choices": choices})


@dataclass(frozen=True)
class Options:
    device: str | None = _option(
        None, "gpu is NVIDIA or DCU (default: gpu if Paddle has one)", ("cpu", "gpu")
    )
    dtype: str | None = _option(
        None,
        "float32 makes the KV cache float32; a 16-bit type rounds float32 weights to it, "
        "and on a GPU is also the type of the activations "
        "(default: the checkpoint's weights exactly, and a float16 cache)",
        ("float32", "float16", "bfloat16"),
    )
    quant_type: str | None = _option(
        None, "quantise the weights while loading; a8w8 and a8w4 are for CPU", QUANT_TYPES
    )
    kv_cache_dtype: str | None = _option(None, "the KV cache's type", tuple(KV_CACHE_TYPES))
    tensor_parallel_degree: int | None = _option(
        None, "ranks that share each matrix (default: 1, or what a launcher's ranks leave)"
    )
    data_parallel_degree: int | None = _option(
        None, "replicas that share the requests (default: 1, or what a launcher's ranks leave)"
    )
    expert_parallel_degree: int | None = _option(
        None, "ways to divide the experts; each is sharded over the ranks left (default: all ranks)"
    )
    total_max_length: int | None = _option(
        None, "tokens of a prompt and its answer together (default: the model's limit)"
    )
    kv_cache_tokens: int | None = _option(
        None,
        "room in the KV cache (default: by the free memory)",
    )
    max_batch_size: int = _option(128, "requests that run at once")
    max_step_tokens: int | None = _option(
        None, "tokens in one step; longer prompts go in chunks (default: 1024, or 8192 on a GPU)"
    )
    max_pause_ms: int | None = _option(
        None, "shorten the steps that another caller's stream waits for, to about this at most"
    )
    speculate_method: str | None = _option(
        None,
        "guess tokens from repeats in the context; answers do not change",
        ("inference_with_reference",),
    )
    speculate_max_draft_token_num: int = _option(7, "tokens of one guess at most")
    speculate_max_ngram_size: int = _option(3, "tokens that must repeat before a guess is made")
    use_graphs: bool = _option(True, "on a GPU, launch each decode step as one graph")
    prefix_cache: bool = _option(True, "reuse the keys and values of a prompt's start")
    count_expert_tokens: bool = _option(False, "count the tokens that each expert gets")
    progress: bool = _option(True, "show a progress bar on a terminal while loading")

    def __post_init__(self) -> None:
        for name, option in self.__dataclass_fields__.items():
            value, choices = getattr(self, name), option.metadata["choices"]
            if value is None and option.default is None:
                continue
            if choices and value not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")
            if option.type is bool and not isinstance(value, bool):
                raise ValueError(f"{name} must be True or False, got {value!r}")
            if option.type in (int, int | None):
                check_integer(name, value, 1)
                object.__setattr__(self, name, int(value))

    def check_device(self, on_gpu: bool) -> None:
        """A back end refuses these too, but only on an open card, and by a matrix's format."""
        if on_gpu and (name := self.quant_type) in CPU_ONLY_QUANT_TYPES:
            raise ValueError(
                f"quant_type {name} is for CPU only; "
                f"the nearest on a GPU is weight_only_int{name[-1]}"
            )

    @property
    def degrees(self) -> tuple[int | None, int | None, int | None]:
        return self.tensor_parallel_degree, self.data_parallel_degree, self.expert_parallel_degree

    @property
    def rank_count(self) -> int:
        return rank_count(*self.degrees, launched=launcher_world_size())
