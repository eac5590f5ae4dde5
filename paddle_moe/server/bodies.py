"""The bodies of requests. A field that is not listed here is refused by name."""

import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from paddle_moe.engine.jobs import GenerationJob
from paddle_moe.engine.llm import LLM
from paddle_moe.engine.requests import MOST_TOP_LOGPROBS, SamplingParams
from paddle_moe.server.errors import ApiError

_MOST_STOPS, _LONGEST_STOP, _MOST_STOP_TOKENS = 32, 1024, 1024
_MOST_MESSAGES = 16384
# They cannot change an answer.
_IGNORED = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "parallel_tool_calls",
}
# Unsupported, apart from these values, which ask for nothing.
_NEUTRAL: dict[str, list[Any]] = {
    "logit_bias": [{}],
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "echo": [False],
    "best_of": [1],
    "suffix": [""],
}
_SAME_NAMES = {
    "temperature",
    "top_p",
    "top_k",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "min_tokens",
    "ignore_eos",
    "stop",
    "stop_token_ids",
}
Count = Annotated[int, Field(ge=1)]
TopCount = Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class Body(_Strict):
    model: str | None = None
    n: Count = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Count | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: str | Annotated[list[str], Field(fail_fast=True)] = []
    temperature: float = 1.0
    top_p: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    top_k: int = 0
    repetition_penalty: float = 1.0
    min_tokens: int = 0
    ignore_eos: bool = False
    stop_token_ids: list[int] = Field([], max_length=_MOST_STOP_TOKENS, fail_fast=True)

    @property
    def alternatives(self) -> int | None:
        """How many to give beside each log-probability; None if those are not wanted."""
        raise NotImplementedError

    @property
    def choices(self) -> int:
        return self.n

    def first_jobs(self, llm: LLM) -> list[GenerationJob]:
        """The first choice of each prompt."""
        raise NotImplementedError

    def params(self, choice: int = 0) -> SamplingParams:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        if len(stops) > _MOST_STOPS or any(len(stop) > _LONGEST_STOP for stop in stops):
            raise ValueError(f"stop may hold {_MOST_STOPS} strings of {_LONGEST_STOP} characters")
        return SamplingParams(
            self.max_tokens,
            seed=None if self.seed is None else self.seed ^ choice,
            logprobs=self.alternatives is not None,
            top_logprobs=self.alternatives or 0,
            **self.model_dump(include=_SAME_NAMES),
        )


class CompletionBody(Body):
    prompt: Any
    max_tokens: Count | None = 16
    logprobs: TopCount | None = None

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def prompts(self) -> list[Any]:
        is_batch = (
            isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        )
        return self.prompt if is_batch else [self.prompt]

    @property
    def choices(self) -> int:
        return self.n * len(self.prompts)

    def first_jobs(self, llm: LLM) -> list[GenerationJob]:
        params = self.params()
        return [llm.prompt_job(prompt, params) for prompt in self.prompts]


class Message(BaseModel):
    """Its other keys, such as a tool's, go to the chat template."""

    model_config = ConfigDict(extra="allow", strict=True)
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(exclude_none=True)
        if isinstance(self.content, list):
            for part in self.content:
                if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
                    kind = part.get("type") if isinstance(part, dict) else type(part).__name__
                    raise ValueError(f"messages may hold only text parts, got {kind!s:.40}")
            message["content"] = "".join(part["text"] for part in self.content)
        return message | {"role": "system" if self.role == "developer" else self.role}


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1, max_length=_MOST_MESSAGES, fail_fast=True)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    chat_template_kwargs: dict[str, Any] = {}

    def model_post_init(self, _: Any) -> None:
        self.max_tokens = self.max_completion_tokens or self.max_tokens

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def first_jobs(self, llm: LLM) -> list[GenerationJob]:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if taken := {"messages", "self"} & set(self.chat_template_kwargs):
            raise ValueError(f"chat_template_kwargs cannot set {taken.pop()}")
        messages = [message.for_template() for message in self.messages]
        return [llm.chat_job(messages, self.params(), self.chat_template_kwargs)]


AnyBody = TypeVar("AnyBody", bound=Body)


def parse(kind: type[AnyBody], data: bytes) -> AnyBody:
    """null counts as absent, except that for `max_tokens` it lifts the limit."""
    try:
        given = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise ApiError(400, "the body must be a JSON object")
    fields = {
        name: value
        for name, value in given.items()
        if name == "max_tokens"
        or not (value is None or name in _IGNORED or value in _NEUTRAL.get(name, ()))
    }
    # Before pydantic, which would spend seconds on making an error for each of a great many.
    for names, model in ((fields, kind), (fields.get("stream_options"), StreamOptions)):
        for name in names if isinstance(names, dict) else ():
            if name not in model.model_fields:
                raise ApiError(
                    400, f"{name:.80} is not supported", name[:80], "unsupported_parameter"
                )
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ".".join(map(str, first["loc"]))[:80]
        raise ApiError(400, f"{place}: {first['msg']}", place.partition(".")[0]) from None
