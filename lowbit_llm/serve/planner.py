"""From a request to the replies that it asks for: options, jobs and readers."""

import copy
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from llguidance import LLTokenizer

from ..batching.job import Job, Listener, plan_reply
from ..chat.reply_plan import TextPlan, byte_vocabulary
from ..generation.images import NO_IMAGES, PromptImages
from ..generation.runtime import LanguageModel
from ..replies.options import WindowFullError, end_ids
from ..syntax.reader import MessageReader, Reader
from ..syntax.rules import SchemaError
from ..syntax.steering import Follower
from .fields import ApiError, as_json
from .prompts import Prompts
from .protocol import ChatRequest, CompletionRequest, GenerationRequest
from .reasoning import ReasoningBudget
from .sampling import generate_options


@dataclass
class Choice:
    job: Job
    reader: Reader
    is_first: bool  # of those that answer its prompt
    echo: str = ""


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except WindowFullError as error:
        raise ApiError(400, str(error), code="context_length_exceeded") from None
    except SchemaError as error:
        raise ApiError(400, str(error), error.param) from None
    except (ValueError, TypeError, RecursionError) as error:
        raise ApiError(400, str(error)) from None


class Planner:
    def __init__(
        self, model: LanguageModel, tokenizer: Any, limit: int, drafting: dict[str, Any]
    ) -> None:
        """`drafting`: options of `generate` that choose the speculation."""
        self._model, self.limit, self._drafting = model, limit, drafting
        self._prompts = Prompts(model, tokenizer, limit)
        self._dialect, self.tokenizer = self._prompts.dialect, self._prompts.dialect.tokenizer

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        stop_ids = end_ids(self._model, self._dialect.stop_ids())
        return byte_vocabulary(self._model, self._dialect, stop_ids)

    @cached_property
    def _splitting_tokenizer(self) -> Any:
        """The option is a switch inside the tokenizer, which other threads must not see."""
        return copy.deepcopy(self.tokenizer)

    def token_bytes(self, token: int) -> bytes:
        return self._vocabulary.decode_bytes([token])

    def text_tokens(self, text: str, adds_special: bool, parses_special: bool) -> list[int]:
        options = {"add_special_tokens": adds_special, "verbose": False}
        if parses_special:
            return list(self.tokenizer.encode(text, **options))
        return list(self._splitting_tokenizer.encode(text, split_special_tokens=True, **options))

    def chat_tokens(self, request: ChatRequest) -> list[int]:
        """Also of a prompt that does not fit the window."""
        with _refusing():
            return self._prompts.of_chat(request, only_counts=True).ids

    def plan(self, request: GenerationRequest, listener: Listener) -> list[Choice]:
        with _refusing():
            if request.alternatives is not None:
                self._vocabulary  # noqa: B018 (made here, and not on the event loop)
            if isinstance(request, ChatRequest):
                ids, plan, budget, images = self._prompts.of_chat(request)
                return self._choices(request, ids, listener, plan, budget, images)
            assert isinstance(request, CompletionRequest)
            return self._completion(request, listener)

    def _budget(self, tokens: int, plan: TextPlan, prompt: list[int]) -> ReasoningBudget:
        reader = plan.reader(prompt)
        assert isinstance(reader, MessageReader)
        follower = Follower(reader, plan.decode, self._dialect.held_back)
        encode = partial(self.tokenizer.encode, add_special_tokens=False)
        return ReasoningBudget(tokens, follower, encode)

    def _choices(
        self,
        request: GenerationRequest,
        prompt: list[int],
        listener: Listener,
        plan: TextPlan,
        reasoning_budget: int | None = None,
        images: PromptImages = NO_IMAGES,
    ) -> list[Choice]:
        """The `n` of one prompt."""
        is_chat = isinstance(request, ChatRequest)
        defaults = self._drafting | (self._dialect.default_options if is_chat else {})
        if request.ignore_eos and plan.grammars and plan.grammars.answers:
            raise ApiError(400, "ignore_eos does not go with a forced call or JSON.", "ignore_eos")
        seed = secrets.randbits(63) if request.seed is None else request.seed
        choices, reading = [], (plan.decode, self._dialect.held_back)
        for index in range(request.n or 1):
            options = plan.steered(generate_options(request, self._model, defaults), prompt)
            if reasoning_budget is not None:
                options["logits_processor"].append(self._budget(reasoning_budget, plan, prompt))
            decoding = plan_reply(self._model, prompt, options, plan.stop_ids, self.limit)
            job = Job(prompt, decoding, (seed + index) % 2**64, listener, *reading, images)
            choices.append(Choice(job, plan.reader(prompt), not index))
        return choices

    def _completion(self, request: CompletionRequest, listener: Listener) -> list[Choice]:
        prompts = list(map(self._prompts.of_text, request.prompts))
        plan = TextPlan(self._model, self._dialect, as_json(request.response_format), request.stop)
        choices = []
        for given, prompt in zip(request.prompts, prompts, strict=True):
            for choice in self._choices(request, prompt, listener, plan):
                if request.echo:
                    choice.echo = given if isinstance(given, str) else self.tokenizer.decode(given)
                    choice.job.scores_prompt = request.alternatives is not None
                choice.job.only_reads = request.max_tokens == 0
                choices.append(choice)
        return choices
