"""A request of Anthropic's Messages API, and the chat that it stands for."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from ..fields import BY_TYPE, ApiError, Echoed, Fields, Json, List, validate
from ..protocol import (
    MOST_MESSAGES,
    MOST_TOOLS,
    ChatFields,
    ChatRequest,
    Count,
    Name,
    Reasoning,
    Stops,
    joined_replies,
)

# Claude Code starts its system prompt with a block that differs for each conversation. It is for
# Anthropic's billing, and would keep all that follows from being found in a cache.
_ATTRIBUTION = "x-anthropic-billing-header:"


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


class _Text(Echoed):
    type: Literal["text"]
    text: str

    def part(self) -> Json:
        return _text(self.text)


class _Base64(Fields):
    type: Literal["base64"]
    media_type: str
    data: str


class _Url(Fields):
    type: Literal["url"]
    url: str


class _Image(Fields):
    type: Literal["image"]
    source: Annotated[_Base64 | _Url, BY_TYPE]

    def part(self) -> Json:
        source = self.source
        url = source.url if isinstance(source, _Url) else f"data:;base64,{source.data}"
        return {"type": "image_url", "image_url": url}


class _PlainText(Fields):
    IGNORED = {"media_type"}
    type: Literal["text"]
    data: str


class _Document(Fields):
    NEUTRAL = {"citations": [{"enabled": False}]}
    type: Literal["document"]
    source: _PlainText
    title: str = ""
    context: str = ""

    def part(self) -> Json:
        return _text("\n".join(filter(None, [self.title, self.context, self.source.data])))


class _ToolReference(Fields):
    """It would load a deferred tool. Here the model sees all tools from the start."""

    type: Literal["tool_reference"]
    tool_name: str

    def part(self) -> Json:
        return _text(self.tool_name)


class _Thinking(Echoed):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(Echoed):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _ToolResult(Fields):
    NEUTRAL = {"status": ["completed"]}
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | List[Annotated[_Text | _Image | _Document | _ToolReference, BY_TYPE]] = ""
    is_error: bool = False

    def message(self) -> Json:
        given = self.content
        parts = [_text(given)] if isinstance(given, str) else [block.part() for block in given]
        parts = [_text("Error:")] * self.is_error + parts
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": parts}


class _OutputFormat(Fields):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class _OutputConfig(Fields):
    effort: str | None = None
    format: _OutputFormat | None = None


_Block = Annotated[_Text | _Image | _Document | _Thinking | _ToolUse | _ToolResult, BY_TYPE]


class _Message(Fields):
    NEUTRAL = {"clear_at": ["never"]}
    role: Literal["user", "assistant", "system"]
    content: str | List[_Block]
    output_config: _OutputConfig | None = None  # from this message on

    @classmethod
    def _is_echoed(cls, given: Json) -> bool:
        return given.get("role") == "assistant"

    def messages(self) -> Iterator[Json]:
        if isinstance(self.content, str):
            yield {"role": self.role, "content": self.content}
            return
        parts, thoughts, calls = [], [], []
        for block in self.content:
            is_assistants = isinstance(block, _Thinking | _ToolUse)
            is_misplaced = is_assistants != (self.role == "assistant")
            if is_misplaced and (is_assistants or isinstance(block, _ToolResult)):
                problem = f"A {block.type} block cannot be in a message with the role {self.role}."
                raise ApiError(400, problem, "messages")
            if isinstance(block, _ToolResult):
                yield block.message()
            elif isinstance(block, _Thinking):
                thoughts.append(block.thinking)
            elif isinstance(block, _ToolUse):
                function = {"name": block.name, "arguments": block.input}
                calls.append({"id": block.id, "function": function})
            else:
                parts.append(block.part())
        if parts or self.role == "assistant":
            more = {"reasoning_content": "\n".join(thoughts) or None, "tool_calls": calls or None}
            yield {"role": self.role, "content": parts} | more


class _Tool(Fields):
    IGNORED = Fields.IGNORED | {"defer_loading", "eager_input_streaming"}
    NEUTRAL = {"type": ["custom"], "allowed_callers": [["direct"]]}

    name: Name
    description: str | None = None
    input_schema: Json
    input_examples: List[Json] = []
    strict: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _require_own(cls, given: Any) -> Any:
        if isinstance(given, dict) and (kind := given.get("type")) not in (None, "custom"):
            raise ValueError(f"This server has no tool {kind!r:.64}. Give tools an input_schema")
        return given

    def function(self) -> Json:
        examples = [f"Example: {json.dumps(x, ensure_ascii=False)}" for x in self.input_examples]
        description = "\n".join(filter(None, [self.description, *examples])) or None
        function = {"name": self.name, "description": description, "parameters": self.input_schema}
        return {"type": "function", "function": function | {"strict": self.strict}}


class _ToolChoice(Fields):
    type: Literal["auto", "any", "none", "tool"]
    name: Name | None = None
    disable_parallel_tool_use: bool = False

    def chat_fields(self) -> Json:
        if (self.type == "tool") != (self.name is not None):
            raise ApiError(400, 'tool_choice has a name if its type is "tool".', "tool_choice")
        named = {"type": "function", "function": {"name": self.name}}
        choice = {"any": "required", "tool": named}.get(self.type, self.type)
        parallel = False if self.disable_parallel_tool_use else None
        return {"tool_choice": choice, "parallel_tool_calls": parallel}


class _KeptTurns(Fields):
    type: Literal["thinking_turns"]
    value: Count


class _ClearThinking(Fields):
    type: Literal["clear_thinking_20251015"]
    keep: _KeptTurns = _KeptTurns(type="thinking_turns", value=1)

    @model_validator(mode="before")
    @classmethod
    def _all_is_many(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("keep") in ("all", {"type": "all"}):
            return given | {"keep": {"type": "thinking_turns", "value": MOST_MESSAGES}}
        return given

    def apply(self, messages: list[Json]) -> None:
        """A turn runs from one question to the next, through any calls."""
        turns, is_counted = 0, False
        for message in reversed(messages):
            if message.get("reasoning_content"):
                turns, is_counted = turns + (not is_counted), True
                if turns > self.keep.value:
                    del message["reasoning_content"]
            is_counted &= message["role"] != "user"


class _ContextManagement(Fields):
    edits: Annotated[List[_ClearThinking], Field(max_length=1)] = []


class MessagesRequest(ChatFields):
    IGNORED = ChatFields.IGNORED | {
        *("anthropic_version", "anthropic_beta", "betas", "billing_policy", "diagnostics"),
        *("fallbacks", "safeguards", "server_timeout_minutes"),
    }
    NEUTRAL = ChatFields.NEUTRAL | {"mcp_servers": [[]]}

    messages: Annotated[List[_Message], Field(min_length=1, max_length=MOST_MESSAGES)]
    system: str | List[_Text] = ""
    max_tokens: Count | None = None
    stop_sequences: Stops | None = None
    tools: Annotated[List[_Tool], Field(max_length=MOST_TOOLS)] = []
    tool_choice: _ToolChoice | None = None
    thinking: Reasoning | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _OutputFormat | None = None
    context_management: _ContextManagement = _ContextManagement()
    thread: Json | None = None

    @field_validator("thread")
    @classmethod
    def _refuse_thread(cls, given: Json) -> Json:
        """By this code, the tool runner of Anthropic's SDK knows to go on without a thread."""
        problem = "This server holds no threads. Leave out thread, and send all messages."
        raise ApiError(400, problem, "thread", "thread_unsupported_request")

    def _messages(self) -> list[Json]:
        texts = [self.system] if isinstance(self.system, str) else [b.text for b in self.system]
        if texts and texts[0].startswith(_ATTRIBUTION):
            texts[0] = texts[0].partition("\n")[2]
        system = "\n\n".join(filter(None, texts))
        messages = [{"role": "system", "content": system}] if system else []
        for message in (each for given in self.messages for each in given.messages()):
            # A client may send each block of one reply as a message.
            if messages and messages[-1]["role"] == message["role"] == "assistant":
                message = joined_replies(messages.pop(), message)
            messages.append(message)
        for edit in self.context_management.edits:
            edit.apply(messages)
        return messages

    def as_chat(self) -> ChatRequest:
        configs = [self.output_config, *filter(None, (m.output_config for m in self.messages))]
        format, messages = self.output_config.format or self.output_format, self._messages()
        last = messages[-1] if messages else {}
        fields = self.as_chat_fields() | {
            "messages": messages,
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tools": [tool.function() for tool in self.tools] or None,
            "thinking": self.thinking,
            "reasoning_effort": next((c.effort for c in reversed(configs) if c.effort), None),
            "json_schema": format.schema_ if format else None,
        }
        if self.continue_final_message is None and not last.get("tool_calls"):
            fields["continue_final_message"] = last.get("role") == "assistant"
        choice = self.tool_choice.chat_fields() if self.tool_choice else {}
        return validate(ChatRequest, fields | choice)
