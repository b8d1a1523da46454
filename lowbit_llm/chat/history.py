"""Histories as users pass them: (question, reply) pairs, or messages."""

import copy
from collections.abc import Mapping
from typing import Any

Message = dict[str, Any]

_TOOL_ROLES = ("tool", "ipython", "observation", "function")
_MEDIA_KEYS = [
    medium + ending for medium in ("image", "audio", "video") for ending in ("", "s", "_url")
]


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


def text_parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _has_parts(message: Message) -> bool:
    """A tool's result may be any JSON list, which is not a list of parts."""
    content = message.get("content")
    if not isinstance(content, list):
        return False
    is_typed = any(isinstance(part, Mapping) and "type" in part for part in content)
    return is_typed or message["role"] not in _TOOL_ROLES


def with_parts(message: Message) -> Message:
    content = message.get("content")
    return message | {"content": text_parts(content)} if isinstance(content, str) else message


def with_plain_text(message: Message) -> Message:
    if not _has_parts(message):
        return message
    texts = (
        part.get("text", "") if isinstance(part, Mapping) else part for part in message["content"]
    )
    return message | {"content": "\n".join(map(str, texts))}


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | tuple | dict) and not value)


def _media_in(fields: Mapping[str, Any]) -> str | None:
    return next((key for key in _MEDIA_KEYS if not is_empty(fields.get(key))), None)


def _non_text(part: Any) -> str | None:
    if not isinstance(part, Mapping):
        return f"a {type(part).__name__} in place of a part"
    kind = _media_in(part) if part.get("type") in (None, "text") else part["type"]
    if kind is not None:
        return f"a part of type {kind!r:.50}"
    if part.get("type") is None or not isinstance(part.get("text"), str):
        return 'a part without its "type" or "text"'
    return None


def require_text(messages: list[Message]) -> None:
    """A tokenizer would put a placeholder for an image, or nothing, and the model would guess."""
    for index, message in enumerate(messages):
        problems = map(_non_text, message["content"] if _has_parts(message) else ())
        key = _media_in(message)
        if problem := f'"{key}"' if key else next(filter(None, problems), None):
            raise ValueError(
                f"history[{index}] has {problem}, and a chat takes only text: a string, or parts "
                'such as {"type": "text", "text": "Hello"}. For images, audio and video, use the '
                "model's processor and model.generate."
            )
