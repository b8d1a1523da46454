"""What a server is started with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..generation.runtime import LanguageModel

Task = Literal["generation", "embedding", "reranking"]


@dataclass
class Settings:
    model_name: str
    api_key: str | None
    max_streams: int
    max_queue: int
    max_body_bytes: int
    max_length: int | None
    cache_budget: int | None
    prefill_tokens: int
    drafting: dict[str, Any] = field(default_factory=dict)
    memory_budget: int | None = None  # for the weights of all loaded models
    prompt_cache: Path | None = None
    prompt_cache_bytes: int = 10**10
    cors: list[str] = field(default_factory=list)  # origins of web pages that may read replies


class Generator(NamedTuple):
    model: LanguageModel
    tokenizer: Any
    drafting: dict[str, Any]  # options of `generate`


@dataclass(eq=False)
class Source:
    """A model that the server may load."""

    name: str
    task: Task
    # Gives a Generator or a Retriever. An adapter's takes the Generator of its base.
    load: Callable[..., Any]
    nbytes: int = 0  # of its own weights, by estimate
    base: "Source | None" = None
    alias: str | None = None
    is_resident: bool = False  # never unloaded, and not counted in the memory budget
