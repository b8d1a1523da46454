"""A request of OpenAI's Responses API, and the chat that it stands for."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from ..fields import BY_TYPE, ApiError, Echoed, Fields, Json, List, validate
from ..protocol import (
    MOST_MESSAGES,
    MOST_TOOLS,
    ChatFields,
    ChatRequest,
    Count,
    Name,
    Reasoning,
    TopCount,
    joined_replies,
)
from .responses_tools import SEARCH, AnyTool, Toolbox, Tools, function_name


class _Text(Echoed):
    SPELLINGS = {"refusal": "text"}
    type: Literal["input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"]
    text: str


class _Image(Fields):
    IGNORED = Fields.IGNORED | {"detail"}
    type: Literal["input_image"]
    image_url: str


_Content = str | List[Annotated[_Text | _Image, BY_TYPE]]


def _parts(content: str | list[_Text | _Image]) -> str | list[Json]:
    if isinstance(content, str):
        return content
    return [
        {"type": "text", "text": part.text}
        if isinstance(part, _Text)
        else {"type": "image_url", "image_url": part.image_url}
        for part in content
    ]


def _calling(id: str, name: str, arguments: str | Json) -> Json:
    call = {"id": id, "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


class _Message(Echoed):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content

    def message(self) -> Json:
        return {"role": self.role, "content": _parts(self.content)}


class _Reasoning(Echoed):
    """What another server has encrypted is lost on this model."""

    type: Literal["reasoning"]
    content: List[_Text] = []
    summary: List[_Text] = []

    def message(self) -> Json:
        text = "\n".join(part.text for part in self.content or self.summary)
        return {"role": "assistant", "reasoning_content": text or None}


class _Call(Echoed):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""

    def message(self) -> Json:
        arguments = self.arguments if self.type == "function_call" else {"input": self.input}
        return _calling(self.call_id, function_name(self.name, self.namespace), arguments)


class _Result(Echoed):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Content

    def message(self) -> Json:
        return {"role": "tool", "tool_call_id": self.call_id, "content": _parts(self.output)}


class _SearchCall(Echoed):
    type: Literal["tool_search_call"]
    call_id: str
    arguments: Json

    def message(self) -> Json:
        return _calling(self.call_id, SEARCH, self.arguments)


class _MoreTools(Echoed):
    type: Literal["tool_search_output", "additional_tools"]
    call_id: str | None = None
    tools: Tools

    def message(self) -> Json:
        if self.type == "additional_tools":
            return {}
        names = [each["function"]["name"] for each in Toolbox(self.tools).functions()]
        return {"role": "tool", "tool_call_id": self.call_id, "content": json.dumps(names)}


_Item = _Message | _Reasoning | _Call | _Result | _SearchCall | _MoreTools


class _Conversation(Fields):
    input: Annotated[List[Annotated[_Item, BY_TYPE]], Field(max_length=3 * MOST_MESSAGES)]

    def messages(self) -> Iterator[Json]:
        """The items of one reply become one message."""
        held: Json = {}
        for message in filter(None, (item.message() for item in self.input)):
            if held.get("role") == message["role"] == "assistant":
                message = joined_replies(held, message)
            elif held:
                yield held
            held = message
        yield from filter(None, [held])


class _TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema_: Json | None = Field(default=None, alias="schema")
    strict: bool | None = None


class _TextOptions(Fields):
    IGNORED = {"verbosity"}
    format: _TextFormat = _TextFormat(type="text")


class _NamedTool(Fields):
    type: Literal["function", "custom"]
    name: Name
    namespace: Name | None = None

    def in_chat(self) -> Json:
        return {"type": "function", "function": {"name": function_name(self.name, self.namespace)}}


class _ToolSubset(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[List[_NamedTool], Field(max_length=MOST_TOOLS)]

    def in_chat(self) -> Json:
        allowed = {"mode": self.mode, "tools": [tool.in_chat() for tool in self.tools]}
        return {"type": "allowed_tools", "allowed_tools": allowed}


class ResponsesRequest(ChatFields):
    SPELLINGS = ChatFields.SPELLINGS | {"max_tokens": "max_output_tokens"}
    # max_tool_calls counts only the tools that OpenAI runs.
    IGNORED = ChatFields.IGNORED | {"stream_options", "max_tool_calls"}
    NEUTRAL = ChatFields.NEUTRAL | {"background": [False], "context_management": [[]]}

    # Checked in `as_chat`, together with the stored items before them.
    input: Annotated[List[Json], Field(max_length=3 * MOST_MESSAGES)] = []
    instructions: str | None = None
    previous_response_id: Annotated[str, Field(max_length=128)] | None = None
    store: bool = True
    metadata: Json = {}
    max_output_tokens: Count | None = None
    tools: Tools = []
    tool_choice: (
        Literal["none", "auto", "required"] | Annotated[_NamedTool | _ToolSubset, BY_TYPE]
    ) = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: _TextOptions = _TextOptions()
    include: List[str] = []
    top_logprobs: TopCount = 0
    truncation: Literal["disabled", "auto"] = "disabled"

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    def as_chat(self, items: list[Json]) -> tuple[ChatRequest, Toolbox]:
        """`items` are the whole conversation."""
        conversation = validate(_Conversation, {"input": items})
        tools: list[AnyTool] = [*self.tools]
        tools += (
            t for item in conversation.input if isinstance(item, _MoreTools) for t in item.tools
        )
        toolbox, choice, format = Toolbox(tools), self.tool_choice, self.text.format
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if not (messages := [*system, *conversation.messages()]):
            raise ApiError(400, "input: Field required.", "input")
        if (format.type == "json_schema") != (format.schema_ is not None):
            raise ApiError(400, 'text.format has a schema if its type is "json_schema".', "text")
        fields = self.as_chat_fields() | {
            "messages": messages,
            "max_tokens": self.max_output_tokens,
            "tools": list(toolbox.functions()) or None,
            "tool_choice": choice if isinstance(choice, str) else choice.in_chat(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning": self.reasoning,
            "logprobs": bool(self.top_logprobs) or "message.output_text.logprobs" in self.include,
            "top_logprobs": self.top_logprobs,
        }
        if format.type != "text":
            fields["response_format"] = {"type": format.type, "schema": format.schema_}
        return validate(ChatRequest, fields), toolbox

    def settings(self) -> Json:
        """What a response repeats of its request."""
        names = {"instructions", "previous_response_id", "store", "metadata", "max_output_tokens"}
        names |= {"temperature", "top_p", "parallel_tool_calls", "top_logprobs", "truncation"}
        nested = self.model_dump(
            include={"tools", "tool_choice", "text"}, exclude_none=True, by_alias=True
        )
        reasoning = {"effort": self.reasoning.effort, "summary": self.reasoning.summary}
        return self.model_dump(include=names) | nested | {"reasoning": reasoning}
