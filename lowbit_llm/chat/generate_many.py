"""generate_many(): a reply to each of many prompts."""

import warnings
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from tqdm.auto import tqdm

from ..batching.job import Completion, Job, Listener, check_prompt, plan_reply
from ..batching.scheduler import Scheduler
from ..generation.images import NO_IMAGES
from ..generation.runtime import runtime_of
from ..kernels.chunks import CHUNK_TOKENS
from ..quantize.config import size_in_bytes
from ..replies.fingerprint import fingerprint
from ..replies.options import split_options, token_limit
from ..syntax.reader import Reader, add_deltas
from .history import Message, image_parts, to_messages
from .image_dialect import dialect_with_images
from .reply_plan import ReplyPlan, TextPlan, take_plan_options

Prompt = str | list[Message]


class _Collector(Listener):
    def __init__(self) -> None:
        self.ended: list[Job] = []

    def on_end(self, job: Job) -> None:
        self.ended.append(job)


def _seeds(seed: int | Sequence[int] | None, count: int) -> list[int]:
    if seed is None:
        return torch.randint(2**62, (count,)).tolist()
    seeds = [seed] * count if isinstance(seed, int) else list(seed)
    if len(seeds) != count:
        raise ValueError(f"There are {len(seeds)} seeds for {count} prompts. Give one for each.")
    return seeds


@contextmanager
def _naming_prompt(index: int) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        raise type(error)(f"Prompt {index}: {error}") from None


def _separate(completion: Completion, reader: Reader) -> None:
    message = add_deltas({}, reader.read(completion.text, True))
    completion.text = message.get("content", "")
    completion.reasoning_content = message.get("reasoning_content", "")
    completion.tool_calls = message.get("tool_calls", [])
    completion.finish_reason = reader.finish_reason(completion.finish_reason)


def _report_failures(results: list[Completion]) -> None:
    failed = [index for index, result in enumerate(results) if result.finish_reason == "error"]
    if not failed:
        return
    first = f"Prompt {failed[0]}: {results[failed[0]].error}"
    if len(failed) == len(results):
        raise FloatingPointError(first)
    summary = f'{len(failed)} of {len(results)} replies have the finish_reason "error".'
    warnings.warn(f"{summary} {first}", RuntimeWarning, stacklevel=3)


def generate_many(
    model: Any,
    tokenizer: Any,
    prompts: Iterable[Prompt],
    *,
    seed: int | Sequence[int] | None = None,
    max_streams: int = 16,
    cache_budget: int | str | None = None,
    progress: bool = True,
    on_result: Callable[[int, Completion], None] | None = None,
    **options: Any,
) -> list[Completion]:
    """Replies to many prompts at once. On fused layers each gets the reply that it would alone.

    Args:
        model: A decoder-only model that this package loaded.
        tokenizer: Its tokenizer or, for chats with images, its processor.
        prompts: Texts to continue, and chats (lists of messages) to answer. All are checked first.
        seed: For sampling: one number that every prompt starts from, or one for each.
        max_streams: The most replies that grow at a time.
        cache_budget: For all KV caches, such as "2 GB". Default: a quarter of the free memory.
        progress: Shows a progress bar.
        on_result: Called with a prompt's index and result as soon as it is done, so that an
            interrupted run keeps its work.
        **options: Options of `generate`, variables of the chat template, `response_format` and
            `stop`. For chats also `tools`, `tool_choice`, `parallel_tool_calls` and
            `separate_reasoning`.

    Returns:
        In the prompts' order, objects with `text`, `token_ids`, `finish_reason`, `prompt_tokens`,
        `cached_tokens`, `speculation`, `error`, `reasoning_content` and `tool_calls`. A reply whose
        logits are NaN ends with the reason "error" and a warning, and the others go on.

    Raises:
        FloatingPointError: If that happened to every reply.
    """
    if isinstance(prompts, str):
        raise TypeError("prompts must be a list. Pass [prompt] for a single one.")
    prompts = list(prompts)
    seeds, dialect = _seeds(seed, len(prompts)), dialect_with_images(model, tokenizer)
    if ranks := runtime_of(model).ranks:
        seeds = ranks.agreed("the seeds of generate_many", list(map(int, seeds)))
    tokenizer, identity = dialect.tokenizer, cache(lambda: fingerprint(model))
    asked = take_plan_options(options)
    for_generate, for_template = split_options(options)
    for_texts = {name: asked.get(name) for name in ("response_format", "stop")}
    for_chats = for_template | {k: v for k, v in asked.items() if v and k not in for_texts}
    if for_chats and all(isinstance(prompt, str) for prompt in prompts):
        raise TypeError(f"{min(for_chats)} is not a generation option.")
    text_plan = cache(lambda: TextPlan(model, dialect, **for_texts))
    chat_plan = cache(lambda: ReplyPlan(model, dialect, for_template, **asked))
    budget = size_in_bytes(cache_budget, "cache_budget")
    scheduler = Scheduler(model, max_streams, budget, CHUNK_TOKENS)
    collector = _Collector()
    limit = min(scheduler.token_limit, token_limit(model, for_generate))

    def messages_of(index: int) -> list[Message]:
        dialect.read_images(messages := to_messages(prompts[index]))
        return messages

    def plan_of(index: int) -> TextPlan:
        return text_plan() if isinstance(prompts[index], str) else chat_plan()

    def checked_ids(index: int) -> "array[int]":
        plan_of(index)
        with _naming_prompt(index):
            if isinstance(prompt := prompts[index], str):
                ids = tokenizer.encode(prompt, verbose=False)
            else:
                ids = dialect.prompt_ids(*chat_plan().for_template(messages_of(index)))
            check_prompt(model, ids, limit)
        return array("i", ids)

    def job_of(index: int) -> Job:
        is_text, ids = isinstance(prompts[index], str), encoded[index].tolist()
        own = for_generate if is_text else dialect.default_options | for_generate
        plan = plan_of(index)
        with _naming_prompt(index):
            decoding = plan_reply(model, ids, plan.steered(own, ids), plan.stop_ids, limit)
            images = NO_IMAGES
            # They are read a second time, since all prompts' images need not fit in memory.
            if not is_text and any(image_parts(to_messages(prompts[index]))):
                images, _ = dialect.encode_images(messages_of(index), ids, identity())
        return Job(ids, decoding, seeds[index], collector, plan.decode, dialect.held_back, images)

    encoded = list(map(checked_ids, range(len(prompts))))
    # Prompts that begin alike then follow each other, and find their prefix cached.
    unsent = sorted(range(len(prompts)), key=encoded.__getitem__, reverse=True)
    # A job's logits processors can be as large as the vocabulary, so few jobs exist at a time.
    indices: dict[Job, int] = {}
    done: dict[int, Completion] = {}
    with tqdm(total=len(prompts), unit="reply", disable=not progress) as bar:
        while unsent or indices:
            while unsent and scheduler.waiting < max_streams:
                scheduler.submit(job := job_of(index := unsent.pop()))
                indices[job] = index
            scheduler.step()
            while collector.ended:
                job = collector.ended.pop(0)
                if job.error is not None and not isinstance(job.error, FloatingPointError):
                    raise job.error
                done[index := indices.pop(job)] = job.completion
                if plan_of(index).is_read:
                    _separate(job.completion, plan_of(index).reader(encoded[index].tolist()))
                bar.update()
                if on_result is not None:
                    on_result(index, job.completion)
    results = [done[index] for index in range(len(prompts))]
    _report_failures(results)
    return results
