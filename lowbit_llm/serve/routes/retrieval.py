"""OpenAI's embeddings, and reranking as Cohere and Jina have it."""

import asyncio
import base64
import secrets
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from fastapi import APIRouter, Request
from fastapi.responses import Response
from pydantic import Field
from pydantic_core import to_json

from ..fields import ApiError, Fields, List
from ..retriever import Input, Retriever
from ..service import service_of

router = APIRouter()

MOST_INPUTS, MOST_CHARACTERS, MOST_TOKENS = 2048, 2_000_000, 300_000

_InputType = Literal["query", "document", "passage", "search_query", "search_document"]
_ROLES = {"search_query": "query", "search_document": "document", "passage": "document"}


class _Retrieval(Fields):
    model: str | None = None
    user: str | None = None
    prompt_name: str | None = None
    truncate: bool = True


class EmbeddingRequest(_Retrieval):
    input: str | List[str] | List[int] | List[List[int]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Field(ge=1)] | None = None
    input_type: _InputType | None = None


class Document(Fields):
    text: str


class RerankRequest(_Retrieval):
    query: str
    documents: List[str | Document]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool | None = None


class _Computed(NamedTuple):
    rows: np.ndarray  # one for each input
    fields: dict[str, Any]  # of the response


def _check_sizes(inputs: Sequence[Input], param: str) -> None:
    """Before anything is tokenized or loaded."""
    if len(inputs) > MOST_INPUTS:
        message = f"{param} has {len(inputs)} items, and may have {MOST_INPUTS}. Send it in parts."
        raise ApiError(400, message, param)
    size = sum(sum(map(len, each)) if isinstance(each, tuple) else len(each) for each in inputs)
    if size > MOST_CHARACTERS:
        message = f"The request has over {MOST_CHARACTERS} characters. Send it in parts."
        raise ApiError(400, message, param)


async def _compute(
    http: Request,
    retriever: Retriever,
    request: _Retrieval,
    inputs: Sequence[Input],
    param: str,
    role: str | None = None,
    dimensions: int | None = None,
) -> _Computed:
    prompt = retriever.prompt_for(role, request.prompt_name)
    batches = await asyncio.to_thread(retriever.batches, inputs, prompt, role)
    counts = {
        place: n for batch in batches for place, n in zip(batch.places, batch.counts, strict=True)
    }
    tokens = sum(counts.values())
    truncated = sorted(place for batch in batches for place in batch.truncated)
    if tokens > MOST_TOKENS:
        message = f"The request has {tokens} tokens, and may have {MOST_TOKENS}. Send it in parts."
        raise ApiError(400, message, param)
    if truncated and not request.truncate:
        message = (
            f"This model's maximum context length is {retriever.token_limit} tokens, and "
            f"{param}[{truncated[0]}] has more. Shorten it, or leave out truncate."
        )
        raise ApiError(400, message, param, "context_length_exceeded")
    if empty := [place for place, count in counts.items() if not count]:
        raise ApiError(400, f"{param}[{min(empty)}] has no tokens. Give some text.", param)
    rows = np.empty((len(inputs), dimensions or retriever.size), "<f4")
    worker = service_of(http).hosts.worker
    for batch in batches:
        if await http.is_disconnected():
            raise ApiError(400, "The client has left.")
        run = partial(retriever.run, batch, role, dimensions)
        rows[batch.places] = (await asyncio.wrap_future(worker.call(run))).numpy()
    if not np.isfinite(rows).all():
        raise ApiError(500, f"{retriever.name} gave NaN or infinity. Its weights may be damaged.")
    http.state.model, http.state.usage = retriever.name, (tokens, 0, 0)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return _Computed(rows, {"model": retriever.name, "usage": usage, "truncated": truncated})


def _embeddings_json(computed: _Computed, in_base64: bool) -> bytes:
    """Row by row, since one call for millions of numbers would hold up every other thread."""
    items = (
        {
            "object": "embedding",
            "index": index,
            "embedding": base64.b64encode(row.data).decode() if in_base64 else row.tolist(),
        }
        for index, row in enumerate(computed.rows)
    )
    data = b",".join(map(to_json, items))
    return b'{"object":"list","data":[%b],%b' % (data, to_json(computed.fields)[1:])


@router.post("/v1/embeddings")
async def embeddings(http: Request) -> Response:
    service = service_of(http)
    request, _ = await service.read(http, EmbeddingRequest)
    given: Any = request.input
    inputs = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
    _check_sizes(inputs, "input")
    if [] in inputs:
        raise ApiError(400, "input has an empty list. Give some text.", "input")
    if isinstance(inputs[0], list) and (request.prompt_name or request.input_type):
        raise ApiError(400, "Token ids get no prompt. Send text, or no prompt.", "input")
    role = request.input_type and _ROLES.get(request.input_type, request.input_type)
    async with service.hosts.use(request.model, "embedding") as retriever:
        if (request.dimensions or 0) > retriever.size:
            message = f"{retriever.name} has {retriever.size} dimensions. Ask for no more."
            raise ApiError(400, message, "dimensions")
        computed = await _compute(
            http, retriever, request, inputs, "input", role, request.dimensions
        )
    body = await asyncio.to_thread(_embeddings_json, computed, request.encoding_format == "base64")
    return Response(body, media_type="application/json")


@router.post("/v1/rerank")
@router.post("/v2/rerank")
@router.post("/rerank")
async def rerank(http: Request) -> Response:
    service = service_of(http)
    request, _ = await service.read(http, RerankRequest)
    texts = [each if isinstance(each, str) else each.text for each in request.documents]
    pairs = [(request.query, text) for text in texts]
    _check_sizes(pairs, "documents")
    async with service.hosts.use(request.model, "reranking") as retriever:
        rows, fields = await _compute(http, retriever, request, pairs, "documents")
    scores = rows[:, 0].tolist()
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({} if request.return_documents is False else {"document": {"text": texts[index]}})
        for index in sorted(range(len(texts)), key=lambda index: -scores[index])[: request.top_n]
    ]
    body = {"id": f"rerank-{secrets.token_hex(12)}", "results": results} | fields
    return Response(to_json(body), media_type="application/json")
