"""Our tokenizers behind PaddleNLP's tokenizer interface."""

import copy
import dataclasses
import inspect
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from paddlenlp.transformers.tokenizer_utils import ChatTemplate as StockChatTemplate
from paddlenlp.transformers.tokenizer_utils import PretrainedTokenizer

from paddle_moe.config import Config, ModelFolder
from paddle_moe.paddlenlp.saving import save_tokenizer
from paddle_moe.text.backend import Piece
from paddle_moe.text.chat_template import ChatTemplate
from paddle_moe.text.config import TOKEN_NAMES
from paddle_moe.text.loading import load_chat_template
from paddle_moe.text.messages import Messages
from paddle_moe.text.paddlenlp_compat.chat_template import PaddleNlpChatTemplate, jinja_template
from paddle_moe.text.tokenizer import Tokenizer

_OPTIONS = ("padding_side", "truncation_side", "model_max_length")
_TOKEN_OPTIONS = (*TOKEN_NAMES, "additional_special_tokens")
# These choose where the files come from or which code reads them. A local folder needs neither.
_LOADING_OPTIONS = ("use_fast", "cache_dir", "from_hf_hub", "from_aistudio", "trust_remote_code")
# The options that PaddleNLP's base class applies once it has the ids. Offsets need the text.
_ENCODING_OPTIONS = {
    "max_seq_len",
    *inspect.signature(PretrainedTokenizer._batch_prepare_for_model).parameters,
} - {"self", "batch_ids_pairs", "return_offsets_mapping", "kwargs"}


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(f"paddle_moe's tokenizer does not support {what}")


def _refuse_if_set(options: Mapping[str, Any], supported: Iterable[str] = ()) -> None:
    for name in sorted(options.keys() - supported):
        if options[name] is not None and options[name] is not False:
            _refuse(name)


def _messages(conversation: Any, *, awaits_answer: bool) -> Messages:
    if isinstance(conversation, str):
        return [{"role": "user", "content": conversation}]
    if not isinstance(conversation, list | tuple) or not conversation:
        raise ValueError("a conversation is a string, or a list of [user, bot] pairs or messages")
    if isinstance(conversation[0], Mapping):
        return conversation
    messages = []
    for index, turn in enumerate(conversation):
        is_last = index == len(conversation) - 1
        if not isinstance(turn, list | tuple) or len(turn) not in ((1, 2) if is_last else (2,)):
            raise ValueError(f"conversation[{index}] must be a [user, bot] pair, got {turn!r}")
        # In a data file the last reply is the expected answer, which the model must not see.
        contents = turn[:1] if is_last and awaits_answer else turn
        roles = zip(("user", "assistant"), contents, strict=False)
        messages += [{"role": role, "content": content} for role, content in roles]
    return messages


class _RenderedChat(str):
    """A rendered chat that carries its token ids. PaddleNLP's scripts tokenise the text in a second
    call, which could not tell the template's control tokens from those in the messages."""

    token_ids: list[int]


class ZooTokenizer(PretrainedTokenizer):
    """Takes the ids from `Tokenizer`, and leaves padding, truncation and tensors to PaddleNLP."""

    model_input_names = ["input_ids", "attention_mask", "position_ids"]  # noqa: RUF012
    padding_side = "left"

    def __init__(self, folder: ModelFolder, **kwargs: Any) -> None:
        self._tokenizer = Tokenizer(folder)
        self._backend, config = self._tokenizer.backend, self._tokenizer.config
        self.chat_template = kwargs.pop("chat_template", self._tokenizer.template)
        for name in ("add_bos_token", "add_eos_token"):
            if kwargs.pop(name, getattr(self, name)) != getattr(self, name):
                _refuse(f"changing {name}")
        _refuse_if_set(kwargs, (*_OPTIONS, *_TOKEN_OPTIONS, *_LOADING_OPTIONS))

        ids = {name: self._backend.named_token_id(name) for name in TOKEN_NAMES}
        named = {name: self._backend.id_to_token(i) for name, i in ids.items() if i is not None}
        self._own_tokens: dict[str, Any] = {"pad_token": named.get("eos_token"), **named}
        known = (t for t in config.special_tokens({}) if self._backend.token_to_id(t) is not None)
        self._own_tokens["additional_special_tokens"] = list(known)
        options = {name: config.values.get(name) for name in _OPTIONS if name in config.values}
        given = {name: value for name, value in kwargs.items() if value is not None}
        super().__init__(name_or_path=str(folder), **(options | self._own_tokens | given))
        self.sanitize_special_tokens()

    @classmethod
    def from_pretrained(cls, folder: str | os.PathLike[str], **kwargs: Any) -> "ZooTokenizer":
        return cls(Path(folder), **kwargs)

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], **kwargs: Any
    ) -> tuple[str, ...]:
        _refuse_if_set(kwargs)
        options = {name: getattr(self, name) for name in _OPTIONS}
        paths = save_tokenizer(
            self._tokenizer, Path(save_directory), options, self._changed_tokens, self.chat_template
        )
        return tuple(map(str, paths))

    @property
    def _changed_tokens(self) -> dict[str, Any]:
        tokens = self.special_tokens_map.items()
        return {name: value for name, value in tokens if value != self._own_tokens.get(name)}

    @property
    def add_bos_token(self) -> bool:
        return bool(self._backend.affixes[0])

    @property
    def add_eos_token(self) -> bool:
        return bool(self._backend.affixes[1])

    @property
    def vocab_size(self) -> int:
        return self._backend.vocab_size

    @cached_property
    def _vocabulary(self) -> dict[Piece, int]:
        return self._backend.get_vocab()

    def __len__(self) -> int:
        return len(self._vocabulary)

    def get_vocab(self) -> dict[Piece, int]:
        return dict(self._vocabulary)

    def get_added_vocab(self) -> dict[Piece, int]:
        return {piece: i for piece, i in self._vocabulary.items() if i >= self.vocab_size}

    def add_special_tokens(self, special_tokens_dict: Mapping[str, Any], **kwargs: Any) -> int:
        # The base class would assign the tokens first, and keep them after a refusal.
        for tokens in special_tokens_dict.values():
            self.add_tokens(tokens)
        return super().add_special_tokens(special_tokens_dict, **kwargs)

    def _add_tokens(self, new_tokens: Sequence[Any], special_tokens: bool = False) -> int:
        for token in map(str, new_tokens):
            if self._backend.token_to_id(token) is None:
                _refuse(f"adding tokens, and {token!r} is not in the vocabulary")
        return 0

    def tokenize(self, text: str, **kwargs: Any) -> list[Piece]:
        _refuse_if_set(kwargs)
        return self.convert_ids_to_tokens(self._text_ids(text))

    def convert_tokens_to_ids(self, tokens: Any) -> Any:
        """An unknown token has the id of `unk_token`, or None."""
        if tokens is None:
            return None
        if not isinstance(tokens, str | bytes):
            return [self.convert_tokens_to_ids(token) for token in tokens]
        token_id = self._backend.token_to_id(tokens)
        return self._backend.named_token_id("unk_token") if token_id is None else token_id

    def _convert_id_to_token(self, index: int) -> Piece | None:
        return self._backend.id_to_token(index)

    def convert_tokens_to_string(self, tokens: Sequence[Piece]) -> str:
        ids = [i for i in self.convert_tokens_to_ids(tokens) if i is not None]
        return self._backend.decode(ids, skip_special_tokens=False)

    def build_inputs_with_special_tokens(
        self, token_ids_0: Sequence[int], token_ids_1: Sequence[int] | None = None
    ) -> list[int]:
        _refuse_if_set({"text_pair": token_ids_1})
        return self._tokenizer.add_special_tokens(token_ids_0)

    def num_special_tokens_to_add(self, pair: bool = False) -> int:
        return super().num_special_tokens_to_add(pair)

    def create_token_type_ids_from_sequences(
        self, token_ids_0: Sequence[int], token_ids_1: Sequence[int] | None = None
    ) -> list[int]:
        return [0] * len(self.build_inputs_with_special_tokens(token_ids_0, token_ids_1))

    def get_special_tokens_mask(
        self,
        token_ids_0: Sequence[int],
        token_ids_1: Sequence[int] | None = None,
        already_has_special_tokens: bool = False,
    ) -> list[int]:
        mask = super().get_special_tokens_mask(token_ids_0, token_ids_1, already_has_special_tokens)
        before, after = ([], []) if already_has_special_tokens else self._backend.affixes
        return [1] * len(before) + mask + [1] * len(after)

    def truncate_sequences(
        self, ids: list[int], pair_ids: Any = None, num_tokens_to_remove: int = 0, **kwargs: Any
    ) -> Any:
        # The base class would log an error and return the text untruncated.
        if num_tokens_to_remove >= max(len(ids), 1):
            raise ValueError("max_length leaves no room for the text")
        return super().truncate_sequences(ids, pair_ids, num_tokens_to_remove, **kwargs)

    def get_offset_mapping(self, *_: Any, **__: Any) -> NoReturn:
        _refuse("get_offset_mapping")

    def _text_ids(self, text: Any) -> list[int]:
        if not isinstance(text, str):
            _refuse(f"text pairs or split words: expected a string, got {type(text).__name__}")
        if isinstance(text, _RenderedChat):
            return list(text.token_ids)
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _with_truncation_side(self, side: str | None) -> "ZooTokenizer":
        """A copy for one call, whose `truncation_side` argument the base class would ignore."""
        if side not in (None, "left", "right"):
            raise ValueError(f"truncation_side must be 'left' or 'right', got {side!r}")
        tokenizer = copy.copy(self)
        tokenizer.truncation_side = side or self.truncation_side
        return tokenizer

    def _encode_plus(self, text: str, truncation_side: str | None = None, **options: Any) -> Any:
        _refuse_if_set(options, _ENCODING_OPTIONS)
        options["padding"] = options.pop("padding_strategy").value
        options["truncation"] = options.pop("truncation_strategy").value
        return self._with_truncation_side(truncation_side).prepare_for_model(
            self._text_ids(text), prepend_batch_axis=True, **options
        )

    def _batch_encode_plus(
        self,
        batch_text_or_text_pairs: Sequence[str],
        truncation_side: str | None = None,
        **options: Any,
    ) -> Any:
        _refuse_if_set(options, _ENCODING_OPTIONS)
        if not batch_text_or_text_pairs:
            raise ValueError("the batch has no texts")
        ids = [(self._text_ids(text), None) for text in batch_text_or_text_pairs]
        return self._with_truncation_side(truncation_side)._batch_prepare_for_model(ids, **options)

    def decode(
        self,
        token_ids: Any,
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool = False,
        **kwargs: Any,
    ) -> str:
        """Cleans up spaces only if asked to: doing so makes a streamer lose characters."""
        _refuse_if_set(kwargs)
        given = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        skipped = set(self.all_special_ids) if skip_special_tokens else ()
        ids = map(operator.index, [given] if isinstance(given, int) else given)
        text = self._backend.decode(
            [i for i in ids if i not in skipped], skip_special_tokens=skip_special_tokens
        )
        return self.clean_up_tokenization(text) if clean_up_tokenization_spaces else text

    def batch_decode(self, sequences: Any, *args: Any, **kwargs: Any) -> list[str]:
        return [self.decode(token_ids, *args, **kwargs) for token_ids in sequences]

    @property
    def chat_template(self) -> ChatTemplate | None:
        return self._template

    @chat_template.setter
    def chat_template(self, template: Any) -> None:
        special_tokens = self._tokenizer.special_tokens
        if isinstance(template, StockChatTemplate):
            template = dataclasses.asdict(template)
        if isinstance(template, dict):
            template = PaddleNlpChatTemplate(Config(template, "chat_template"))
        elif isinstance(template, str) and not os.path.exists(template):
            if "{" not in template:
                raise ValueError(f"the chat template {template!r} is neither a file nor Jinja")
            template = jinja_template(template, special_tokens)
        elif isinstance(template, str | os.PathLike):
            template = load_chat_template(self._tokenizer.config, special_tokens, Path(template))
        elif not isinstance(template, ChatTemplate | None):
            _refuse(f"a chat template of type {type(template).__name__}")
        self._template = template

    def init_chat_template(self, chat_template: Any) -> None:
        self.chat_template = chat_template

    def apply_chat_template(
        self,
        conversation: Any,
        tokenize: bool = True,
        context_data: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        **tokenizer_kwargs: Any,
    ) -> Any:
        """`context_data` holds the template's variables, such as `tools`."""
        if self.chat_template is None:
            raise ValueError("the model has no chat template; give one with init_chat_template")
        variables = {**self._changed_tokens, **(context_data or {})}
        for name in {"continue_final_message", "allow_control_tokens"} & tokenizer_kwargs.keys():
            variables[name] = tokenizer_kwargs.pop(name)
        if add_generation_prompt is None:
            add_generation_prompt = not variables.get("continue_final_message")
        variables["add_generation_prompt"] = add_generation_prompt
        messages = _messages(conversation, awaits_answer=add_generation_prompt)
        texts: list[str] = []
        ids = self._tokenizer.encode_chat(
            messages, variables, template=self.chat_template, inspect=texts.append
        )
        text = _RenderedChat(texts[0])
        text.token_ids = ids
        if tokenize:
            # The template writes the special tokens.
            return self(text, **(tokenizer_kwargs | {"add_special_tokens": False}))
        _refuse_if_set(tokenizer_kwargs, (*_ENCODING_OPTIONS, "padding", "truncation"))
        return text

    def encode_chat_inputs(self, *_: Any, **__: Any) -> NoReturn:
        _refuse("encode_chat_inputs, which is for training")
