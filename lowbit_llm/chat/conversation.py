"""Chat: a conversation that holds its own history and cache."""

import os
from bisect import bisect_left
from collections.abc import Iterator
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

from ..replies.options import split_options, token_limit, with_defaults
from ..replies.prefix_cache import ChatCache
from ..replies.text_stream import shared_length
from ..replies.token_stream import PrefillProgress
from ..syntax.tool import format_as_json, tool_as_json
from .history import Content, Message, image_parts, new_message, to_messages, with_plain_text
from .image_dialect import dialect_with_images
from .notebook import NotebookView, ShownText, Stopped, conversation_as_html, in_notebook
from .reply_plan import ReplyPlan, take_plan_options
from .storage import load_chat, save_chat
from .turn import Reply, Turn, TurnStats


def _turn_starts(messages: list[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message["role"] == "user"]


def _text_of(reply: Reply) -> str:
    if isinstance(reply.response, str):
        return reply.response
    return "{metadata}\n{content}".format(**reply.messages[-1])


class Chat:
    """A conversation with a model.

    Args:
        model: A decoder-only transformers model.
        tokenizer: Its tokenizer or, for images, its processor.
        system: A system message.
        history: Earlier (question, reply) pairs or messages.
        when_full: "error", or "drop" to forget the oldest turns but keep the system message.
        **options: Defaults for each turn: options of `generate`, chat template variables, and
            `tools`, `tool_choice`, `parallel_tool_calls`, `response_format`, `stop`, `seed` and
            `separate_reasoning`.

    Attributes:
        history: The messages. They may be edited freely between turns.
        stats: Token counts and speed of each turn that was started.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        system: str | None = None,
        history: Any = None,
        when_full: Literal["error", "drop"] = "error",
        **options: Any,
    ) -> None:
        if when_full not in ("error", "drop"):
            raise ValueError(f'when_full must be "error" or "drop", not {when_full!r}.')
        self.history = to_messages(history)
        if system is not None:
            self.history.insert(0, new_message(system, "system"))
        self.stats: list[TurnStats] = []
        self._model, self._dialect = model, dialect_with_images(model, tokenizer)
        self._when_full, self._options = when_full, options
        self._cache: ChatCache | None = None
        self._running: Turn | None = None

    def send(self, text: Content, *, role: str = "user", **options: Any) -> str:
        """Returns the reply; in Jupyter it also shows it as it grows.

        `text` may be a list of parts, such as {"type": "image", "path": "cat.png"} and
        {"type": "text", "text": "What is this?"}.

        Takes the options of `stream`. After an interrupt, the history has as much of the reply as
        there was, and without any it does not have the question either.
        """
        return self._collect([*to_messages(self.history), new_message(text, role)], options)

    def stream(self, text: Content, *, role: str = "user", **options: Any) -> Iterator[str]:
        """Yields the reply piece by piece.

        `options` override the chat's own for this turn. `on_progress` is called with the prompt's
        `total`, `cached` and `processed` tokens as it is read. `on_delta` is called with each new
        part of the reply, such as {"reasoning_content": "Let me"}.
        """
        shown = ""
        for reply in self._run([*to_messages(self.history), new_message(text, role)], options):
            if piece := reply[shared_length(shown, reply) :]:
                shown = reply
                yield piece

    def regenerate(self, **options: Any) -> str:
        """Replaces the last reply with a new one."""
        messages = to_messages(self.history)
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        if not _turn_starts(messages):
            raise ValueError("There is no reply to regenerate. Send a message first.")
        return self._collect(messages, options)

    def undo(self) -> Content:
        """Removes the last question and all after it. Returns it, as parts if it has images."""
        messages = to_messages(self.history)
        starts = _turn_starts(messages)
        if not starts:
            raise ValueError("There is no turn to undo.")
        self.history, self._running = messages[: starts[-1]], None
        question = messages[starts[-1]]
        has_images = any(image_parts([question]))
        return question["content"] if has_images else str(with_plain_text(question)["content"])

    def _repr_html_(self) -> str:
        return conversation_as_html(to_messages(self.history))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes history, images, options and cache to one file, atomically."""
        history = to_messages(self.history)
        # A draft model changes no reply, so the chat is whole without it.
        options = {key: value for key, value in self._options.items() if key != "assistant_model"}
        if options.get("tools"):
            options["tools"] = list(map(tool_as_json, options["tools"]))
        if options.get("response_format"):
            options["response_format"] = format_as_json(options["response_format"])
        state = {"history": history, "options": options, "when_full": self._when_full}
        save_chat(Path(path), state, self._model, self._cache)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        model: Any,
        tokenizer: Any,
        *,
        history_only: bool = False,
        **options: Any,
    ) -> "Chat":
        """Resumes a saved chat. Another model is refused, unless `history_only` is set.

        A damaged history is refused too. A damaged cache is dropped with a warning.
        `options`, and `when_full`, override the saved ones.
        """
        state, cache = load_chat(Path(path), model, history_only)
        options = {"when_full": state["when_full"], **state["options"], **options}
        chat = cls(model, tokenizer, history=state["history"], **options)
        chat._cache = cache
        return chat

    def _without_oldest_turns(
        self, messages: list[Message], options: dict[str, Any], plan: ReplyPlan
    ) -> list[Message]:
        for_generate, _ = split_options(options)
        limit = token_limit(self._model, for_generate)
        room = limit - min(for_generate.get("max_new_tokens") or limit // 4, limit // 2)

        def length(candidate: list[Message]) -> int:
            return len(self._dialect.prompt_ids(*plan.for_template(candidate)))

        def kept_from(start: int) -> list[Message]:
            older = [each for each in messages[:start] if each["role"] == "system"]
            return older + messages[start:]

        starts = _turn_starts(messages)[1:]
        if not starts or length(messages) <= room:
            return messages
        # Dropping a turn means reading all the others again, so a quarter of the room is freed.
        # The last turn stays even if it is longer.
        first = bisect_left(
            starts[:-1], True, key=lambda start: length(kept_from(start)) <= room * 3 // 4
        )
        return kept_from(starts[first])

    def _run(
        self, messages: list[Message], options: dict[str, Any], view: NotebookView | None = None
    ) -> Iterator[str]:
        """Yields the text so far. The history is complete at every yield."""
        options = with_defaults(options, self._options)
        for name, default in self._dialect.default_options.items():
            if getattr(options.get("generation_config"), name, None) is None:
                options.setdefault(name, default)
        listeners = [options.pop("on_progress", None), view.show_progress if view else None]

        def on_progress(progress: PrefillProgress) -> None:
            for listener in filter(None, listeners):
                listener(progress)

        on_delta, seed = options.pop("on_delta", None), options.pop("seed", None)
        if not isinstance(seed, Integral | None):
            raise TypeError(f"seed must be an integer, not {type(seed).__name__}.")
        asked = take_plan_options(options)
        if on_delta:
            asked.setdefault("separate_reasoning", True)
        plan = ReplyPlan(self._model, self._dialect, split_options(options)[1], **asked)
        self._dialect.read_images(messages)
        if self._when_full == "drop":
            messages = self._without_oldest_turns(messages, options, plan)
        turn = Turn(
            self._model,
            self._dialect,
            messages,
            self._cache,
            options,
            on_progress,
            owns_cache=True,
            plan=plan,
            seed=None if seed is None else int(seed),
        )
        self._running, self._cache = turn, turn.cache
        self.stats.append(turn.stats)
        for reply in turn:
            self.history = messages + reply.messages
            for delta in reply.deltas if on_delta else ():
                on_delta(delta)
            yield _text_of(reply)
            if self._running is not turn:  # a later turn or an undo has taken over
                return

    def _collect(self, messages: list[Message], options: dict[str, Any]) -> str:
        view = NotebookView() if in_notebook() else None
        text, turns = "", len(self.stats)
        try:
            for text in self._run(messages, options, view):
                if view is not None:
                    view.show_reply(text)
        except KeyboardInterrupt:
            if view is None:
                raise
            raise Stopped from None
        finally:
            if view is not None and len(self.stats) > turns:
                view.finish(text, str(self.stats[-1]))
        return text if view is None else ShownText(text)
