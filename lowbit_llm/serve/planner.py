"""From a request to the replies that it asks for: prompts, options, grammars and readers."""

import copy
import inspect
import secrets
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, product
from typing import Any

from jinja2 import TemplateError
from llguidance import LLTokenizer
from pydantic import BaseModel
from transformers import PreTrainedTokenizerBase

from ..batching.job import Job, Listener, check_prompt, plan_reply
from ..chat.dialect import dialect_of
from ..chat.history import Message
from ..chat.reply_plan import ReplyPlan, TextPlan, byte_vocabulary
from ..chat.template import Template
from ..generation.runtime import LanguageModel
from ..replies.options import WindowFullError, end_ids
from ..syntax.reader import Reader
from ..syntax.rules import SchemaError
from .protocol import (
    ApiError,
    ChatMessage,
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
)
from .sampling import generate_options

# Arguments of `apply_chat_template` itself: a client's template would be code that we run. And the
# special tokens, which a template writes for each message, however long a client makes them.
_NOT_VARIABLES = {
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
    *PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES,
} - {"documents"}


@dataclass
class Choice:
    job: Job
    reader: Reader
    echo: str = ""


def _message(given: ChatMessage) -> Message:
    message = given.model_dump(exclude_none=True, exclude={"annotations"})
    parts = given.content or ""
    message["content"] = parts if isinstance(parts, str) else "\n".join(p.text for p in parts)
    message["role"] = "system" if given.role == "developer" else given.role
    return message


def _alternating(messages: list[Message]) -> list[Message]:
    """For templates that know only users and assistants, in turn."""
    merged: list[Message] = []
    for is_user, group in groupby(messages, lambda each: each["role"] in ("system", "user")):
        run = list(group)
        if is_user:
            run = [run[0] | {"role": "user", "content": "\n\n".join(m["content"] for m in run)}]
        merged += run
    return merged


def _as_json(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_json, value))
    is_model = isinstance(value, BaseModel)
    return value.model_dump(exclude_none=True, by_alias=True) if is_model else value


class Planner:
    def __init__(
        self, model: LanguageModel, tokenizer: Any, limit: int, drafting: dict[str, Any]
    ) -> None:
        """`drafting`: options of `generate` that choose the speculation."""
        self._model, self._tokenizer = model, tokenizer
        self._limit, self._drafting = limit, drafting
        self._dialect = dialect_of(model, tokenizer)

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        stop_ids = end_ids(self._model, self._dialect.stop_ids())
        return byte_vocabulary(self._model, self._dialect, stop_ids)

    def plan(self, request: GenerationRequest, listener: Listener) -> list[Choice]:
        if not request.stream and (request.stream_options or request.return_progress):
            raise ApiError(400, "stream_options and return_progress need stream: true.", "stream")
        try:
            if getattr(request, "logprobs", None) is not None:
                self.vocabulary  # noqa: B018 (made here, and not on the event loop)
            if isinstance(request, ChatRequest):
                return self._chat(request, listener)
            assert isinstance(request, CompletionRequest)
            return self._completion(request, listener)
        except WindowFullError as error:
            raise ApiError(400, str(error), code="context_length_exceeded") from None
        except SchemaError as error:
            raise ApiError(400, str(error), error.param) from None
        except (ValueError, TypeError, RecursionError) as error:
            raise ApiError(400, str(error)) from None

    def _refuse_far_too_long(self, text: str) -> None:
        """Tokenizing takes a hundred times a text's size, so ever longer beginnings are tried."""
        size = 8 * self._limit
        while size < len(text):
            # With a margin, since the cut can change the tokens before it.
            if len(self._tokenizer.encode(text[:size], verbose=False)) > 1.1 * self._limit + 64:
                raise WindowFullError(
                    f"The prompt is too long: prompt and reply may have {self._limit} tokens "
                    "together. Shorten it."
                )
            size *= 2

    def _jobs(
        self,
        request: GenerationRequest,
        prompts: list[list[int]],
        listener: Listener,
        plan: TextPlan,
    ) -> list[Job]:
        """`n` for each prompt."""
        is_chat = isinstance(request, ChatRequest)
        defaults = self._drafting | (self._dialect.default_options if is_chat else {})
        if request.ignore_eos and plan.grammars and plan.grammars.answers:
            raise ApiError(400, "ignore_eos does not go with a forced call or JSON.", "ignore_eos")
        seed = secrets.randbits(63) if request.seed is None else request.seed
        options = generate_options(request, self._model, defaults)
        jobs, decode, held_back = [], plan.decode, self._dialect.held_back
        for prompt, index in product(prompts, range(request.n or 1)):
            own = options | {"logits_processor": copy.deepcopy(options["logits_processor"])}
            own = plan.steered(own, prompt)
            decoding = plan_reply(self._model, prompt, own, plan.stop_ids, self._limit)
            jobs.append(Job(prompt, decoding, (seed + index) % 2**64, listener, decode, held_back))
        return jobs

    def _encode(self, prompt: str | list[int]) -> list[int]:
        if isinstance(prompt, str):
            self._refuse_far_too_long(prompt)
        ids = self._tokenizer.encode(prompt, verbose=False) if isinstance(prompt, str) else prompt
        check_prompt(self._model, ids, self._limit)
        return ids

    def _completion(self, request: CompletionRequest, listener: Listener) -> list[Choice]:
        if request.echo and request.logprobs is not None:
            raise ApiError(400, "The prompt's own logprobs are not supported.", "echo")
        prompts = list(map(self._encode, request.prompts))
        plan = TextPlan(self._model, self._dialect, _as_json(request.response_format), request.stop)
        jobs = self._jobs(request, prompts, listener, plan)
        echoes = [
            ""
            if not request.echo
            else each
            if isinstance(each, str)
            else self._tokenizer.decode(each)
            for each in request.prompts
        ]
        return [Choice(job, Reader(), echoes[i // (request.n or 1)]) for i, job in enumerate(jobs)]

    def _chat_ids(self, messages: list[Message], variables: dict[str, Any]) -> list[int]:
        text = "".join(message["content"] or "" for message in messages)
        if self._tokenizer.chat_template:
            template = Template(self._tokenizer, variables)
            try:
                text = template.render(template.in_its_form(messages), add_generation_prompt=True)
            except TemplateError:
                text = ""  # the dialect reports it
        self._refuse_far_too_long(text)
        return self._dialect.prompt_ids(messages, variables)

    def _chat_prompt(self, request: ChatRequest) -> tuple[list[int], ReplyPlan]:
        messages = list(map(_message, request.messages))
        variables = dict(request.chat_template_kwargs or {})
        if forbidden := variables.keys() & _NOT_VARIABLES:
            raise ApiError(400, f"{min(forbidden)} cannot be set.", "chat_template_kwargs")
        effort = request.reasoning_effort
        if effort is not None and variables.setdefault("reasoning_effort", effort) != effort:
            message = "reasoning_effort differs from that in chat_template_kwargs. Send one."
            raise ApiError(400, message, "reasoning_effort")
        plan = ReplyPlan(
            self._model,
            self._dialect,
            variables,
            tools=_as_json(request.tools),
            tool_choice=_as_json(request.tool_choice),
            parallel_tool_calls=request.parallel_tool_calls,
            response_format=_as_json(request.response_format),
            stop=request.stop,
            separate_reasoning=True,
        )
        messages, variables = plan.for_template(messages)
        try:
            return self._chat_ids(messages, variables), plan
        except WindowFullError:
            raise
        except ValueError:
            return self._chat_ids(_alternating(messages), variables), plan

    def _chat(self, request: ChatRequest, listener: Listener) -> list[Choice]:
        if request.top_logprobs and not request.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs: true.", "top_logprobs")
        prompt, plan = self._chat_prompt(request)
        jobs = self._jobs(request, [prompt], listener, plan)
        return [Choice(job, plan.reader(prompt)) for job in jobs]
