"""Text from tokens as they arrive."""

from collections.abc import Callable, Sequence

_REPLACEMENT = "\ufffd"
# Enough of the prompt for a tokenizer to see that the next word needs its leading space.
_CONTEXT_TOKENS = 4


class TextStream:
    """Releases text once it is certain: never half a character, nor the start of a stop string."""

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        stop: Sequence[str],
        context: Sequence[int] = (),
    ) -> None:
        """`context` is the text's preceding tokens, if it continues them."""
        self._decode, self._stop = decode, stop
        # Tokens can decode differently at the start of a text, so each is decoded behind those that
        # came just before it, whose `_known` characters are then cut off.
        self._window = list(context[-_CONTEXT_TOKENS:])
        while _REPLACEMENT in decode(self._window):
            del self._window[0]
        self._settled, self._known = len(self._window), len(decode(self._window))
        self._held = ""
        self.stopped = False

    def push(self, token_id: int) -> str:
        self._window.append(token_id)
        text = self._decode(self._window)[self._known :]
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
        text = self._release(self._decode(self._window)[self._known :])
        return text + self._held

    def _release(self, text: str) -> str:
        text = self._held + text
        self._held = ""
        found = [at for stop in self._stop if (at := text.find(stop)) >= 0]
        if found:
            self.stopped = True
            return text[: min(found)]
        starts = range(len(text)) if self._stop else ()
        cut = next(
            (at for at in starts if any(stop.startswith(text[at:]) for stop in self._stop)),
            len(text),
        )
        self._held = text[cut:]
        return text[:cut]
