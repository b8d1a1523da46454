"""Text into tokens and back, in llama.cpp's spelling and in vLLM's."""

from typing import Annotated, Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response
from pydantic import Field

from ..fields import ApiError, Fields, Json, List, validate
from ..planner import Planner
from ..prompts import MOST_COUNTED_CHARACTERS
from ..protocol import ChatRequest
from ..service import service_of

router = APIRouter()

_Text = Annotated[str, Field(max_length=MOST_COUNTED_CHARACTERS)]
_CHAT_FIELDS = {"messages", "tools", "chat_template_kwargs", "continue_final_message"}


class _TokenizeRequest(Fields):
    SPELLINGS = {"add_special": "add_special_tokens"}
    NEUTRAL = {"add_generation_prompt": [True]}

    model: str | None = None
    content: _Text | None = None  # llama.cpp's, which gets no first token unless it asks
    prompt: _Text | None = None  # vLLM's, which is tokenized as a completion's prompt is
    add_special_tokens: bool | None = None
    parse_special: bool = True
    with_pieces: bool = False
    return_token_strs: bool = False
    messages: Any = None
    tools: Any = None
    chat_template_kwargs: Any = None
    continue_final_message: Any = None


class _DetokenizeRequest(Fields):
    model: str | None = None
    tokens: List[int]


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


def _tokenized(request: _TokenizeRequest, planner: Planner) -> Response:
    if [request.content, request.prompt, request.messages].count(None) != 2:
        raise ApiError(400, "Send one of content, prompt and messages.", "prompt")
    if request.messages is not None:
        ids = planner.chat_tokens(validate(ChatRequest, request.model_dump(include=_CHAT_FIELDS)))
    else:
        adds = request.add_special_tokens
        adds = request.prompt is not None if adds is None else adds
        text = request.content or request.prompt or ""
        ids = planner.text_tokens(text, adds, request.parse_special)
    body: Json = {"tokens": ids, "count": len(ids), "max_model_len": planner.limit}
    if request.with_pieces:
        body["tokens"] = [{"id": id, "piece": _piece(planner.token_bytes(id))} for id in ids]
    if request.return_token_strs:
        body["token_strs"] = planner.tokenizer.convert_ids_to_tokens(ids)
    return JSONResponse(body)


@router.post("/tokenize")
async def tokenize(http: Request) -> Response:
    service = service_of(http)
    request, _ = await service.read(http, _TokenizeRequest)
    return await service.ask_planner(request.model, lambda planner: _tokenized(request, planner))


@router.post("/detokenize")
async def detokenize(http: Request) -> Json:
    service = service_of(http)
    request, _ = await service.read(http, _DetokenizeRequest)

    def decode(planner: Planner) -> Json:
        size = len(planner.tokenizer)
        if not all(0 <= token < size for token in request.tokens):
            raise ApiError(400, f"Token ids must be from 0 to {size - 1}.", "tokens")
        return dict.fromkeys(["content", "prompt"], planner.tokenizer.decode(request.tokens))

    return await service.ask_planner(request.model, decode)


@router.get("/tokenizer_info")
async def tokenizer_info(http: Request, model: str | None = None) -> Json:
    """With it, lm-eval needs no copy of the tokenizer."""
    names = "bos_token", "eos_token", "pad_token", "chat_template"
    return await service_of(http).ask_planner(
        model, lambda planner: {name: getattr(planner.tokenizer, name) for name in names}
    )
