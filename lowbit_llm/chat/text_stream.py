"""The text of a growing list of tokens, at a cost per token that does not grow."""

from collections.abc import Callable, Sequence

_REPLACEMENT = "\ufffd"  # what the first bytes of a character decode to
_CONTEXT_TOKENS = 16


class TextStream:
    """Never shows part of a character, or of a stop string or a held-back one.

    How a token prints depends on its neighbours, so new tokens are decoded together with some that
    are already settled, whose text is then cut off.
    """

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        stop_strings: Sequence[str] = (),
        held_back: Sequence[str] = (),
    ) -> None:
        self._decode, self._stop_strings = decode, stop_strings
        self._unfinished = [
            string[:length]
            for string in (*stop_strings, *held_back)
            for length in range(1, len(string))
        ]
        self._ids: list[int] = []
        self._text = ""
        self._settled_text, self._settled_tokens = "", 0
        self._context_text, self._context_start = "", 0

    def push(self, token: int) -> None:
        self._ids.append(token)
        recent = self._decode(self._ids[self._context_start :])
        if recent.startswith(self._context_text):
            text = self._settled_text + recent[len(self._context_text) :]
        else:
            text = self._decode(self._ids)
        whole = text.rstrip(_REPLACEMENT)
        # Some decoders blank a whole run of bytes while its last character is incomplete.
        if not self._text.startswith(whole):
            self._text = whole
        if whole == text and len(self._ids) - self._settled_tokens >= _CONTEXT_TOKENS:
            context = self._decode(self._ids[self._settled_tokens :])
            if context.strip():
                self._context_text, self._context_start = context, self._settled_tokens
                self._settled_text, self._settled_tokens = text, len(self._ids)

    def _before_stop(self, text: str) -> str:
        starts = [text.find(string) for string in self._stop_strings]
        return text[: min((start for start in starts if start >= 0), default=len(text))]

    @property
    def has_stopped(self) -> bool:
        return any(string in self._text for string in self._stop_strings)

    def visible(self) -> str:
        held = max((len(part) for part in self._unfinished if self._text.endswith(part)), default=0)
        return self._text[: len(self._text) - held]

    def final(self) -> str:
        """One-shot decoding, up to a stop string or a character that was cut short."""
        text = self._decode(self._ids).rstrip(_REPLACEMENT)
        return self._before_stop(self._text if self._text.startswith(text) else text)
