"""From a request to the replies that it asks for: prompts, options, grammars and readers."""

import copy
import inspect
import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, product
from typing import Any

from jinja2 import TemplateError
from llguidance import LLTokenizer
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_parsing import ResponseParser

from ..batching.job import Job, Listener, check_prompt, decode_continuation, plan_reply
from ..chat.dialect import dialect_of
from ..chat.history import Message
from ..chat.template import Template
from ..generation.runtime import LanguageModel
from ..replies.options import WindowFullError
from . import tools
from .grammar import Constraint, byte_vocabulary, compile_grammar, json_rule
from .protocol import (
    ApiError,
    ChatMessage,
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
)
from .reading import THINK_CLOSE, THINK_OPEN, MessageReader, Reader, tagged_template
from .sampling import generate_options

_PROMPT_END_TOKENS = 64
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
    for call in message.get("tool_calls", ()):
        try:
            call["function"]["arguments"] = json.loads(call["function"]["arguments"] or "{}")
        except (ValueError, RecursionError):
            raise ApiError(400, "A tool call's arguments are not JSON.", "messages") from None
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


def _format_rules(request: GenerationRequest) -> str | None:
    format = request.response_format
    if format is not None and format.json_schema is not None and format.type != "json_schema":
        raise ApiError(400, 'A json_schema needs the type "json_schema".', "response_format")
    if format is None or format.type == "text":
        return None
    if format.type == "json_object":
        return json_rule("value", {"type": "object"})
    if format.json_schema is None:
        raise ApiError(400, "response_format lacks its json_schema.", "response_format")
    return json_rule("value", format.json_schema.schema_)


class Planner:
    def __init__(
        self, model: LanguageModel, tokenizer: Any, limit: int, drafting: dict[str, Any]
    ) -> None:
        """`drafting`: options of `generate` that choose the speculation."""
        self._model, self._tokenizer = model, tokenizer
        self._limit, self._drafting = limit, drafting
        self._dialect = dialect_of(model, tokenizer)
        self._continuation = decode_continuation(tokenizer)

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        stop_ids = plan_reply(self._model, [0], {}, self._dialect.stop_ids(), self._limit).stop_ids
        size = self._model.config.get_text_config(decoder=True).vocab_size
        return byte_vocabulary(self._tokenizer, size, sorted(stop_ids))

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
        decode: Callable[[list[int]], str],
        rules: str | None,
        trigger: str | None = None,
    ) -> list[Job]:
        """`n` for each prompt."""
        is_chat, matcher = isinstance(request, ChatRequest), None
        defaults = self._drafting | (self._dialect.default_options if is_chat else {})
        if rules is not None:
            if request.ignore_eos:
                raise ApiError(400, "ignore_eos does not go with tools or JSON.", "ignore_eos")
            param = "tools" if _format_rules(request) is None else "response_format"
            matcher = compile_grammar(self.vocabulary, rules, param)
        seed = secrets.randbits(63) if request.seed is None else request.seed
        options = generate_options(request, self._model, defaults)
        repeats = trigger == tools.CALL_OPEN
        if repeats and getattr(request, "parallel_tool_calls", None) is False:
            stops = [request.stop] if isinstance(request.stop, str) else request.stop or []
            options["stop_strings"] = [*stops, tools.CALL_CLOSE]
        # Plain text goes on past the end of a turn, but a grammar may end with that token.
        is_plain = not is_chat and matcher is None
        stop_ids = self._dialect.text_stop_ids() if is_plain else self._dialect.stop_ids()
        jobs, held_back = [], self._dialect.held_back
        for prompt, index in product(prompts, range(request.n or 1)):
            processors = copy.deepcopy(options["logits_processor"])
            if matcher is not None:
                processors.append(Constraint(matcher, self.vocabulary, decode, trigger, repeats))
            own = options | {"logits_processor": processors}
            decoding = plan_reply(self._model, prompt, own, stop_ids, self._limit)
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
        jobs = self._jobs(request, prompts, listener, self._continuation, _format_rules(request))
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
        text = "".join(message["content"] for message in messages)
        if self._tokenizer.chat_template:
            template = Template(self._tokenizer, variables)
            try:
                text = template.render(template.in_its_form(messages), add_generation_prompt=True)
            except TemplateError:
                text = ""  # the dialect reports it
        self._refuse_far_too_long(text)
        return self._dialect.prompt_ids(messages, variables)

    def _chat_prompt(self, request: ChatRequest, described: list[dict[str, Any]]) -> list[int]:
        messages = list(map(_message, request.messages))
        variables = dict(request.chat_template_kwargs or {})
        if forbidden := variables.keys() & _NOT_VARIABLES:
            raise ApiError(400, f"{min(forbidden)} cannot be set.", "chat_template_kwargs")
        effort = request.reasoning_effort
        if effort is not None and variables.setdefault("reasoning_effort", effort) != effort:
            message = "reasoning_effort differs from that in chat_template_kwargs. Send one."
            raise ApiError(400, message, "reasoning_effort")
        if not tools.template_takes_tools(self._tokenizer):
            messages = tools.with_tools_as_text(messages, described)
        elif described:
            variables["tools"] = described
        try:
            return self._chat_ids(messages, variables)
        except WindowFullError:
            raise
        except ValueError:
            return self._chat_ids(_alternating(messages), variables)

    def _chat(self, request: ChatRequest, listener: Listener) -> list[Choice]:
        if request.top_logprobs and not request.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs: true.", "top_logprobs")
        functions, rules = tools.offered_functions(request), _format_rules(request)
        if functions and rules:
            raise ApiError(400, "Send tools or response_format, not both.", "response_format")
        described = [
            {"type": "function", "function": each.model_dump(exclude_none=True, exclude={"strict"})}
            for each in functions
        ]
        prompt = self._chat_prompt(request, described)
        ending = self._tokenizer.decode(prompt[-_PROMPT_END_TOKENS:])
        is_thinking = ending.rstrip().endswith(THINK_OPEN)
        must_call = bool(functions) and request.tool_choice not in (None, "auto")
        rules = tools.call_rules(functions) if must_call else rules
        trigger = THINK_CLOSE if is_thinking else None
        template, decode = getattr(self._tokenizer, "response_template", None), self._dialect.decode
        if template and rules is None and (tools.has_own_syntax(self._tokenizer) or not functions):
            if any(each.strict for each in functions) or request.parallel_tool_calls is False:
                message = "For this model, strict and single calls need tool_choice: required."
                raise ApiError(400, message, "tool_choice")
            decode = self._tokenizer.decode  # its delimiters are special tokens
        else:
            template = tagged_template(with_calls=bool(functions) and not must_call)
            ending, decode = f"\0{THINK_OPEN}" if is_thinking else "", self._dialect.plain_text
            if functions and not must_call:
                rules, trigger = tools.call_rules(functions), tools.CALL_OPEN
        names = {function.name for function in functions}
        return [
            Choice(
                job,
                MessageReader(ResponseParser(template, ending, tools=described), names, must_call),
            )
            for job in self._jobs(request, [prompt], listener, decode, rules, trigger)
        ]
