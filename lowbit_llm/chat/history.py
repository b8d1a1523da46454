"""Histories as users pass them: (question, reply) pairs, or messages."""

import copy
from collections.abc import Mapping
from typing import Any

Message = dict[str, Any]


def is_pairs(history: Any) -> bool:
    """An empty history counts as pairs."""
    return not history or not isinstance(history[0], Mapping)


def _entry_problem(entry: Any, pairs: bool) -> str | None:
    if pairs:
        is_pair = isinstance(entry, tuple | list) and len(entry) == 2
        if is_pair and all(isinstance(text, str) for text in entry):
            return None
        return "is not a (question, reply) pair of strings"
    if not isinstance(entry, Mapping):
        return "is not a message, as the entries before it are"
    if not isinstance(entry.get("role"), str):
        return 'has no "role"'
    if not isinstance(entry.get("content"), str | list) and not entry.get("tool_calls"):
        return 'has no text as its "content"'
    return None


def to_messages(history: Any) -> list[Message]:
    """A checked copy: the caller's history is never changed."""
    if history is None:
        return []
    if not isinstance(history, list | tuple):
        raise TypeError(f"history must be a list, not {type(history).__name__}.")
    pairs = is_pairs(history)
    for index, entry in enumerate(history):
        if problem := _entry_problem(entry, pairs):
            raise ValueError(
                f"history[{index}] {problem}: {entry!r:.200}. Use either (question, reply) pairs "
                'or messages such as {"role": "user", "content": "Hello"}.'
            )
    if not pairs:
        return [copy.deepcopy(dict(entry)) for entry in history]
    return [
        {"role": role, "content": text}
        for entry in history
        for role, text in zip(("user", "assistant"), entry, strict=True)
    ]


def new_message(query: Any, role: str) -> Message:
    if not isinstance(query, str):
        raise TypeError(f"The question must be a string, not {type(query).__name__}.")
    try:
        query.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"The question is not valid Unicode at character {error.start}.") from None
    return {"role": role, "content": query}
