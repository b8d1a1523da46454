"""An embedder or reranker. sentence-transformers runs its folder's modules over our weights."""

import math
import os
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from ..loading.equip import SavesLowBit, put_floats_first
from ..quantize.config import LowBitConfig
from .protocol import ApiError
from .settings import Task

# A text, a query with a document, or token ids.
Input = str | tuple[str, str] | list[int]

# Of a batch with its padding, unless one input has more. Replies stand still while a batch runs.
_BATCH_TOKENS = 1024
_CHARACTERS_PER_TOKEN = 4
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


class Batch(NamedTuple):
    places: list[int]  # of its inputs in the request
    features: dict[str, Any]
    counts: list[int]  # of each input's tokens
    truncated: list[int]  # places


def _token_counts(features: dict[str, Any]) -> list[int]:
    if "attention_mask" in features:
        return features["attention_mask"].sum(1).tolist()  # type: ignore[no-any-return]
    end = torch.tensor([len(features["input_ids"])])  # static embeddings have one flat list
    return torch.diff(features["offsets"], append=end).tolist()


class Retriever:
    def __init__(self, name: str, pipeline: Any, task: Task, max_length: int | None) -> None:
        """`pipeline` is a SentenceTransformer or a CrossEncoder."""
        self.name, self._pipeline, self._task = name, pipeline.eval(), task
        self.modules: list[nn.Module] = [pipeline]
        if task == "reranking" and pipeline.num_labels != 1:
            raise ValueError(
                f"{name} gives {pipeline.num_labels} labels, and a reranker must give one score. "
                "Use a cross-encoder that was trained to rank."
            )
        if max_length is not None and max_length < (pipeline.max_seq_length or 0) < math.inf:
            pipeline.max_seq_length = max_length
        self.token_limit = int(min(pipeline.max_seq_length or 2**31, 2**31))
        self._takes_media = not set(pipeline.modalities) <= {"text", "message"}
        self._tokenizing = threading.Lock()  # each call sets the tokenizer's padding and length
        [trial] = self.batches(["a" if task == "embedding" else ("a", "b")], None, None)
        self.size = self.run(trial, None).shape[1]

    def prompt_for(self, role: str | None, name: str | None) -> str | None:
        """`role` is "query" or "document"."""
        prompts: dict[str, str] = self._pipeline.prompts
        if name is not None and name not in prompts:
            message = f"{self.name} has no prompt {name!r:.100}. It has: {', '.join(prompts)}."
            raise ApiError(400, message, "prompt_name")
        if name is None and role is not None:
            known = [prompts[each] for each in _PROMPT_NAMES[role] if each in prompts]
            if known:
                return next(filter(None, known), "")
        return prompts.get(name or self._pipeline.default_prompt_name)

    def _size_of(self, given: Input) -> int:
        """In tokens, by estimate."""
        if isinstance(given, list):
            return min(len(given), self.token_limit)
        characters = len(given) if isinstance(given, str) else sum(map(len, given))
        return min(2 + characters // _CHARACTERS_PER_TOKEN, self.token_limit)

    def _as_text(self, given: Any) -> Any:
        """For a model that takes media, a bare string that is an address would be opened."""
        if not self._takes_media:
            return given
        return {"text": given} if isinstance(given, str) else tuple(map(self._as_text, given))

    def _from_texts(
        self, places: list[int], texts: list[Any], prompt: str | None, role: str | None
    ) -> Batch:
        def tokenized(texts: list[Any], **options: Any) -> dict[str, Any]:
            with self._tokenizing:
                given = list(map(self._as_text, texts))
                return dict(self._pipeline.preprocess(given, prompt, task=role, **options))

        def is_cut(text: Any, count: int) -> bool:
            longer = {"text": {"max_length": count + 1}}
            return _token_counts(tokenized([text], processing_kwargs=longer))[0] > count

        counts = _token_counts(features := tokenized(texts))
        limit = getattr(self._pipeline[0], f"{role}_length", None) or self.token_limit
        rows = zip(places, texts, counts, strict=True)
        cut = [place for place, text, count in rows if count >= limit and is_cut(text, count)]
        return Batch(places, features, counts, cut)

    def _from_ids(self, places: list[int], rows: list[Any]) -> Batch:
        tokenizer = self._pipeline.tokenizer
        if not hasattr(tokenizer, "pad"):
            raise ApiError(400, f"{self.name} takes only text.", "input")
        if not all(0 <= min(row) <= max(row) < len(tokenizer) for row in rows):
            raise ApiError(
                400,
                f"Token ids must be from 0 to {len(tokenizer) - 1}. Send text, or ids of this "
                "model's tokenizer. In LangChain, set check_embedding_ctx_length=False.",
                "input",
            )
        kept = [row[: self.token_limit] for row in rows]
        features = dict(tokenizer.pad({"input_ids": kept}, return_tensors="pt", verbose=False))
        cut = [place for place, row, ids in zip(places, rows, kept, strict=True) if row != ids]
        return Batch(places, features, list(map(len, kept)), cut)

    def batches(self, inputs: Sequence[Input], prompt: str | None, role: str | None) -> list[Batch]:
        """Tokenizes inputs of one kind. Those of like length go together, to save padding."""
        sizes = list(map(self._size_of, inputs))
        order, batches = sorted(range(len(inputs)), key=lambda place: -sizes[place]), []
        while order:
            count = max(1, _BATCH_TOKENS // sizes[order[0]])
            places, order = order[:count], order[count:]
            given = [inputs[place] for place in places]
            if isinstance(given[0], list):
                batches.append(self._from_ids(places, given))
            else:
                batches.append(self._from_texts(places, given, prompt, role))
        return batches

    @torch.no_grad()
    def run(self, batch: Batch, role: str | None, dimensions: int | None = None) -> torch.Tensor:
        """[inputs, size] of vectors, or [inputs, 1] of scores."""
        pipeline = self._pipeline
        output = pipeline(dict(batch.features), **{"task": role} if role else {})
        if self._task == "reranking":
            return pipeline.activation_fn(output["scores"].float()).view(-1, 1)  # type: ignore[no-any-return]
        whole: torch.Tensor = output["sentence_embedding"].float()
        vectors = whole[:, : dimensions or pipeline.truncate_dim]
        is_normalized = type(pipeline[-1]).__name__ == "Normalize"
        return nn.functional.normalize(vectors) if is_normalized and dimensions else vectors


def _on_adding_module(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A pipeline casts its later modules to the dtype of the first parameter. In a reranker that
    is a language model, that would be the packed embedding."""
    if isinstance(child, SavesLowBit):
        put_floats_first(child)


def load_pipeline(path: str, task: Task, format: str | None, trust_remote_code: bool) -> Any:
    """`format` is None for a checkpoint that is quantized already."""
    try:
        from sentence_transformers import CrossEncoder, SentenceTransformer
    except ImportError as error:
        raise ImportError(f"{error}. In the checkout, run: pip install '.[serve]'") from None
    with register_module_module_registration_hook(_on_adding_module):
        return (SentenceTransformer if task == "embedding" else CrossEncoder)(
            path,
            device="cpu",
            trust_remote_code=trust_remote_code,
            local_files_only=os.path.isdir(path),
            model_kwargs={"quantization_config": LowBitConfig(format)} if format else {},
        )
