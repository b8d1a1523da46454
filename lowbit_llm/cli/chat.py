"""Chat in the terminal."""

import argparse
import importlib
import sys
from contextlib import suppress
from pathlib import Path

from ..chat.conversation import Chat
from ..quantize.texts import require_utf8
from . import loading
from .terminal import note, show_progress, write

_HELP = "/retry, /undo, /clear, /save FILE, /quit; Ctrl-C stops a reply; // sends a leading /"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_model_arguments(parser)
    loading.add_sampling_arguments(parser)
    loading.add_running_arguments(parser)
    parser.add_argument("--resume", metavar="FILE", help="go on with a chat saved by /save")
    parser.add_argument(
        "--drop-old-turns", action="store_true", help="when the window is full, instead of an error"
    )


def _answer(chat: Chat, question: str) -> None:
    turns = len(chat.stats)
    with suppress(KeyboardInterrupt):
        for piece in chat.stream(question, on_progress=show_progress):
            write(piece)
    print(flush=True)
    if len(chat.stats) > turns:
        note(chat.stats[-1])


def _obey(chat: Chat, line: str) -> None:
    command, _, argument = line.partition(" ")
    if not line.startswith("/") or line.startswith("//"):
        _answer(chat, line.removeprefix("/"))
    elif line == "/retry":
        before, question = chat.history, chat.undo()
        undone = chat.history
        try:
            _answer(chat, question)
        finally:
            if chat.history is undone:  # stopped before any text
                chat.history = before
    elif line == "/undo":
        note(f"removed: {chat.undo()}")
    elif line == "/clear":
        chat.history = [message for message in chat.history if message["role"] == "system"]
        note("cleared")
    elif command == "/save" and argument.strip():
        path = Path(argument.strip()).expanduser()
        chat.save(path)
        note(f"saved to {path}")
    else:
        note(_HELP)


def run(arguments: argparse.Namespace) -> None:
    if arguments.resume and arguments.system is not None:
        raise ValueError("A resumed chat keeps its own system message. Remove --system.")
    model, tokenizer = loading.load_generator(arguments)
    if not tokenizer.chat_template:
        raise ValueError(f"{arguments.model} has no chat template. Use `lowbit-llm generate`.")
    options = loading.sampling_options(arguments) | loading.drafting_options(arguments, tokenizer)
    if arguments.drop_old_turns:
        options["when_full"] = "drop"
    if arguments.resume:
        chat = Chat.load(arguments.resume, model, tokenizer, **options)
    else:
        chat = Chat(model, tokenizer, system=arguments.system, **options)
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            importlib.import_module("readline")  # line editing that knows wide characters
        note(_HELP)
    while True:
        try:
            line = input("> " if interactive else "").strip()
            if line in ("/quit", "/exit"):
                return
            if line:
                _obey(chat, require_utf8(line, "The message"))
        except EOFError:
            return
        except KeyboardInterrupt:
            print()
            note("/quit or Ctrl-D leaves")
        except BrokenPipeError:
            raise
        except (ValueError, OSError) as error:
            note(f"error: {error}")
