"""The options of `LLM`. The command line offers the same ones, with the help given here."""

from dataclasses import dataclass, field
from typing import Any

from paddle_moe.decoder.spec import DecoderSpec, LatentAttentionSpec
from paddle_moe.engine.requests import check_integer
from paddle_moe.formats import KV_CACHE_TYPES, QUANT_TYPES, check_gpu_format
from paddle_moe.parallel.launch.launcher import launcher_world_size
from paddle_moe.parallel.layout import rank_count


def _option(default: Any, help: str, choices: tuple[str, ...] | None = None) -> Any:
    return field(default=default, metadata={"help": help, "choices": choices})


@dataclass(frozen=True)
class Options:
    device: str | None = _option(
        None, "gpu means NVIDIA or DCU (default: gpu if Paddle sees one)", ("cpu", "gpu")
    )
    dtype: str | None = _option(
        None,
        "float32 makes the KV cache float32; a 16-bit type rounds float32 weights to it, "
        "and on a GPU is also the type of the activations "
        "(default: the weights as they are stored, but bfloat16 for Gemma on a GPU, "
        "and a float16 KV cache)",
        ("float32", "float16", "bfloat16"),
    )
    quant_type: str | None = _option(
        None, "quantise the weights while loading; a8w8 and a8w4 are CPU only", QUANT_TYPES
    )
    kv_cache_dtype: str | None = _option(None, "the KV cache's data type", tuple(KV_CACHE_TYPES))
    tensor_parallel_degree: int | None = _option(
        None, "tensor-parallel ranks (default: 1, or under a launcher the remaining ranks)"
    )
    data_parallel_degree: int | None = _option(
        None, "data-parallel replicas (default: 1, or under a launcher the remaining ranks)"
    )
    expert_parallel_degree: int | None = _option(
        None, "expert-parallel ranks; the rest shard each expert's matrices (default: all ranks)"
    )
    total_max_length: int | None = _option(
        None, "maximum tokens of a prompt plus its output (default: the model's context length)"
    )
    kv_cache_tokens: int | None = _option(
        None, "capacity of the KV cache in tokens (default: chosen from the free memory)"
    )
    max_batch_size: int = _option(128, "maximum requests that run at once")
    max_step_tokens: int | None = _option(
        None, "maximum tokens in a step, for chunked prefill (default: 1024, or 8192 on a GPU)"
    )
    max_pause_ms: int | None = _option(
        None, "keep steps below about this many milliseconds while another call is decoding"
    )
    speculate_method: str | None = _option(
        None,
        "speculative decoding, with draft tokens from n-gram lookup; the output does not change",
        ("inference_with_reference",),
    )
    speculate_max_draft_token_num: int = _option(7, "maximum draft tokens per request and step")
    speculate_max_ngram_size: int = _option(3, "length of the n-gram to look up")
    use_graphs: bool = _option(True, "on a GPU, run each decode step as a CUDA or HIP graph")
    prefix_cache: bool = _option(True, "reuse the KV cache of prompt prefixes seen before")
    count_expert_tokens: bool = _option(False, "count the tokens routed to each expert")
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

    def check_model(self, spec: DecoderSpec, on_gpu: bool) -> None:
        """Refuses the options that this model cannot run with, before its weights are read."""
        check_gpu_format(self.quant_type if on_gpu else None)
        has_mla = any(isinstance(mixer, LatentAttentionSpec) for mixer in spec.mixers)
        if has_mla and self.kv_cache_dtype == "fp8_hybrid":
            raise ValueError(
                "kv_cache_dtype fp8_hybrid needs keys apart from values; with MLA use int8"
            )
        if (self.total_max_length or 0) > spec.max_positions:
            raise ValueError(
                f"total_max_length {self.total_max_length} is beyond the model's context "
                f"of {spec.max_positions} tokens"
            )

    @property
    def degrees(self) -> tuple[int | None, int | None, int | None]:
        return self.tensor_parallel_degree, self.data_parallel_degree, self.expert_parallel_degree

    @property
    def rank_count(self) -> int:
        return rank_count(*self.degrees, launched=launcher_world_size())
