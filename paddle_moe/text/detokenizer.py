"""Text from tokens as they arrive."""

import itertools
from collections.abc import Callable, Mapping, Sequence

_REPLACEMENT = "\ufffd"
# Enough of the prompt for a tokenizer to see that the next word needs its leading space.
_CONTEXT_TOKENS = 4
_MOST_BYTES_OF_A_PART = 3


class IncrementalDetokenizer:
    """Releases text once it is certain: never half a character, nor the start of a stop string."""

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        stop: Sequence[str],
        context: Sequence[int] = (),
        stop_specials: Mapping[int, str] | None = None,
    ) -> None:
        """`context` is the text's preceding tokens, if it continues them. `stop_specials` are the
        tokens that `decode` skips and a stop string spells out."""
        self._decode, self._stop, self._stop_specials = decode, stop, stop_specials or {}
        # Tokens can decode differently at the start of a text, so each is decoded behind those that
        # came just before it, whose `_known` characters are then cut off.
        whole, part = self._split_at_last_character(context)
        self._window, self._settled = whole + part, len(whole)
        self._known = max(len(decode(whole)), len(decode(self._window).rstrip(_REPLACEMENT)))
        # Where the window holds the start of a character that the context left unfinished.
        self._unfinished = slice(len(whole), len(self._window)) if part else None
        self._held = ""
        # For each held character, whether it belongs to the answer. A special token's do not.
        self._shown: list[bool] = []
        self.stopped = False

    def _split_at_last_character(self, context: Sequence[int]) -> tuple[list[int], list[int]]:
        """Some last tokens that are whole characters, and those that follow them."""
        for end in range(len(context), max(len(context) - _MOST_BYTES_OF_A_PART - 1, 0), -1):
            for start in range(max(end - _CONTEXT_TOKENS, 0), end):
                if _REPLACEMENT not in self._decode(context[start:end]):
                    return list(context[start:end]), list(context[end:])
        return [], list(context[-_CONTEXT_TOKENS:])

    def _resolve_unfinished(self, *, at_end: bool) -> None:
        """Forgets the context's part of a character if the answer does not complete it."""
        if (part := self._unfinished) is None:
            return
        if self._decode(self._window)[self._known :][:1] not in ("", _REPLACEMENT):
            self._unfinished = None
            return
        whole, answer = self._window[: part.start], self._window[part.stop :]
        known = len(self._decode(whole))
        if at_end or self._decode(whole + answer)[known:].strip(_REPLACEMENT):
            self._window, self._settled, self._known = whole + answer, len(whole), known
            self._unfinished = None

    def push_special(self, token_id: int) -> str:
        """For a token that adds no text to the answer, but may be part of a stop string."""
        text = self._stop_specials.get(token_id)
        return self._release(text, shown=False) if text else ""

    def push(self, token_id: int) -> str:
        if token_id in self._stop_specials:
            return self.push_special(token_id)
        self._window.append(token_id)
        self._resolve_unfinished(at_end=False)
        text = "" if self._unfinished else self._decode(self._window)[self._known :]
        if not text:
            return ""
        if text.endswith(_REPLACEMENT):
            # A token can hold whole characters before the part of one, and a stop string with them.
            whole = text.rstrip(_REPLACEMENT)
            self._known += len(whole)
            return self._release(whole)
        # SentencePiece can drop every space that starts a text, so a lone space is no context.
        if self._decode(self._window[self._settled :]):
            del self._window[: self._settled]
        self._settled, self._known = len(self._window), len(self._decode(self._window))
        return self._release(text)

    def finish(self) -> str:
        """Whatever was still held back."""
        if self.stopped:
            return ""
        self._resolve_unfinished(at_end=True)
        text = self._release(self._decode(self._window)[self._known :])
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
