"""A GGUF file's vocabulary as tokenizer.json, tokenizer_config.json and generation_config.json."""

from collections import Counter
from typing import Any

from gguf import TokenType

from paddle_moe.checkpoint.gguf.model_config import ARCHITECTURE_KEY, Values
from paddle_moe.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from paddle_moe.config import Config

_PREFIX = "tokenizer.ggml."
_SPACE = "\u2581"
_SPECIAL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
# "seperator" is the format's spelling.
_NAMED_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# A file records one EOS of the model's several, so the others are recognised by their text.
_END_TOKENS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"),
    *("<|im_end|>", "<|end|>", "</s>", "[EOS]", "[e~["),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
)
# The converter marks these special tokens of Gemma 4 as plain, so that llama.cpp prints them.
_GEMMA4_MARKERS = (
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
)
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "penalty_repeat": "repetition_penalty",
}


def has_vocabulary(metadata: Config) -> bool:
    return _PREFIX + "tokens" in metadata


def _replace(old: str, new: str) -> Values:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _split(pattern: str) -> Values:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _strip_spaces_like_phi(added: list[Values]) -> None:
    """Phi's markers take in the white space after them, and Phi-4's also that before them."""
    is_phi4 = any(token["content"] == "<|im_sep|>" for token in added)
    for token in added:
        token["lstrip"] = is_phi4
        token["rstrip"] = is_phi4 or token["content"] not in ("<unk>", "<s>", "<|endoftext|>")


class Vocabulary:
    def __init__(self, metadata: Config) -> None:
        self._metadata = metadata
        self._architecture = str(metadata.get(ARCHITECTURE_KEY))
        self._model = metadata.get(_PREFIX + "model")
        self._tokens: list[str] = self._list("tokens", str)
        self._types = self._for_each_token("token_type", int, TokenType.NORMAL)
        if self._model == "gemma4":
            self._types = [
                TokenType.CONTROL if text in _GEMMA4_MARKERS else kind
                for text, kind in zip(self._tokens, self._types, strict=True)
            ]

    def _list(self, name: str, kind: type) -> list[Any]:
        values = self._metadata.sequence(_PREFIX + name)
        if values and type(values[0]) is not kind:  # an array's elements have one type
            raise self._metadata.refuse(_PREFIX + name, f"must be a list of {kind.__name__}")
        return values

    def _for_each_token(self, name: str, kind: type, default: Any) -> list[Any]:
        values = self._list(name, kind) or [default] * len(self._tokens)
        if len(values) != len(self._tokens):
            raise self._metadata.refuse(_PREFIX + name, "must have one entry for each token")
        return values

    def _flag(self, name: str, default: bool) -> bool:
        return self._metadata.flag(_PREFIX + name, default)

    def _id(self, name: str) -> int | None:
        default = _SENTENCEPIECE_IDS.get(name) if self._model == "llama" else None
        token_id = self._metadata.get(f"{_PREFIX}{name}_token_id", default)
        # Converters have written -1, as an unsigned number, for a token that a model lacks.
        return token_id if type(token_id) is int and 0 <= token_id < len(self._tokens) else None

    def _is_control(self, text: str) -> bool:
        return text in self._tokens and self._types[self._tokens.index(text)] == TokenType.CONTROL

    def token_ids(self) -> Values:
        """The entries that config.json and generation_config.json share."""
        ends = [self._id(name) for name in ("eos", "eot", "eom")]
        markers = [text for text in _END_TOKENS if self._is_control(text)]
        if "<|return|>" in markers:  # in gpt-oss, <|end|> ends only the reasoning
            markers = [text for text in markers if text != "<|end|>"]
        ends += map(self._tokens.index, markers)
        eos = [token_id for token_id in dict.fromkeys(ends) if token_id is not None]
        return {
            "bos_token_id": self._id("bos"),
            "eos_token_id": eos[0] if len(eos) == 1 else eos or None,
            "pad_token_id": self._id("padding"),
        }

    def generation_config(self) -> Values:
        keys = {f"general.sampling.{key}": name for key, name in _SAMPLING_KEYS.items()}
        sampling = {keys[key]: value for key, value in self._metadata.items() if key in keys}
        suppressed = self._metadata.token_ids(_PREFIX + "suppress_tokens")
        return self.token_ids() | sampling | {"suppress_tokens": suppressed}

    def tokenizer_config(self) -> Values:
        ids = {f"{name}_token": self._id(key) for name, key in _NAMED_TOKENS.items()}
        return {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **{name: self._tokens[i] for name, i in ids.items() if i is not None},
            "chat_template": self._metadata.get("tokenizer.chat_template"),
        }

    def tokenizer_json(self) -> Values:
        self._metadata.choice(_PREFIX + "model", ("gemma4", "gpt2", "llama"))
        for name in (
            "remove_extra_whitespaces",
            "normalizer.lowercase",
            "normalizer.strip_accents",
        ):
            self._metadata.require(_PREFIX + name, False)
        self._metadata.require(_PREFIX + "precompiled_charsmap", [])
        stages = self._byte_level() if self._model == "gpt2" else self._sentencepiece()
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added = [
            {"id": token_id, "content": text, "special": kind in _SPECIAL_TYPES, **flags}
            for token_id, (text, kind) in enumerate(zip(self._tokens, self._types, strict=True))
            if kind in _SPECIAL_TYPES or kind == TokenType.USER_DEFINED
        ]
        if self._architecture == "phi3":
            _strip_spaces_like_phi(added)
        return {"version": "1.0", "added_tokens": added, **stages}

    def _ids_by_text(self) -> dict[str, int]:
        """Without the placeholders that pad the vocabulary to the embedding's size."""
        count = len(self._tokens)
        while count and self._types[count - 1] == TokenType.UNUSED:
            count -= 1
        ids = dict(zip(self._tokens, range(count), strict=False))
        if len(ids) < count:
            [(text, _)] = Counter(self._tokens[:count]).most_common(1)
            raise self._metadata.refuse(_PREFIX + "tokens", f"has {text!r} more than once")
        return ids

    def _post_processor(self, adds_bos_by_default: bool) -> Values:
        def affix(name: str, default: bool) -> dict[str, Values]:
            if not self._flag(f"add_{name}_token", default):
                return {}
            if (token_id := self._id(name)) is None:
                raise self._metadata.refuse(f"{_PREFIX}{name}_token_id", "must be a token's id")
            text = self._tokens[token_id]
            return {text: {"id": text, "ids": [token_id], "tokens": [text]}}

        before, after = affix("bos", adds_bos_by_default), affix("eos", False)

        def template(sequence: str) -> list[Values]:
            return [
                *({"SpecialToken": {"id": text, "type_id": 0}} for text in before),
                {"Sequence": {"id": sequence, "type_id": 0}},
                *({"SpecialToken": {"id": text, "type_id": 0}} for text in after),
            ]

        return {
            "type": "TemplateProcessing",
            "single": template("A"),
            "pair": template("A") + template("B"),
            "special_tokens": before | after,
        }

    def _merges(self, ids: dict[str, int]) -> list[str]:
        if _PREFIX + "merges" not in self._metadata:
            raise self._metadata.refuse(_PREFIX + "merges", "is missing")
        merges = self._list("merges", str)
        for merge in merges:
            left, _, right = merge.partition(" ")
            if left not in ids or right not in ids or left + right not in ids:
                reason = f"has {merge!r}, which is not two tokens that merge into a third"
                raise self._metadata.refuse(_PREFIX + "merges", reason)
        return merges

    def _byte_level(self) -> Values:
        name = self._metadata.choice(_PREFIX + "pre", sorted(PRE_TOKENIZERS))
        # Granite has Refact's vocabulary and so its name, but does not split off digits first.
        if name == "refact" and self._architecture.startswith("granite"):
            name = "gpt-2"
        kind, ids = PRE_TOKENIZERS[name], self._ids_by_text()
        self._metadata.require(_PREFIX + "add_space_prefix", False)
        options = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
        byte_level = {"type": "ByteLevel", **options}
        steps = [*map(_split, kind.patterns), byte_level]
        model = {"vocab": ids, "merges": self._merges(ids), "ignore_merges": kind.ignores_merges}
        return {
            "normalizer": {"type": "NFC"} if kind.applies_nfc else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "post_processor": self._post_processor(kind.adds_bos),
            "decoder": byte_level,
            "model": {"type": "BPE", **model},
        }

    def _merges_from_scores(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        """SentencePiece merges whichever neighbours make the piece with the highest score."""
        scores = self._for_each_token("scores", float, 0.0)
        pieces = [text for text, i in ids.items() if self._types[i] == TokenType.NORMAL]
        return [
            (piece[:cut], piece[cut:])
            for piece in sorted(pieces, key=lambda piece: -scores[ids[piece]])
            for cut in range(len(piece) - 1, 0, -1)
            if piece[:cut] in ids and piece[cut:] in ids
        ]

    def _sentencepiece(self) -> Values:
        # ERNIE's tokenizer adds neither a space nor BOS, and its files need not say so.
        is_ernie = self._architecture.startswith("ernie")
        ids, unknown = self._ids_by_text(), self._id("unknown")
        merges = self._merges(ids) if self._model == "gemma4" else self._merges_from_scores(ids)
        normalizers, pre_tokenizer = [_replace(" ", _SPACE)], None
        decoders = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        if self._flag("add_space_prefix", not is_ernie):
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
            # Where [INST] is a token, Mistral's template writes the space after it by itself.
            if self._is_control("[INST]"):
                options = {"replacement": _SPACE, "prepend_scheme": "first", "split": False}
                pre_tokenizer = {"type": "Metaspace", **options}
            else:
                normalizers.append({"type": "Prepend", "prepend": _SPACE})
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": pre_tokenizer,
            "post_processor": self._post_processor(not is_ernie),
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {
                "type": "BPE",
                "vocab": ids,
                "merges": merges,
                "unk_token": None if unknown is None else self._tokens[unknown],
                "fuse_unk": True,
                "byte_fallback": True,
            },
        }
