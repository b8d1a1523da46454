"""The text of a growing list of tokens, at a cost per token that does not grow."""

import os
from bisect import bisect_right
from collections.abc import Callable, Sequence

_REPLACEMENT = "\ufffd"  # what the first bytes of a character decode to
_CONTEXT_TOKENS = 16
# After so many tokens without the end of a character, the bytes are taken to be undecodable.
_MOST_UNSETTLED_TOKENS = 48


def shared_length(old: str, new: str) -> int:
    """Of the prefix that both have. Texts mostly just grow, which is seen at once."""
    return len(old) if new.startswith(old) else len(os.path.commonprefix([old, new]))


class _WindowDecoder:
    """How a token prints depends on its neighbours, so it is decoded in a window of recent tokens.

    What changes at the end of the window's text changes at the end of the whole text too.
    """

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self._decode = decode
        self.text = ""  # without the replacement characters at its end, which are only counted
        self._replacements = 0
        self._settled: list[int] = []  # the window's older part
        self._unsettled: list[int] = []
        self._window_text = ""
        # Decoders strip the start of a text, so a blank window is led by earlier tokens that print.
        self._lead: list[int] = []
        self._lead_prints = False

    def push(self, token: int) -> int:
        """Returns how many characters of `text` stayed as they were."""
        self._unsettled.append(token)
        recent, kept = self._decode(self._settled + self._unsettled), len(self.text)
        is_whole = not recent.endswith(_REPLACEMENT)
        # Some decoders blank a whole run of bytes while its last character is incomplete.
        if is_whole or recent.startswith(self._window_text.rstrip(_REPLACEMENT)):
            kept = self._follow(recent)
        if len(self._unsettled) >= (_CONTEXT_TOKENS if is_whole else _MOST_UNSETTLED_TOKENS):
            self._move_window()
        return kept

    def _follow(self, recent: str) -> int:
        same = shared_length(self._window_text, recent)
        self._replacements -= len(self._window_text) - same
        if self._replacements < 0:
            self.text, self._replacements = self.text[: self._replacements], 0
        kept, added, self._window_text = len(self.text), recent[same:], recent
        if whole := added.rstrip(_REPLACEMENT):
            self.text += _REPLACEMENT * self._replacements + whole
            self._replacements = 0
        self._replacements += len(added) - len(whole)
        return kept

    def _move_window(self) -> None:
        newest, self._unsettled = self._unsettled, []
        text = self._decode(newest)
        if text.strip() or not self._lead_prints:
            self._settled, self._lead, self._lead_prints = newest, newest, bool(text)
        else:
            self._settled = self._lead + newest
            text = self._decode(self._settled)
        self._window_text = text
        self._replacements = max(self._replacements, len(text) - len(text.rstrip(_REPLACEMENT)))


class TextStream:
    """Never shows part of a character, or of a stop string or a held-back one."""

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        stop_strings: Sequence[str] = (),
        held_back: Sequence[str] = (),
    ) -> None:
        self._decode, self._decoder = decode, _WindowDecoder(decode)
        self._stop_strings = set(stop_strings)
        self._stop_lengths = sorted(set(map(len, stop_strings)))
        self._watched = sorted({*stop_strings, *held_back})
        self._longest = max(map(len, self._watched), default=0)
        self._ids: list[int] = []
        self._held_from = 0  # where the longest ending starts that may grow into a watched string
        self.has_stopped = False

    def push(self, token: int) -> None:
        self._ids.append(token)
        before, kept = len(self._decoder.text), self._decoder.push(token)
        text = self._decoder.text
        start = self._held_from if kept == before else max(0, kept - self._longest)
        lengths = self._stop_lengths[: bisect_right(self._stop_lengths, len(text) - start)]
        self.has_stopped |= any(
            text[end - length : end] in self._stop_strings
            for length in lengths
            for end in range(max(kept + 1, start + length), len(text) + 1)
        )
        start = max(start, len(text) - self._longest)
        while start < len(text) and not self._may_grow(text[start:]):
            start += 1
        self._held_from = start

    def _may_grow(self, ending: str) -> bool:
        """In sorted order, the strings that go on from `ending` come right after it."""
        following = bisect_right(self._watched, ending)
        return following < len(self._watched) and self._watched[following].startswith(ending)

    def visible(self) -> str:
        return self._decoder.text[: self._held_from]

    def final(self) -> str:
        """One-shot decoding, up to a stop string or a character that was cut short."""
        text = self._decode(self._ids).rstrip(_REPLACEMENT)
        text = self._decoder.text if self._decoder.text.startswith(text) else text
        starts = [text.find(string) for string in self._stop_strings]
        return text[: min((start for start in starts if start >= 0), default=len(text))]
