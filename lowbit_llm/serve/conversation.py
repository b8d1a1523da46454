"""From a request's messages to those that a chat template takes."""

import base64
from collections.abc import Iterator
from itertools import groupby
from typing import Any
from urllib.parse import unquote

from jinja2 import TemplateError

from ..chat.history import Content, Message, text_parts
from ..chat.pictures import MOST_PIXELS, read_picture
from ..chat.template import Template
from .fields import ApiError
from .protocol import ChatMessage, ChatRequest, ImagePart, TextPart

MOST_IMAGES = 32
# Pillow knows many more, and hands some of them to other programs.
_IMAGE_FORMATS = ["PNG", "JPEG", "WEBP", "GIF"]
_MARK = "Probe7system"


def _image_bytes(part: ImagePart) -> bytes:
    url = part.image_url if isinstance(part.image_url, str) else part.image_url.url
    head, _, data = url.partition(",")
    if not (head.lower().startswith("data:") and head.lower().endswith(";base64")):
        raise ValueError(
            "The server fetches no address and opens no file. Send the image itself, as "
            "data:image/png;base64,DATA."
        )
    try:
        return base64.b64decode(unquote(data) + "==")
    except ValueError:
        raise ValueError("It is not in base64.") from None


def _pictures(parts: list[ImagePart]) -> Iterator[Any]:
    if len(parts) > MOST_IMAGES:
        raise ApiError(400, f"A request may have {MOST_IMAGES} images at most.", "messages")
    pixels = 0
    for number, part in enumerate(parts, 1):
        try:
            picture = read_picture(_image_bytes(part), _IMAGE_FORMATS)
        except ValueError as error:
            message = f"Image {number}: {error} The server takes {', '.join(_IMAGE_FORMATS)}."
            raise ApiError(400, message, "messages") from None
        if (pixels := pixels + picture.width * picture.height) > MOST_PIXELS:
            message = f"A request's images may have {MOST_PIXELS:,} pixels together."
            raise ApiError(400, message, "messages")
        yield picture


def _message(given: ChatMessage, pictures: Iterator[Any]) -> Message:
    message = given.model_dump(exclude_none=True, exclude={"content", "prefix"})
    message["role"] = "system" if given.role == "developer" else given.role
    if isinstance(given.content, str):
        return message | {"content": given.content}
    parts = [
        {"type": "text", "text": part.text}
        if isinstance(part, TextPart)
        else {"type": "image", "image": next(pictures)}
        for part in given.content
    ]
    return message | {"content": _simplest(parts)}


def _simplest(parts: list[dict[str, Any]]) -> Content:
    is_text = all(part["type"] == "text" for part in parts)
    return "\n".join(part["text"] for part in parts) if is_text else parts


def messages_of(request: ChatRequest) -> list[Message]:
    """Templates have no place for an image in a tool's result, so a user shows it afterwards."""
    pictures, messages = _pictures(request.image_parts), []
    given = (_message(each, pictures) for each in request.messages)
    for is_result, run in groupby(given, lambda each: each["role"] == "tool"):
        images = []
        for message in run:
            if is_result and isinstance(parts := message["content"], list):
                images += [part for part in parts if part["type"] == "image"]
                message["content"] = _simplest([part for part in parts if part["type"] == "text"])
            messages.append(message)
        messages += [{"role": "user", "content": images}] if images else []
    return messages


def continued_text(request: ChatRequest, messages: list[Message]) -> str | None:
    """The start of the reply, if the request gives it as its last message."""
    continues = bool(request.continue_final_message or request.messages[-1].prefix)
    if request.add_generation_prompt is continues:
        problem = "add_generation_prompt must be false with continue_final_message, and else true."
        raise ApiError(400, problem, "add_generation_prompt")
    if not continues:
        return None
    last = messages[-1]
    is_text = isinstance(last["content"], str) and (
        last["content"] or "reasoning_content" not in last
    )
    if last["role"] != "assistant" or last.get("tool_calls") or not is_text:
        problem = "Only an assistant's message that ends in text can be continued."
        raise ApiError(400, problem, "continue_final_message")
    return str(last["content"])


def _joined(run: list[Message]) -> Message:
    contents = [each["content"] for each in run if each["content"]]
    if all(isinstance(each, str) for each in contents):
        return run[0] | {"content": "\n\n".join(contents)}
    lists = (text_parts(each) if isinstance(each, str) else each for each in contents)
    return run[0] | {"content": [part for parts in lists for part in parts]}


def shows_later_system(tokenizer: Any) -> bool:
    """Many templates refuse every system message but the first, or leave it out without a word."""
    template, first = Template(tokenizer, {}), {"role": "system", "content": "Hello"}
    later, user = first | {"content": _MARK}, first | {"role": "user"}
    try:
        orders = [first, later, user], [first, user, later]
        return all(_MARK in template.prompt(template.in_its_form(each)) for each in orders)
    except (TemplateError, TypeError, ValueError):
        return False


def with_one_system(messages: list[Message]) -> list[Message]:
    """Later ones become the user's. Moved to the front, they would spoil the cached prefix."""
    count = next((i for i, each in enumerate(messages) if each["role"] != "system"), len(messages))
    rest = [
        each | {"role": "user"} if each["role"] == "system" else each for each in messages[count:]
    ]
    return [_joined(messages[:count]), *rest] if count else rest


def in_turns(messages: list[Message], has_system: bool) -> list[Message]:
    """For templates that want users and assistants in turn. `has_system`: one may come first."""
    runs: list[list[Message]] = []
    for index, message in enumerate(messages):
        if message["role"] == "system" and (index or not has_system):
            message = message | {"role": "user"}
        before = runs[-1][0] if runs else {"role": None}
        is_plain = not (message.get("tool_calls") or before.get("tool_calls"))
        is_same = before["role"] == message["role"] != "tool" and is_plain
        if is_same or (before["role"], message["role"]) == ("tool", "user"):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_joined(run) if len(run) > 1 else run[0] for run in runs]
