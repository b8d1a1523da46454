"""Keeps a marker that is a token apart from text that only spells it.

In marked text, each such token is one character of a private-use plane. A form is marked in the
same way, so it matches the token and never its spelling.
"""

import re
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import groupby
from typing import Any

_FIRST_MARK = 0x10FE00


class Markers:
    def __init__(
        self, tokenizer: Any, forms: Iterable[str], decode: Callable[[list[int]], str]
    ) -> None:
        """`decode` is for the tokens between markers."""
        known = "\0".join(forms)
        added = tokenizer.added_tokens_decoder
        tokens = {
            number: token
            for number, token in added.items()
            if token.content in known and re.search(r"[^\w\s]", token.content) and token.content[2:]
        }
        self.marks = {number: chr(_FIRST_MARK + index) for index, number in enumerate(tokens)}
        self.ids = {mark: number for number, mark in self.marks.items()}
        self.special = {self.marks[number] for number in tokens if tokens[number].special}
        self._spellings = {ord(mark): tokens[number].content for mark, number in self.ids.items()}
        self._by_spelling = {text: chr(code) for code, text in self._spellings.items()}
        longest_first = sorted(self._by_spelling, key=len, reverse=True)
        self._spelled = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._reserved = [*longest_first, *(t.content for t in added.values() if t.special)]
        self._decode = decode
        # Some tokenizers drop a text's first space, which the text after a marker needs.
        self._lead = tokenizer.encode("a", add_special_tokens=False)
        self._lead_length = len(decode(self._lead))

    @cached_property
    def reserved(self) -> re.Pattern[str]:
        """Finds the names of markers and of special tokens."""
        return re.compile("|".join(map(re.escape, filter(None, self._reserved))) or "(?!)")

    def marked(self, text: str) -> str:
        return self._spelled.sub(lambda found: self._by_spelling[found[0]], text)

    def spelled(self, marked: str) -> str:
        return marked.translate(self._spellings)

    def shown(self, marked: str) -> str:
        """Without special tokens, as a tokenizer decodes a reply."""
        return self.spelled(marked.translate(dict.fromkeys(map(ord, self.special))))

    def runs(self, marked: str) -> list[int | str]:
        """The markers' ids, and the texts between them."""
        runs: list[int | str] = []
        for are_marks, group in groupby(marked, self.ids.__contains__):
            run = "".join(group)
            runs += map(self.ids.__getitem__, run) if are_marks else [run]
        return runs

    def decode(self, ids: list[int]) -> str:
        text = ""
        for are_markers, run in groupby(ids, self.marks.__contains__):
            if are_markers:
                text += "".join(map(self.marks.__getitem__, run))
                continue
            lead, skipped = (self._lead, self._lead_length) if text else ([], 0)
            plain = self._decode([*lead, *run])[skipped:]
            text += plain.translate(dict.fromkeys(self._spellings, "\ufffd"))
        return text
