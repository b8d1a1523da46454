"""What a chat template does with tools, calls, results and reasoning. Trial messages tell."""

from dataclasses import dataclass
from itertools import product
from typing import Any

from jinja2 import TemplateError

from ..syntax import detection
from ..syntax.detection import PROBE_ARGUMENTS, PROBE_NAME
from ..syntax.forms import write_value
from ..syntax.table import JSON_IN_TAGS, Syntax
from .history import Message
from .template import Template

# The shapes of a call's id that templates ask for: any, Kimi's, and Mistral's nine characters.
ANY_ID, KIMI_ID, SHORT_ID = "call_{number:024}", "functions.{name}:{number}", "call{number:05}"
_PARAMETERS = {
    "type": "object",
    "properties": {"probe_key": {"type": "string", "description": "A key."}},
    "required": ["probe_key"],
}
_DESCRIPTION, _RESULT, _THOUGHT = "Probe7description", "Probe7result", "Probe7thought"
_FUNCTION = {"name": PROBE_NAME, "description": _DESCRIPTION, "parameters": _PARAMETERS}
_QUESTION = {"role": "user", "content": "Hello"}
REASONING_KEYS = "reasoning_content", "thinking", "reasoning"


@dataclass(frozen=True)
class CallShape:
    """How a template wants an assistant's message with calls."""

    id: str = ANY_ID
    has_text_arguments: bool = False
    no_content: str | None = ""

    def call(self, id: str, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        given = write_value(arguments, "") if self.has_text_arguments else arguments
        return {"id": id, "type": "function", "function": {"name": name, "arguments": given}}


class ToolTemplate:
    def __init__(self, tokenizer: Any, chosen: str | None) -> None:
        """`chosen`: a template in place of the tokenizer's own, or the name of one."""
        self._tokenizer, self._variables = tokenizer, {"chat_template": chosen} if chosen else {}
        self._tools = [{"type": "function", "function": _FUNCTION}]
        self.shape = CallShape()
        shows_tools = _DESCRIPTION in self.render([_QUESTION], self._tools)
        own = tokenizer.chat_template
        source = (own.get(chosen, chosen) if isinstance(own, dict) else chosen) or own
        source = str(source or "").replace("\\", "")
        tokens = " ".join(token.content for token in tokenizer.added_tokens_decoder.values())
        response_template = getattr(tokenizer, "response_template", None)
        found = (
            self._syntax_of_calls()
            or detection.syntax_of_response_template(response_template)
            or detection.syntax_by_signs(f"{source} {response_template}".replace("\\", ""), True)
            or (detection.syntax_by_signs(f"{source} {tokens}", False) if shows_tools else None)
        )
        self.syntax = detection.with_reasoning(
            found or JSON_IN_TAGS, f"{source} {tokens}", response_template
        )
        # A template whose syntax we do not know is given none of these. They become plain text.
        exchange = self._exchange(self.shape, 1) if found else ""
        self.shows_tools = shows_tools and found is not None
        self.shows_calls = "probe_value" in exchange
        self.shows_results = _RESULT in exchange
        self.shows_many_calls = self._exchange(self.shape, 2).count("probe_value") > 1
        keys = (
            key
            for key in REASONING_KEYS
            if _THOUGHT in self._exchange(self.shape, 1, {key: _THOUGHT})
        )
        self.reasoning_key = next(keys, None)
        both = {self.reasoning_key: _THOUGHT, "content": "Text"}
        self.takes_text_with_reasoning = bool(
            self.reasoning_key and self._exchange(self.shape, 1, both)
        )

    def render(self, messages: list[Message], tools: list[dict[str, Any]]) -> str:
        """Empty if the template fails."""
        template = Template(self._tokenizer, self._variables | {"tools": tools})
        try:
            return template.render(template.in_its_form(messages))
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError, RecursionError):
            return ""

    def can_describe(self, tools: list[dict[str, Any]]) -> bool:
        return self.shows_tools and bool(self.render([_QUESTION], tools))

    def _exchange(self, shape: CallShape, count: int, more: dict[Any, str] | None = None) -> str:
        ids = [shape.id.format(name=PROBE_NAME, number=number) for number in range(count)]
        calls = [shape.call(id, PROBE_NAME, PROBE_ARGUMENTS) for id in ids]
        reply = {"role": "assistant", "content": shape.no_content, "tool_calls": calls}
        result = {"role": "tool", "name": PROBE_NAME, "content": _RESULT}
        results = [result | {"tool_call_id": id} for id in ids]
        return self.render([_QUESTION, reply | (more or {}), *results], self._tools)

    def _syntax_of_calls(self) -> Syntax | None:
        """Also finds the shape of messages in which the template writes a call."""
        if not (self._variables or self._tokenizer.chat_template):
            return None
        for no_content, as_text, id in product(
            ["", None], [False, True], [ANY_ID, SHORT_ID, KIMI_ID]
        ):
            shape = CallShape(id, as_text, no_content)
            rendered = self._exchange(shape, 1)
            is_shown = "probe_value" in rendered and "{'probe_key'" not in rendered
            if is_shown and (syntax := detection.syntax_of_call(rendered)):
                self.shape = shape
                return syntax
        return None
