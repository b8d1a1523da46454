"""What the terminal needs of a model, whether that runs here or on a server."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

Message = dict[str, Any]
Content = str | list[dict[str, Any]]
Options = dict[str, Any]  # those of `generate`, and of the chat template
# Takes a piece of the reply, and whether it is reasoning.
Show = Callable[[str, bool], None]

_MOST_BYTES = 256 << 20


class Conversation(Protocol):
    history: list[Message]

    def reply(self, question: Content, show: Show, separates_reasoning: bool) -> None:
        """Adds the question and as much of the reply as there was to the history."""

    def summary(self) -> str | None:
        """Of the last reply, if it has begun: its tokens and its speed."""

    def continue_text(self, text: str, show: Show) -> None: ...

    def set_options(self, options: Options) -> None:
        """None takes one back."""

    def image_part(self, source: str) -> dict[str, Any]: ...

    def save(self, path: Path) -> None: ...

    def load_chat(self, path: Path) -> None: ...

    def load_model(self, name: str) -> None: ...


def open_conversation(arguments: argparse.Namespace) -> Conversation:
    conversation: Conversation
    if arguments.url:
        from .remote import Remote

        conversation = Remote(arguments)
    else:
        from .local import Local

        conversation = Local(arguments)
    if arguments.system is not None:
        conversation.history = [{"role": "system", "content": arguments.system}]
    return conversation


def sampling_options(arguments: argparse.Namespace) -> Options:
    options = {name: vars(arguments)[name] for name in ("max_new_tokens", "temperature", "top_p")}
    if arguments.temperature == 0:
        if arguments.top_p is not None:
            raise ValueError("--top-p needs sampling, which --temperature 0 turns off.")
        options |= {"do_sample": False, "temperature": None}
    elif arguments.temperature is not None or arguments.top_p is not None:
        options["do_sample"] = True
    return {name: value for name, value in options.items() if value is not None}


def text_of(content: Content | None) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    return " ".join(part.get("text", "<image>") for part in content)


def read_messages(path: Path) -> list[Message] | None:
    """Those of a JSON file that a client has saved. None if it is a file of another kind."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no saved chat at {path}.")
    with path.open("rb") as file:
        if b"\0" in file.read(8) or path.stat().st_size > _MOST_BYTES:
            return None
    try:
        messages = json.loads(path.read_bytes())["messages"]
        if all(
            isinstance(each["role"], str) and text_of(each["content"]) is not None
            for each in messages
        ):
            return list(messages)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        pass
    raise ValueError(f"{path} is damaged or is not a saved chat. Load another copy of it.")
