"""From tools, response_format and stop to a reply's prompt, constraints and reader."""

from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import Any

from ..batching.job import decode_continuation
from ..generation.runtime import LanguageModel
from ..replies.options import end_ids
from ..syntax.reader import MessageReader, Reader
from ..syntax.steering import Constraint, Follower, Grammars, MessageConstraint
from ..syntax.tool import answer_schema, offered_tools
from .dialect import Dialect
from .history import Message
from .tools import in_template_form, with_tools

_PROMPT_END_TOKENS = 64
# The options of `Chat` and `generate_many` that are a ReplyPlan's.
_PLAN_OPTIONS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "response_format",
    "stop",
    "separate_reasoning",
)


def _as_strings(stop: Any) -> list[str]:
    stops = [stop] if isinstance(stop, str) else [] if stop is None else stop
    if not (isinstance(stops, list | tuple) and all(isinstance(s, str) and s for s in stops)):
        raise ValueError(f"stop must be a string or a list of them, none empty: {stop!r:.200}")
    return list(stops)


def _grammar_module() -> Any:
    if find_spec("llguidance") is None:
        raise ImportError(
            "response_format, tool_choice and strict tools need llguidance: pip install llguidance"
        )
    from ..syntax import reply_grammars

    return reply_grammars


def byte_vocabulary(
    model: LanguageModel, dialect: Dialect, stop_ids: list[int], marker_ids: Iterable[int] = ()
) -> Any:
    """llguidance's view of the tokenizer."""
    _grammar_module()
    from ..syntax import grammar

    size = model.config.get_text_config(decoder=True).vocab_size
    return grammar.byte_vocabulary(dialect.tokenizer, size, sorted(stop_ids), marker_ids)


def _extended(options: dict[str, Any], name: str, *more: Any) -> dict[str, Any]:
    given = options.get(name) or []
    return options | {name: [*([given] if isinstance(given, str) else given), *more]}


def take_plan_options(options: dict[str, Any]) -> dict[str, Any]:
    """Removes them from `options`."""
    return {name: options.pop(name) for name in _PLAN_OPTIONS if name in options}


class TextPlan:
    """For a text that is continued."""

    grammars: Grammars | None = None
    is_read = False  # whether the text of `decode` is for a MessageReader only

    def __init__(
        self, model: LanguageModel, dialect: Dialect, response_format: Any = None, stop: Any = None
    ) -> None:
        self._stops, self.stop_ids = _as_strings(stop), dialect.text_stop_ids()
        self.decode: Callable[[list[int]], str] = decode_continuation(dialect.tokenizer)
        if (schema := answer_schema(response_format)) is not None:
            # Plain text goes on past the end of a turn, but a grammar may end with that token.
            self.stop_ids, module = dialect.stop_ids(), _grammar_module()
            vocabulary = byte_vocabulary(model, dialect, end_ids(model, self.stop_ids))
            self.grammars = Grammars(vocabulary, [module.json_grammar(None, schema, vocabulary)])

    def reader(self, prompt: list[int]) -> Reader:
        return Reader()

    def _constrained(self, options: dict[str, Any], constraint: Constraint) -> dict[str, Any]:
        assert self.grammars is not None
        if self.grammars.answers and options.get("eos_token_id") is not None:
            raise ValueError(
                "A forced call and response_format end with the model's own end tokens, so "
                "eos_token_id and ignore_eos do not go with them."
            )
        return _extended(options, "logits_processor", constraint)

    def steered(self, options: dict[str, Any], prompt: list[int]) -> dict[str, Any]:
        """The options of `generate` for one reply."""
        if self.grammars is not None:
            options = self._constrained(options, Constraint(self.grammars))
        return _extended(options, "stop_strings", *self._stops) if self._stops else options


class ReplyPlan(TextPlan):
    """For the reply to a chat. `variables` are the chat template's.

    `continued` is the start of the reply, if the prompt ends with it.
    """

    def __init__(
        self,
        model: LanguageModel,
        dialect: Dialect,
        variables: dict[str, Any],
        *,
        tools: Any = None,
        tool_choice: Any = None,
        parallel_tool_calls: bool | None = None,
        response_format: Any = None,
        stop: Any = None,
        separate_reasoning: bool | None = None,
        continued: str = "",
    ) -> None:
        self._dialect, self._variables, self._continued = dialect, variables, continued
        self._tools, self._stops = offered_tools(tools, tool_choice), _as_strings(stop)
        self._is_single = parallel_tool_calls is False or tool_choice not in (
            None,
            "auto",
            "required",
        )
        self._template, self._format = dialect.reply_format(variables)
        schema = answer_schema(response_format)
        is_needed = bool(tools or self._stops) or schema is not None
        if separate_reasoning is False and is_needed:
            raise ValueError("With tools, response_format or stop, reasoning is always separated.")
        # Special tokens are not shown, so without a reader the reasoning would run into the answer.
        is_default = separate_reasoning is None and self._format.has_special_reasoning
        self.is_read = is_needed or is_default or bool(separate_reasoning)
        self.decode = self._format.markers.decode if self.is_read else dialect.plain_text
        self.stop_ids = self._ending_ids()
        self._all_stop_ids = end_ids(model, self.stop_ids)
        must_call = bool(self._tools) and tool_choice not in (None, "auto")
        is_strict = any(tool.is_strict for tool in self._tools)
        is_guided = self._tools and self._format.syntax.is_guided and find_spec("llguidance")
        if must_call or is_strict or is_guided or schema is not None:
            self.grammars = self._compile(model, None if must_call else schema, must_call)
            self.grammars.is_strict = is_strict or schema is not None

    def _ending_ids(self) -> list[int]:
        syntax, tokenizer = self._format.syntax, self._dialect.tokenizer
        ids = self._dialect.stop_ids(self._variables)
        if not self.is_read:
            return ids
        added = tokenizer.get_added_vocab() if syntax.stops else {}
        # What ends a message in the history does not end a reply that consists of several.
        ids = [each for each in ids if each != added.get(syntax.next_message[0])]
        return ids + [added[token] for token in syntax.stops if token in added]

    def _compile(self, model: LanguageModel, schema: Any, must_call: bool) -> Grammars:
        module, format = _grammar_module(), self._format
        vocabulary = byte_vocabulary(model, self._dialect, self._all_stop_ids, format.markers.marks)
        grammars = Grammars(vocabulary)
        if self._tools:
            grammars.calls = module.calls_grammar(format, self._tools, vocabulary)
        if schema is not None:
            grammars.answers.append(module.json_grammar(format, schema, vocabulary))
        if must_call or schema is not None:
            grammars.answers += filter(None, [grammars.calls])
            grammars.reasoning = module.reasoning_grammar(format, vocabulary)
        return grammars

    def for_template(self, messages: list[Message]) -> tuple[list[Message], dict[str, Any]]:
        """The messages and the variables from which the dialect makes the prompt."""
        if not self.is_read and not self._template.shows_calls:
            return messages, self._variables
        if self.is_read:
            messages = self._dialect.with_spelled_tokens(messages, self._format.markers)
        messages = in_template_form(messages, self._template, bool(self._tools))
        if not self._tools:
            return messages, self._variables
        messages, described = with_tools(messages, self._tools, self._template)
        return messages, self._variables | described

    def _message_reader(self, prompt: list[int]) -> MessageReader:
        ending = self._format.markers.decode(prompt[-_PROMPT_END_TOKENS:])
        reasoning = self._format.open_reasoning(ending, self._continued)
        tools = {tool.name: tool.parameters for tool in self._tools}
        return MessageReader(self._format, tools, reasoning, self._stops, self._is_single)

    def reader(self, prompt: list[int]) -> Reader:
        return self._message_reader(prompt) if self.is_read else Reader()

    def steered(self, options: dict[str, Any], prompt: list[int]) -> dict[str, Any]:
        if self.is_read and (given := _extended(options, "stop_strings")["stop_strings"]):
            marked = [self._format.markers.marked(s) for s in given if isinstance(s, str)]
            options = _extended(options, "stop_strings", *marked)
        if self.grammars is None and not self._stops and not (self._is_single and self._tools):
            return options
        if (options.get("num_beams") or 1) > 1:
            raise ValueError(
                "Beams do not go with stop, response_format or tools. Remove num_beams."
            )
        reader = self._message_reader(prompt)
        follower = Follower(reader, self.decode, self._dialect.held_back)
        options = _extended(options, "stopping_criteria", follower)
        if self.grammars is None:
            return options
        constraint = MessageConstraint(self.grammars, self._format, reader, self._all_stop_ids)
        return self._constrained(options, constraint)
