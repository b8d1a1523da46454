"""From a request to its prompt's tokens, and to the plan by which a chat's reply is read."""

import inspect
import threading
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from ..batching.job import check_prompt, window_full
from ..chat.dialect import Dialect
from ..chat.history import Message
from ..chat.image_dialect import ImageDialect, dialect_with_images
from ..chat.reply_plan import ReplyPlan
from ..chat.template import CONTINUES, Template
from ..generation.images import NO_IMAGES, PromptImages
from ..generation.runtime import LanguageModel
from ..replies.fingerprint import fingerprint
from ..replies.options import WindowFullError
from .conversation import continued_text, in_turns, messages_of, shows_later_system, with_one_system
from .fields import ApiError, Json, as_json
from .protocol import ChatRequest
from .reasoning import ReasoningControls

MOST_COUNTED_CHARACTERS = 2_000_000
# Arguments of `apply_chat_template` itself: a client's template would be code that we run. And the
# special tokens, which a template writes for each message, however long a client makes them.
_NOT_VARIABLES = {
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
    *PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES,
    CONTINUES,
} - {"documents"}


class ChatPrompt(NamedTuple):
    ids: list[int]
    plan: ReplyPlan
    reasoning_budget: int | None  # tokens
    images: PromptImages = NO_IMAGES


class Prompts:
    """Several threads may use it at once."""

    def __init__(self, model: LanguageModel, tokenizer: Any, limit: int) -> None:
        """`tokenizer` may be a vision model's processor. `limit` counts prompt and reply."""
        self._model, self._limit = model, limit
        self.dialect = dialect_with_images(model, tokenizer)
        self._tokenizer = self.dialect.tokenizer
        self._reasoning = ReasoningControls(self._tokenizer)
        self._image_dialect: ImageDialect | None = None
        if isinstance(self.dialect, ImageDialect):
            # It keeps the images of one prompt, so requests with images take turns at their own.
            self._image_dialect, self._image_turn = ImageDialect(model, tokenizer), threading.Lock()
            self._identity = fingerprint(model)

    @cached_property
    def _shows_later_system(self) -> bool:
        return shows_later_system(self._tokenizer)

    def _refuse_far_too_long(self, text: str) -> None:
        """Tokenizing takes a hundred times a text's size, so ever longer beginnings are tried."""
        size = 8 * self._limit
        while size < len(text):
            tokens = len(self._tokenizer.encode(text[:size], verbose=False))
            # With a margin, since the cut can change the tokens before it.
            if tokens > 1.1 * self._limit + 64:
                raise window_full(f"about {tokens * len(text) // size}", self._limit)
            size *= 2

    def of_text(self, prompt: str | list[int]) -> list[int]:
        if isinstance(prompt, str):
            self._refuse_far_too_long(prompt)
        ids = self._tokenizer.encode(prompt, verbose=False) if isinstance(prompt, str) else prompt
        check_prompt(self._model, ids, self._limit)
        return ids

    def _ids(
        self, dialect: Dialect, messages: list[Message], variables: Json, only_counts: bool
    ) -> list[int]:
        text = "".join(m["content"] for m in messages if isinstance(m["content"], str))
        if self._tokenizer.chat_template:
            template = Template(self._tokenizer, variables)
            with suppress(TemplateError):  # the dialect reports it
                text = template.prompt(template.in_its_form(messages))
        if not only_counts:
            self._refuse_far_too_long(text)
        elif len(text) > MOST_COUNTED_CHARACTERS:
            problem = f"The tokens of {MOST_COUNTED_CHARACTERS} characters are counted at most."
            raise ApiError(400, problem, "messages")
        return dialect.prompt_ids(messages, variables)

    def _reply_plan(self, request: ChatRequest, variables: Json, continued: str) -> ReplyPlan:
        plan = ReplyPlan(
            self._model,
            self.dialect,
            variables | ({CONTINUES: True} if continued else {}),
            tools=as_json(request.tools),
            tool_choice=as_json(request.tool_choice),
            parallel_tool_calls=request.parallel_tool_calls,
            response_format=as_json(request.response_format),
            stop=request.stop,
            separate_reasoning=True,
            continued=continued,
        )
        if continued and plan.grammars and plan.grammars.answers:
            problem = "A message cannot be continued with a forced call or JSON. Remove one."
            raise ApiError(400, problem, "continue_final_message")
        return plan

    def _of_chat(self, request: ChatRequest, dialect: Dialect, only_counts: bool) -> ChatPrompt:
        if forbidden := (request.chat_template_kwargs or {}).keys() & _NOT_VARIABLES:
            raise ApiError(400, f"{min(forbidden)} cannot be set.", "chat_template_kwargs")
        messages = messages_of(request)
        if (continued := continued_text(request, messages)) == "":
            messages.pop()
        variables, budget = self._reasoning.settle(request)
        plan = self._reply_plan(request, variables, continued or "")
        if any(each["role"] == "system" for each in messages[1:]) and not self._shows_later_system:
            messages = with_one_system(messages)
        messages, variables = plan.for_template(messages)
        # A template that refuses the history may take it in turns, with or without a system.
        forms = [messages]
        for has_system in True, False:
            forms += [form] if (form := in_turns(messages, has_system)) != forms[-1] else []
        for messages in forms:
            try:
                ids = self._ids(dialect, messages, variables, only_counts)
                break
            except ValueError as error:
                if isinstance(error, WindowFullError) or messages is forms[-1]:
                    raise
        if only_counts or dialect is self.dialect:
            return ChatPrompt(ids, plan, budget)
        check_prompt(self._model, ids, self._limit)
        return ChatPrompt(
            ids, plan, budget, dialect.encode_images(messages, ids, self._identity)[0]
        )

    def of_chat(self, request: ChatRequest, only_counts: bool = False) -> ChatPrompt:
        """With `only_counts`, it need not fit the window, and its images are not encoded."""
        if not request.image_parts:
            return self._of_chat(request, self.dialect, only_counts)
        if self._image_dialect is None:
            problem = "This model takes no images. Serve a vision model that has processor files."
            raise ApiError(400, problem, "messages")
        with self._image_turn:
            return self._of_chat(request, self._image_dialect, only_counts)
