"""From any API's way to ask for more or less reasoning to a model's own."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from jinja2 import TemplateError

from ..chat.template import Template
from ..syntax.forms import filled
from ..syntax.steering import Follower
from .fields import ApiError, Json
from .protocol import ChatRequest

# Variables of chat templates, each with its values for off and on.
_SWITCHES = (
    ("enable_thinking", False, True),
    ("thinking", False, True),
    ("reasoning", False, True),
    ("thinking_mode", "disabled", "enabled"),
    ("thinking_mode", "chat", "thinking"),
    ("thinking_budget", 0, -1),
    ("skip_thinking", True, False),
    ("disable_reasoning", True, False),
)
_EFFORT_VARIABLES = "reasoning_effort", "reasoning_strength", "thinking_effort"
_RANKS = {"none": 0, "no_think": 0, "minimal": 1, "low": 2, "medium": 3, "high": 4, "xhigh": 5}
_RANKS |= {"max": 6}
_USUAL_EFFORTS = "low", "medium", "high"
# Clients send these to any model. They mean nothing to a template that does not read them.
_FOR_SOME_TEMPLATES = {
    *(name for name, _, _ in _SWITCHES),
    *_EFFORT_VARIABLES,
    *("preserve_thinking", "clear_thinking", "drop_thinking", "truncate_history_thinking"),
}
_QUESTION = [{"role": "user", "content": "Hello"}]
_Value = TypeVar("_Value")


class _Wish(NamedTuple):
    is_on: bool | None
    effort: str | None
    budget: int | None  # tokens


def _agreed(values: list[_Value | None], name: str) -> _Value | None:
    given = [value for value in values if value is not None]
    if any(value != given[0] for value in given):
        raise ApiError(400, f"{name} differs from another field that sets it. Send one.", name)
    return given[0] if given else None


def _wish(request: ChatRequest) -> _Wish:
    settings, variables = request.reasoning_settings, request.chat_template_kwargs or {}
    switches = [each.enabled for each in settings]
    switches += [each.type in ("enabled", "adaptive") for each in settings if each.type]
    switches += [
        v for name in ("enable_thinking", "thinking") if type(v := variables.get(name)) is bool
    ]
    efforts = [each.effort for each in settings if each.effort not in ("auto", "default")]
    efforts += [v] if isinstance(v := variables.get("reasoning_effort"), str) else []
    is_on, effort = _agreed(switches, "enable_thinking"), _agreed(efforts, "reasoning_effort")
    budget = _agreed([each.budget_tokens for each in settings], "reasoning_budget_tokens")
    if is_on is None and (effort is not None or budget is not None):
        is_on = _RANKS.get(effort or "") != 0 and budget != 0
    return _Wish(is_on, effort, budget)


class ReasoningControls:
    """What a chat template offers. Trial prompts tell."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def _prompt(self, variables: Json) -> str | None:
        template = Template(self._tokenizer, variables)
        try:
            return str(template.prompt(template.in_its_form(_QUESTION)))
        except (TemplateError, TypeError, ValueError):
            return None

    @cached_property
    def _unused(self) -> set[str]:
        if not self._tokenizer.chat_template:
            return _FOR_SOME_TEMPLATES
        return Template(self._tokenizer, dict.fromkeys(_FOR_SOME_TEMPLATES)).unused_arguments()

    @cached_property
    def _switch(self) -> tuple[str, Any, Any] | None:
        for name, *values in _SWITCHES:
            if name not in self._unused:
                prompts = {self._prompt({name: value}) for value in values}
                if len(prompts - {None}) == 2:
                    return name, values[0], values[1]
        return None

    @cached_property
    def _efforts(self) -> tuple[str | None, list[str]]:
        """The variable, and the values that the model knows."""
        name = next((each for each in _EFFORT_VARIABLES if each not in self._unused), None)
        source = str(self._tokenizer.chat_template).replace("\\", "").replace("'", '"')
        named = [level for level in _RANKS if f'"{level}"' in source]
        known = [each for each in _RANKS if not named or each in (*named, *_USUAL_EFFORTS)]
        return name, [each for each in known if name and self._prompt({name: each}) is not None]

    def settle(self, request: ChatRequest) -> tuple[Json, int | None]:
        """The template's variables, and the most tokens that the reasoning may have."""
        given = request.chat_template_kwargs or {}
        is_on, effort, budget = _wish(request)
        if is_on is None and not given:
            return {}, None
        variables, (name, levels) = Json(), self._efforts
        if effort is not None and effort not in _RANKS and name is None:
            message = f"reasoning_effort must be one of {', '.join(_RANKS)}."
            raise ApiError(400, message, "reasoning_effort")
        if is_on is not None and self._switch:
            variables[self._switch[0]] = self._switch[2 if is_on else 1]
            effort = effort if is_on else None
        elif is_on is False:
            effort, budget = "none", 0  # the budget holds a model that cannot be told
        elif is_on and effort is None and levels and _RANKS[levels[0]] == 0:
            effort = "medium"  # "none" may be its default
        if name and effort in _RANKS and levels:
            rank = _RANKS[effort]
            # Of two that are as near, the higher. No level of reasoning becomes none at all.
            effort = min(
                levels,
                key=lambda each: (
                    rank > 0 == _RANKS[each],
                    abs(_RANKS[each] - rank),
                    -_RANKS[each],
                ),
            )
        variables |= {name: effort} if name and effort else {}
        return variables | {k: v for k, v in given.items() if k not in self._unused}, budget


class ReasoningBudget:
    """A logits processor that closes the reasoning after so many tokens."""

    def __init__(self, budget: int, follower: Follower, encode: Callable[[str], list[int]]) -> None:
        self._left, self._follower, self._encode = budget, follower, encode
        self._has_started = False
        self._closing: list[int] | None = None

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self._closing is None:
            if self._has_started:  # before that, the last of `ids` is still the prompt's
                self._follower(ids, scores)
            self._has_started = True
            if (reasoning := self._follower.reader.reasoning) is not None:
                self._left -= 1
                if self._left < 0:
                    self._closing = self._encode(filled(reasoning.closing))
        if self._closing:
            scores.fill_(-torch.inf)[0, self._closing.pop(0)] = 0
        return scores
