"""Incremental detokenisation, with stop strings."""

import itertools
from collections.abc import Callable, Mapping, Sequence

_REPLACEMENT = "\ufffd"
# This many prompt tokens are enough for the next word to keep its leading space.
_CONTEXT_TOKENS = 4
_MAX_PARTIAL_BYTES = 3


class IncrementalDetokenizer:
    """Releases text once it is certain: never half a character, nor the start of a stop string."""

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        stop: Sequence[str],
        context: Sequence[int] = (),
        stop_specials: Mapping[int, str] | None = None,
    ) -> None:
        """`context` holds the prompt's tokens, if the output continues its text. `stop_specials`
        maps the special tokens that occur in a stop string to their text, which `decode` skips."""
        self._decode, self._stop, self._stop_specials = decode, stop, stop_specials or {}
        # `_partial` holds the last prompt tokens while they may be the start of a character.
        prefix, self._partial = self._split_at_last_character(context)
        # A token can decode differently at the start of a text, so it is decoded in a window after
        # `_prefix_tokens` earlier ones. The first `_read_chars` characters are not new.
        self._window, self._prefix_tokens = prefix + self._partial, len(prefix)
        self._read_chars = len(decode(prefix))
        self._held = ""
        # Whether each held-back character is output. A special token's characters are not.
        self._shown: list[bool] = []
        self.stopped = False

    def _split_at_last_character(self, context: Sequence[int]) -> tuple[list[int], list[int]]:
        """The last few tokens that decode to whole characters, and the tokens after them."""
        for end in range(len(context), max(len(context) - _MAX_PARTIAL_BYTES - 1, 0), -1):
            for start in range(max(end - _CONTEXT_TOKENS, 0), end):
                if _REPLACEMENT not in self._decode(context[start:end]):
                    return list(context[start:end]), list(context[end:])
        return [], list(context[-_CONTEXT_TOKENS:])

    def _resolve_partial(self, *, at_end: bool) -> None:
        """Keeps the prompt's partial character if the output completes it, and drops it if not."""
        if not self._partial:
            return
        prefix = self._window[: self._prefix_tokens]
        output, read = self._window[len(prefix) + len(self._partial) :], len(self._decode(prefix))
        # A literal U+FFFD looks like a partial character, so the real one may start at any token.
        for start in range(len(self._partial)):
            prompt = prefix + self._partial[start:]
            before, after = self._decode(prompt), self._decode(prompt + output)
            whole = max(read, len(before.rstrip(_REPLACEMENT)))
            new = after[whole:].lstrip(_REPLACEMENT)
            if new and (skipped := len(after) - len(new)) < max(len(before), whole + 1):
                self._window, self._read_chars, self._partial = prompt + output, skipped, []
                return
        if at_end or self._decode(prefix + output)[read:].strip(_REPLACEMENT):
            self._window, self._read_chars, self._partial = prefix + output, read, []

    def push_special(self, token_id: int) -> str:
        """Takes a token that adds no text to the output, but may be part of a stop string."""
        text = self._stop_specials.get(token_id)
        return self._release(text, shown=False) if text else ""

    def push(self, token_id: int) -> str:
        if token_id in self._stop_specials:
            return self.push_special(token_id)
        self._window.append(token_id)
        self._resolve_partial(at_end=False)
        text = "" if self._partial else self._decode(self._window)[self._read_chars :]
        if not text:
            return ""
        if text.endswith(_REPLACEMENT):
            # A token can hold whole characters, even a stop string, before a partial character.
            whole = text.rstrip(_REPLACEMENT)
            self._read_chars += len(whole)
            return self._release(whole)
        # SentencePiece can drop every space that starts a text, so a lone space is no context.
        if self._decode(self._window[self._prefix_tokens :]):
            del self._window[: self._prefix_tokens]
        self._prefix_tokens, self._read_chars = len(self._window), len(self._decode(self._window))
        return self._release(text)

    def finish(self) -> str:
        """Returns the text that was still held back."""
        if self.stopped:
            return ""
        self._resolve_partial(at_end=True)
        text = self._release(self._decode(self._window)[self._read_chars :])
        return text if self.stopped else text + self._take(len(self._held))

    def _release(self, text: str, *, shown: bool = True) -> str:
        if not self._stop:
            return text
        self._shown += [shown] * len(text)
        self._held = text = self._held + text
        if found := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return self._take(min(found))
        could_stop = (
            at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stop)
        )
        return self._take(next(could_stop, len(text)))

    def _take(self, count: int) -> str:
        text = "".join(itertools.compress(self._held[:count], self._shown))
        self._held, self._shown = self._held[count:], self._shown[count:]
        return text
