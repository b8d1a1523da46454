"""Histories as users pass them: (question, reply) pairs, or messages."""

import copy
import os
from collections.abc import Iterator, Mapping
from typing import Any

from PIL import Image

Message = dict[str, Any]
# A text, or parts such as {"type": "text", "text": "Hello"} and {"type": "image", "path": "a.png"}.
Content = str | list[dict[str, Any]]

_TOOL_ROLES = ("tool", "ipython", "observation", "function")
_MEDIA_KEYS = [
    medium + ending for medium in ("image", "audio", "video") for ending in ("", "s", "_url")
]
_IMAGE_TYPES = ("image", "image_url")
_IMAGE_SOURCES = ("image", "url", "path", "base64", "image_url")
_LONGEST_NAME = 300
TEXT_ONLY = "Images need a Chat with a vision model and its processor."


def is_pairs(history: Any) -> bool:
    """An empty history counts as pairs."""
    return not history or not isinstance(history[0], Mapping)


def _entry_problem(entry: Any, pairs: bool) -> str | None:
    if pairs:
        is_pair = isinstance(entry, tuple | list) and len(entry) == 2
        if is_pair and isinstance(entry[0], str | list) and isinstance(entry[1], str):
            return None
        return "is not a (question, reply) pair of strings"
    if not isinstance(entry, Mapping):
        return "is not a message, as the entries before it are"
    if not isinstance(entry.get("role"), str):
        return 'has no "role"'
    if not isinstance(entry.get("content"), str | list) and not entry.get("tool_calls"):
        return 'has no text as its "content"'
    return None


def _copied(message: Mapping[str, Any]) -> Message:
    """PIL images are shared. Copying one would decode it before its size is checked."""
    content = message.get("content")
    parts = content if isinstance(content, list) else ()
    values = [v for part in parts for v in (part.values() if isinstance(part, Mapping) else [part])]
    shared = {id(value): value for value in values if isinstance(value, Image.Image)}
    return copy.deepcopy(dict(message), shared)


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
        return list(map(_copied, history))
    return [
        _copied({"role": role, "content": text})
        for entry in history
        for role, text in zip(("user", "assistant"), entry, strict=True)
    ]


def new_message(query: Any, role: str) -> Message:
    if not isinstance(query, str | list):
        raise TypeError(
            f"The question must be a string or a list of parts, not {type(query).__name__}."
        )
    if query == []:
        raise ValueError("The question is a list without parts. Ask something.")
    message = _copied({"role": role, "content": query})
    try:
        str(with_plain_text(message)["content"]).encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"The question is not valid Unicode at character {error.start}.") from None
    return message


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


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _IMAGE_TYPES


def image_parts(messages: list[Message]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each with the index of its message."""
    for index, message in enumerate(messages):
        if _has_parts(message):
            yield from ((index, part) for part in message["content"] if _is_image(part))


def image_sources(part: Mapping[str, Any]) -> dict[str, Any]:
    """By the part's key. OpenAI's shape has the URL one level down."""
    sources = {key: part[key] for key in _IMAGE_SOURCES if part.get(key) is not None}
    if isinstance(sources.get("image_url"), Mapping):
        sources["image_url"] = sources["image_url"].get("url")
    return sources


def image_name(source: Any) -> str:
    """What messages call it."""
    source = getattr(source, "filename", None) or source
    if isinstance(source, Image.Image):
        return f"<PIL image of {source.width} x {source.height}>"
    if not isinstance(source, str | os.PathLike):
        return f"<{type(source).__name__}>"
    text = os.fsdecode(source)
    return text if len(text) <= _LONGEST_NAME else f"{text[:60]}..."


def _non_text(part: Any) -> str | None:
    if not isinstance(part, Mapping):
        return f"a {type(part).__name__} in place of a part"
    kind = _media_in(part) if part.get("type") in (None, "text") else part["type"]
    if kind is not None:
        sources = list(image_sources(part).values()) if _is_image(part) else []
        return f"a part of type {kind!r:.50}" + (f" ({image_name(sources[0])})" if sources else "")
    if part.get("type") is None or not isinstance(part.get("text"), str):
        return 'a part without its "type" or "text"'
    return None


def require_known_parts(messages: list[Message], why_no_images: str | None) -> None:
    """A tokenizer would put a placeholder for any other, or nothing, and the model would guess."""
    known = 'only text: a string, or parts such as {"type": "text", "text": "Hello"}.'
    if why_no_images is None:
        known = (
            'only text and images: a string, or parts such as {"type": "text", "text": "Hello"} '
            'and {"type": "image", "image": image}.'
        )
    for index, message in enumerate(messages):
        parts = message["content"] if _has_parts(message) else ()
        problems = (_non_text(part) for part in parts if why_no_images or not _is_image(part))
        key = _media_in(message)
        if problem := f'"{key}"' if key else next(filter(None, problems), None):
            remedy = why_no_images or "For audio and video, use the processor and model.generate."
            raise ValueError(
                f"history[{index}] has {problem}, and this chat takes {known} {remedy}"
            )


def require_text(messages: list[Message]) -> None:
    require_known_parts(messages, TEXT_ONLY)
