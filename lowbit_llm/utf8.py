"""Text that a user has typed, piped or saved."""

import re


def require_utf8(text: str, source: str) -> str:
    """Returns text that was decoded with surrogateescape, if all its bytes were UTF-8."""
    if wrong := re.search("[\0\udc80-\udcff]", text):
        number = text.count("\n", 0, wrong.start()) + 1
        problem = "not UTF-8 text: it has a zero byte" if wrong[0] == "\0" else "not UTF-8"
        raise ValueError(f"{source}, line {number}, is {problem}. Save or convert it as UTF-8.")
    return text
