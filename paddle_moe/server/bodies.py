"""The request bodies. An unknown field is refused with an error that names it."""

import hashlib
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from paddle_moe.engine.jobs import GenerationJob
from paddle_moe.engine.llm import LLM
from paddle_moe.engine.requests import MAX_TOP_LOGPROBS, SamplingParams
from paddle_moe.server import bounded_json
from paddle_moe.server.errors import ApiError

_MAX_STOPS, _MAX_STOP_LENGTH, _MAX_STOP_TOKENS = 32, 1024, 1024
_MAX_MESSAGES = 16384
# These fields are ignored, because they cannot change the output.
_IGNORED = {
    "metadata",
    "store",
    "service_tier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "parallel_tool_calls",
}
# These fields are not supported, but are accepted with a value that has no effect.
_NEUTRAL: dict[str, list[Any]] = {
    "logit_bias": [{}, []],
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}, {}],
    "modalities": [["text"]],
    "echo": [False],
    "best_of": [1],
    "suffix": [""],
    "min_p": [0],
    "top_a": [0],
    "typical_p": [1],
    "length_penalty": [1],
    "num_beams": [1],
    "use_beam_search": [False],
    "early_stopping": [False],
    "no_repeat_ngram_size": [0],
    "bad_words": [[]],
    "documents": [[]],
    "skip_special_tokens": [True],
    "spaces_between_special_tokens": [True],
    "include_stop_str_in_output": [False],
    "return_token_ids": [False],
    "return_tokens_as_token_ids": [False],
    "priority": [0],
}
_TEMPLATE_VARIABLES = {"add_generation_prompt", "continue_final_message", "allow_control_tokens"}
Count = Annotated[int, Field(ge=1)]
Name = Annotated[str, Field(max_length=4096)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None
    continuous_usage_stats: Literal[False] | None = None


class ReplyOptions(NamedTuple):
    """The fields that the response needs. The body itself can be large, so it is not kept."""

    is_chat: bool
    n: int
    num_choices: int
    num_top_logprobs: int | None
    stream: bool
    include_usage: bool


class Body(_Strict):
    # This route's additions to `_NEUTRAL`.
    neutral: ClassVar[dict[str, list[Any]]]
    may_hold_token_ids: ClassVar[bool]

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
    stop_token_ids: list[int] = Field([], max_length=_MAX_STOP_TOKENS, fail_fast=True)
    user: Name | int = ""
    safety_identifier: Name = ""
    cache_salt: Name = ""

    @property
    def num_top_logprobs(self) -> int | None:
        """The number of top logprobs for each token, or None if logprobs were not requested."""
        raise NotImplementedError

    @property
    def num_choices(self) -> int:
        return self.n

    def reply_options(self) -> ReplyOptions:
        is_chat, usage = isinstance(self, ChatBody), bool(self.stream_options.include_usage)
        top_logprobs = self.num_top_logprobs
        return ReplyOptions(is_chat, self.n, self.num_choices, top_logprobs, self.stream, usage)

    def jobs(self, llm: LLM, index: int, api_key: str) -> list[GenerationJob]:
        """The `n` choices of the prompt at `index`."""
        raise NotImplementedError

    def _params(self, llm: LLM, api_key: str) -> SamplingParams:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        if len(stops) > _MAX_STOPS or any(len(stop) > _MAX_STOP_LENGTH for stop in stops):
            raise ValueError(f"stop may hold {_MAX_STOPS} strings of {_MAX_STOP_LENGTH} characters")
        # A field that `SamplingParams` has under the same name goes to it as it is.
        names = Body.model_fields.keys() & SamplingParams.__dataclass_fields__.keys()
        given = self.model_dump(include=names, exclude_unset=True)
        owner = ascii([api_key, self.user, self.safety_identifier, self.cache_salt])
        given["cache_salt"] = hashlib.sha256(owner.encode()).hexdigest()
        return SamplingParams(
            logprobs=self.num_top_logprobs is not None,
            top_logprobs=self.num_top_logprobs or 0,
            **self.model_dump(include=names) | llm.sampling_defaults | given,
        )


class CompletionBody(Body):
    neutral = {"add_special_tokens": [True]}
    may_hold_token_ids = True

    prompt: Any
    max_tokens: Count | None = 16
    logprobs: TopCount | Literal[False] | None = None

    @property
    def num_top_logprobs(self) -> int | None:
        return None if self.logprobs is False else self.logprobs

    @property
    def prompts(self) -> list[Any]:
        first = self.prompt[0] if isinstance(self.prompt, list) and self.prompt else None
        return self.prompt if isinstance(first, str | list) else [self.prompt]

    @property
    def num_choices(self) -> int:
        return self.n * len(self.prompts)

    def jobs(self, llm: LLM, index: int, api_key: str) -> list[GenerationJob]:
        return llm.builder.from_prompt(self.prompts[index], self._params(llm, api_key), self.n)


class Message(BaseModel):
    """Any other keys, such as `tool_calls`, are passed to the chat template."""

    model_config = ConfigDict(extra="allow", strict=True)
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": self.content, **(self.model_extra or {})}


class ChatBody(Body):
    neutral = {"add_special_tokens": [False]}
    may_hold_token_ids = False

    messages: list[Message] = Field(min_length=1, max_length=_MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    allow_control_tokens: bool = False

    def model_post_init(self, _: Any) -> None:
        self.max_tokens = self.max_completion_tokens or self.max_tokens

    @property
    def num_top_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def jobs(self, llm: LLM, index: int, api_key: str) -> list[GenerationJob]:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if taken := {"messages", "self"} & set(self.chat_template_kwargs):
            raise ValueError(f"chat_template_kwargs cannot set {taken.pop()}")
        messages = [message.for_template() for message in self.messages]
        variables = self.model_dump(include=_TEMPLATE_VARIABLES, exclude_unset=True)
        variables = self.chat_template_kwargs | variables
        return llm.builder.from_messages(messages, self._params(llm, api_key), variables, self.n)


AnyBody = TypeVar("AnyBody", bound=Body)


def parse(kind: type[AnyBody], data: bytes) -> AnyBody:
    """A null field counts as absent, except that a null `max_tokens` removes the limit."""
    try:
        given = bounded_json.loads(data, count_numbers=not kind.may_hold_token_ids)
    except ValueError as error:
        raise ApiError(400, f"the body cannot be read as JSON: {error}") from None
    if not isinstance(given, dict):
        raise ApiError(400, "the body must be a JSON object")
    neutral = _NEUTRAL | kind.neutral
    fields = {
        name: value
        for name, value in given.items()
        if name == "max_tokens"
        or not (value is None or name in _IGNORED or value in neutral.get(name, ()))
    }
    # Checked here because pydantic builds an error for every unknown field, which can take seconds.
    for names, model in ((fields, kind), (fields.get("stream_options"), StreamOptions)):
        for name in names if isinstance(names, dict) else ():
            if name not in model.model_fields:
                shown = name[:80]
                raise ApiError(400, f"{shown} is not supported", shown, "unsupported_parameter")
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        path = ".".join(map(str, first["loc"]))[:80]
        raise ApiError(400, f"{path}: {first['msg']}", path.partition(".")[0]) from None
