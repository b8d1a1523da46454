"""The requests that the server takes. A field that is not here is refused."""

from itertools import islice
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import from_json

MOST_CHOICES = 16

_Item = TypeVar("_Item")
# pydantic would describe every bad item, at a thousand times the size of the body.
_List = Annotated[list[_Item], Field(fail_fast=True)]


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _shorten(cls, given: Any) -> Any:
        """Of an object with more keys than there are fields, a few suffice to refuse it."""
        if isinstance(given, dict) and len(given) > (count := len(cls.model_fields)):
            return dict(islice(given.items(), count + 1))
        return given


class TextPart(Fields):
    type: Literal["text"]
    text: str


class FunctionCall(Fields):
    name: str
    arguments: str


class ToolCall(Fields):
    id: str | None = None
    index: int | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | _List[TextPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: _List[ToolCall] | None = None
    tool_call_id: str | None = None
    # Clients send a reply back as they got it, with these empty.
    refusal: None = None
    audio: None = None
    function_call: None = None
    annotations: Annotated[list[Any], Field(max_length=0)] | None = None


class Function(Fields):
    name: Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Fields):
    type: Literal["function"]
    function: Function


class JsonSchema(Fields):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None  # a schema is always enforced


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(Fields):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Bias = Annotated[float, Field(ge=-100, le=100)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_Count = Annotated[int, Field(ge=1, le=2**31)]


class GenerationRequest(Fields):
    model: str | None = None  # any name is accepted
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_progress: bool | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] | None = None
    max_tokens: _Count | None = None
    stop: _Stop | Annotated[_List[_Stop], Field(max_length=16)] | None = None
    ignore_eos: bool | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[int, Field(ge=-1, le=2**31)] | None = None
    min_p: _Share | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[dict[str, _Bias], Field(fail_fast=True)] | None = None
    response_format: ResponseFormat | None = None
    lookahead: int | None = None
    # These describe the caller, and ask for nothing.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    store: Literal[False] | None = None
    service_tier: Literal["auto", "default"] | None = None

    @property
    def replies(self) -> int:
        return self.n or 1


class ChatRequest(GenerationRequest):
    messages: Annotated[_List[ChatMessage], Field(min_length=1, max_length=4096)]
    max_completion_tokens: _Count | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    tools: Annotated[_List[Tool], Field(max_length=128)] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None


def _as_prompts(given: Any) -> list[Any]:
    is_many = isinstance(given, list) and given and isinstance(given[0], str | list)
    return given if is_many else [given]


class CompletionRequest(GenerationRequest):
    prompt: str | _List[str] | _List[int] | _List[_List[int]]
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    echo: bool | None = None
    best_of: Literal[1] | None = None
    suffix: None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _count_first(cls, given: Any, info: ValidationInfo) -> Any:
        if len(_as_prompts(given)) * (info.data.get("n") or 1) > MOST_CHOICES:
            raise ApiError(400, f"A request may ask for {MOST_CHOICES} replies at most.", "prompt")
        return given

    @property
    def prompts(self) -> list[Any]:
        """Texts, or lists of token ids."""
        return _as_prompts(self.prompt)

    @property
    def replies(self) -> int:
        return len(self.prompts) * (self.n or 1)


Request = TypeVar("Request", bound=Fields)
_PROBLEMS = {
    "extra_forbidden": "This server does not support it",
    "model_type": "Input should be an object",
}


def parse(kind: type[Request], body: bytes) -> Request:
    try:
        fields = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as invalid_json:
        raise ApiError(400, f"The body: Invalid JSON: {invalid_json}.") from None
    try:
        return kind.model_validate(fields)
    except ValidationError as invalid:
        # Of a union's alternatives, the one that got furthest says most.
        error = max(
            invalid.errors(), key=lambda each: (len(each["loc"]), each["type"] != "missing")
        )
        path = [str(part)[:64] for part in error["loc"] if "[" not in str(part)]
        problem = _PROBLEMS.get(error["type"], error["msg"])
        message = f"{'.'.join(path) or 'The body'}: {problem}."
        raise ApiError(400, message, path[0] if path else None) from None
