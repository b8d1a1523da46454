"""The tools of the Responses API. The model sees each as a function."""

import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from ..fields import BY_TYPE, ApiError, Echoed, Fields, Json, List
from ..protocol import MOST_TOOLS, Name

_TEXT_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
SEARCH = "tool_search"


class _Callable(Fields):
    # A deferred tool is shown from the start.
    IGNORED = Fields.IGNORED | {"defer_loading", "output_schema"}
    NEUTRAL = {"allowed_callers": [["direct"]], "async": [False]}
    description: str | None = None


class _Function(_Callable):
    type: Literal["function"]
    name: Name
    parameters: Json | None = None
    strict: bool | None = None

    def described(self) -> Json:
        return self.model_dump(include={"description", "parameters", "strict"})


class _Format(Fields):
    type: Literal["text", "grammar"]
    syntax: str = ""
    definition: str = ""


class _Custom(_Callable):
    """It takes a text. Its grammar is shown to the model, and not enforced."""

    type: Literal["custom"]
    name: Name
    format: _Format | None = None

    def described(self) -> Json:
        description = self.description or ""
        if (format := self.format) and format.definition:
            description += f"\nThe input follows this {format.syntax} grammar:\n{format.definition}"
        return {"description": description, "parameters": _TEXT_INPUT}


class _Search(_Callable):
    """The client looks for further tools, and sends those that it finds."""

    type: Literal["tool_search"]
    execution: Literal["client"]
    parameters: Json | None = None

    @property
    def name(self) -> str:
        return SEARCH

    def described(self) -> Json:
        return self.model_dump(include={"description", "parameters"})


class _Namespace(Fields):
    type: Literal["namespace"]
    name: Name
    description: str | None = None
    tools: Annotated[List[Annotated[_Function | _Custom, BY_TYPE]], Field(max_length=MOST_TOOLS)]


class Hosted(Echoed):
    """OpenAI would run it. Codex offers these beside its own tools, whatever the server."""

    type: Literal["web_search", "image_generation"]


AnyTool = Annotated[_Function | _Custom | _Search | _Namespace | Hosted, BY_TYPE]
Tools = Annotated[List[AnyTool], Field(max_length=MOST_TOOLS)]


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class _Offer(NamedTuple):
    tool: _Function | _Custom | _Search
    namespace: _Namespace | None = None


class Toolbox:
    def __init__(self, tools: Iterable[AnyTool]) -> None:
        self._offers: dict[str, _Offer] = {}
        self.left_out: set[str] = set()
        for tool in tools:
            if isinstance(tool, Hosted):
                self.left_out.add(tool.type)
            elif isinstance(tool, _Namespace):
                for each in tool.tools:
                    self._offers[function_name(each.name, tool.name)] = _Offer(each, tool)
            else:
                self._offers[tool.name] = _Offer(tool)
        if self.left_out and not self._offers:
            message = f"This server does not run {min(self.left_out)}. Offer a function for it."
            raise ApiError(400, message, "tools")

    def functions(self) -> Iterator[Json]:
        introduced = set[str]()
        for name, (tool, namespace) in self._offers.items():
            function = {"name": name} | tool.described()
            # The first tool of a namespace has the description of them all.
            if namespace and namespace.description and namespace.name not in introduced:
                introduced.add(namespace.name)
                function["description"] = (
                    f"{namespace.description}\n{function['description'] or ''}"
                )
            yield {"type": "function", "function": function}

    def call_item(self, call: Json, arguments: str) -> Json:
        """The fields of the output item for a function's call. `arguments` may still be empty."""
        tool, namespace = self._offers[call["function"]["name"]]
        item: Json = {"call_id": call["id"]}
        if isinstance(tool, _Search):
            given = json.loads(arguments or "{}")
            return item | {"type": "tool_search_call", "execution": "client", "arguments": given}
        item |= {"name": tool.name} | ({"namespace": namespace.name} if namespace else {})
        if isinstance(tool, _Function):
            return item | {"type": "function_call", "arguments": arguments}
        text: Any = json.loads(arguments).get("input") if arguments else ""
        return item | {
            "type": "custom_tool_call",
            "input": text if isinstance(text, str) else arguments,
        }
