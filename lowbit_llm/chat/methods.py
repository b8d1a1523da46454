"""`chat` and `stream_chat`, for any model with a chat template."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from .history import Content, is_pairs, new_message, to_messages
from .image_dialect import dialect_with_images
from .turn import Turn


def stream_turn(
    model: Any,
    tokenizer: Any,
    query: Content,
    history: Any,
    options: dict[str, Any],
    *,
    role: str = "user",
    cache: object = None,
    with_cache: bool = False,
    as_messages: bool = False,
) -> Iterator[tuple[Any, ...]]:
    """Yields (response, history), and the cache too if asked. History keeps its given shape."""
    messages = [*to_messages(history), new_message(query, role)]
    on_progress = options.pop("on_progress", None)
    dialect = dialect_with_images(model, tokenizer)
    dialect.read_images(messages)
    turn = Turn(model, dialect, messages, cache, options, on_progress)
    as_pairs = is_pairs(history) and role == "user" and not as_messages
    *earlier, question = (message.get("content") for message in messages)
    pairs = list(zip(earlier[::2], earlier[1::2], strict=True)) if as_pairs else []
    for response, added, _ in turn:
        updated = [*pairs, (question, response)] if as_pairs else messages + added
        yield (response, updated, turn.cache) if with_cache else (response, updated)


def last_of(stream: Iterator[tuple[Any, ...]]) -> tuple[Any, ...]:
    return deque(stream, maxlen=1)[0]


class ChatMethods:
    def chat(
        self,
        tokenizer: Any,
        query: Content,
        history: Any = None,
        *,
        role: str = "user",
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Returns (response, history). Takes the arguments of `stream_chat`, without a cache."""
        return last_of(stream_turn(self, tokenizer, query, history, kwargs, role=role))

    def stream_chat(
        self,
        tokenizer: Any,
        query: Content,
        history: Any = None,
        past_key_values: Any = None,
        *,
        role: str = "user",
        return_past_key_values: bool = False,
        **kwargs: Any,
    ) -> Iterator[tuple[Any, ...]]:
        """Yields (response so far, history), and with `return_past_key_values` the cache too.

        Args:
            tokenizer: The model's tokenizer or, for images, its processor.
            query: The new message: a text, or a list of text and image parts.
            history: (question, reply) pairs, or messages. It is returned in the same shape, as a
                new list; an empty one becomes pairs.
            past_key_values: Any cache from an earlier turn with this model. It only saves time.
            role: The new message's role, such as "tool".
            **kwargs: Options of `generate`; `on_progress`, called as the prompt is read; and
                variables of the chat template, such as `tools` or `enable_thinking`.
        """
        return stream_turn(
            self,
            tokenizer,
            query,
            history,
            kwargs,
            role=role,
            cache=past_key_values,
            with_cache=return_past_key_values,
        )
