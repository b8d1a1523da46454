"""Each family's syntax, as data. The reader, the grammars and the prompts are all made from it.

A form is the text that a model writes. `$name`, `$arguments`, `$key` and `$value` stand for the
parts of a call, `$id` for a word that we do not need, and `$is_string` for true or false. White
space may vary. `~` is a place where there may be some, though none is usual.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Reasoning:
    opening: str
    closing: str
    is_content: bool = False  # the template takes it back as a part of the message's content


@dataclass(frozen=True)
class Syntax:
    """A reply's calls are `opening`, calls with `separator` between them, and `closing`."""

    calls: tuple[str, ...]  # the usual form first
    opening: str = ""
    separator: str = ""
    closing: str = ""
    # The form of one argument, in which a string has no quotes if the form closes the value.
    # Without it, the arguments are one object.
    argument: str = ""
    quote: str = ""  # encloses strings, which then have no escapes. Keys have no quotes.
    reasoning: tuple[Reasoning, ...] = ()
    # For replies that consist of several messages: what comes between two, and what opens one
    # that is for the user.
    next_message: tuple[str, str] = ("", "")
    answers: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    stops: tuple[str, ...] = ()  # tokens that end a reply, though many configs do not list them
    signs: tuple[str, ...] = ()  # of a template in this syntax, if they are not just its tags
    call_ends_reasoning: bool = False
    # Small models write it, and need a grammar even for tools that are not strict.
    is_guided: bool = False

    @property
    def has_raw_values(self) -> bool:
        return bool(self.argument.partition("$value")[2])

    @property
    def forms(self) -> list[str]:
        reasoning = [form for each in self.reasoning for form in (each.opening, each.closing)]
        between = self.opening, self.separator, self.closing, self.argument, self.quote
        return [*self.calls, *between, *reasoning, *self.next_message, *self.answers, *self.ignored]


THINK = Reasoning("<think>", "</think>")
REASONING = (
    THINK,
    Reasoning("[THINK]", "[/THINK]", is_content=True),
    Reasoning("<|channel>thought", "<channel|>"),
    Reasoning("<|START_THINKING|>", "<|END_THINKING|>"),
    *(
        Reasoning(f"<{tag}>", f"</{tag}>")
        for tag in ("seed:think", "mm:think", "ifm|think", "think:opensource")
    ),
)


def json_calls(
    before: str = "", after: str = "", name: str = "name", arguments: str = "arguments"
) -> tuple[str, ...]:
    members = f'"{name}"~: "$name"', f'"{arguments}"~: $arguments'
    return tuple(before + "{~" + "~, ".join(members[::way]) + "~}" + after for way in (1, -1))


def _listed(opening: str, closing: str, *calls: str) -> Syntax:
    return Syntax(calls or json_calls(), f"{opening}~[", ", ", f"]~{closing}")


def _invoke(opening: str, closing: str, prefix: str = "", attribute: str = "") -> Syntax:
    return Syntax(
        (f'<{prefix}invoke name="$name">\n$arguments</{prefix}invoke>',),
        f"{opening}\n",
        "\n",
        f"\n{closing}",
        argument=f'<{prefix}parameter name="$key"{attribute}>$value</{prefix}parameter>\n',
    )


def _arg_tags(tag: str = "{}", after_name: str = "") -> Syntax:
    call, key, value = (tag.format(name) for name in ("tool_call", "arg_key", "arg_value"))
    return Syntax(
        (f"<{call}>~$name{after_name}\n$arguments</{call}>",),
        separator="\n",
        argument=f"<{key}>$key</{key}>\n<{value}>$value</{value}>\n",
    )


def _deepseek(call: str) -> Syntax:
    calls = (f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>",)
    return Syntax(calls, "<｜tool▁calls▁begin｜>", "", "<｜tool▁calls▁end｜>")


def _dsml(tag: str) -> Syntax:
    return _invoke(f"<｜DSML｜{tag}>", f"</｜DSML｜{tag}>", "｜DSML｜", ' string="$is_string"')


_FUNCTION = "<function=$name>\n$arguments</function>"
_PYTHON, _KEYWORD = "$name($arguments)", "$key~=~$value"
_HARMONY_HEADS = [
    f"{address}{kind}~<|message|>$arguments"
    for channel in ("commentary", "analysis")
    for address in (
        f"<|channel|>{channel} to=functions.$name",
        f" to=functions.$name~<|channel|>{channel}",
    )
    for kind in (" <|constrain|>~json", " json", " code", "")
]
_LLAMA = '"name"~: "$name"~, "parameters"~: $arguments~}'

# Also for a model that has no syntax of its own.
JSON_IN_TAGS = Syntax(json_calls("<tool_call>~", "~</tool_call>"), separator="\n", is_guided=True)

SYNTAXES = {
    "JSON in tags": JSON_IN_TAGS,
    "Qwen XML": Syntax(
        (f"<tool_call>\n{_FUNCTION}\n</tool_call>", f"{_FUNCTION}\n</tool_call>"),
        separator="\n",
        argument="<parameter=$key>\n$value\n</parameter>\n",
        call_ends_reasoning=True,
    ),
    "Seed": Syntax(
        (f"<seed:tool_call>\n{_FUNCTION}\n</seed:tool_call>",),
        separator="\n",
        argument="<parameter=$key>$value</parameter>\n",
    ),
    "GLM": replace(_arg_tags(), stops=("<|observation|>", "<|user|>")),
    "Hy3": replace(
        _arg_tags("{}:opensource", "<tool_sep:opensource>"),
        opening="<tool_calls:opensource>\n",
        closing="\n</tool_calls:opensource>",
    ),
    "K2 Horizon": replace(
        _arg_tags("ifm|{}"), opening="<ifm|tool_calls>\n", closing="\n</ifm|tool_calls>"
    ),
    "Gemma 4": Syntax(
        ("<|tool_call>~call:$name~$arguments~<tool_call|>",),
        quote='<|"|>',
        stops=("<|tool_response>", "<turn|>"),
    ),
    "Harmony": Syntax(
        tuple(_HARMONY_HEADS),
        separator="<|end|><|start|>assistant",
        reasoning=(Reasoning("<|channel|>analysis<|message|>", "<|end|>"),),
        next_message=("<|end|>", "<|start|>assistant"),
        answers=("<|channel|>final<|message|>", "<|channel|>final <|constrain|>~$id<|message|>"),
        ignored=("<|channel|>commentary<|message|>",),
        stops=("<|call|>", "<|return|>"),
        signs=("<|channel|>", "<|message|>"),
    ),
    "Mistral": Syntax(("[TOOL_CALLS]~$name~[ARGS]~$arguments",)),
    "Mistral with ids": Syntax(
        ("[TOOL_CALLS]~$name~[CALL_ID]$id[ARGS]~$arguments", "[TOOL_CALLS]~$name~[ARGS]~$arguments")
    ),
    "Mistral list": _listed(
        "[TOOL_CALLS]",
        "",
        *json_calls(),
        '{~"name"~: "$name"~, "arguments"~: $arguments~, "id": "$id"~}',
    ),
    "Llama": Syntax(
        tuple(
            tag + "{~" + kind + _LLAMA
            for tag in ("", "<|python_tag|>~")
            for kind in ("", '"type"~: "function"~, ')
        ),
        separator="\n",
        stops=("<|eom_id|>", "<|eot_id|>"),
        signs=('"parameters": dictionary of argument',),
    ),
    "Llama function tags": Syntax(
        ("<function=$name>~$arguments~</function>",), stops=("<|eom_id|>",), signs=("<function=",)
    ),
    "Python list": replace(_listed("", "", _PYTHON), argument=_KEYWORD, signs=("[func_name1(",)),
    "LFM": replace(_listed("<|tool_call_start|>", "<|tool_call_end|>", _PYTHON), argument=_KEYWORD),
    "OLMo": Syntax((_PYTHON,), "<function_calls>", "\n", "</function_calls>", _KEYWORD),
    "DeepSeek-V3.1": _deepseek("$name<｜tool▁sep｜>~$arguments~"),
    "DeepSeek-V3": _deepseek("function<｜tool▁sep｜>$name\n```json\n$arguments\n```"),
    "DeepSeek-V3.2": _dsml("function_calls"),
    "DeepSeek-V4": _dsml("tool_calls"),
    "MiniMax-M1": Syntax(json_calls(), "<tool_calls>\n", "\n", "\n</tool_calls>"),
    "MiniMax-M2": _invoke("<minimax:tool_call>", "</minimax:tool_call>"),
    "Kimi K2": Syntax(
        (
            "<|tool_call_begin|>~functions.$name:$id~"
            "<|tool_call_argument_begin|>~$arguments~<|tool_call_end|>",
        ),
        "<|tool_calls_section_begin|>",
        closing="<|tool_calls_section_end|>",
    ),
    "Granite 3": _listed("<|tool_call|>", ""),
    "Nemotron Nano 2": _listed("<TOOLCALL>", "</TOOLCALL>"),
    "Apriel": _listed("<tool_calls>", "</tool_calls>"),
    "Apertus": _listed("<|tools_prefix|>", "<|tools_suffix|>", '{~"$name"~: $arguments~}'),
    "Command": _listed(
        "<|START_ACTION|>",
        "<|END_ACTION|>",
        '{~"tool_call_id": "$id", "tool_name": "$name", "parameters": $arguments~}',
    ),
    "MiniCPM5": Syntax(
        ('<function name="$name">~$arguments</function>',),
        separator="\n",
        argument='<param name="$key">$value</param>~',
    ),
    "Muse": Syntax(
        (
            " to=$name<|message|><atem:function_calls>\n"
            '<atem:invoke name="$name">\n$arguments</atem:invoke>\n</atem:function_calls>',
        ),
        separator="<|eom|><|start|>assistant",
        argument='<atem:parameter name="$key">$value</atem:parameter>\n',
        reasoning=(Reasoning(" to=self<|message|>", "<|eom|>"),),
        next_message=("<|eom|>", "<|start|>assistant"),
        answers=(" to=user<|message|>",),
        stops=("<|eot|>",),
        signs=("<atem:invoke",),
    ),
    "Inkling": Syntax(
        json_calls("$name<|content_invoke_tool_json|>", "<|end_message|>", arguments="args")[:1],
        separator="<|message_model|>",
        reasoning=(Reasoning("<|content_thinking|>", "<|end_message|>"),),
        next_message=("<|end_message|>", "<|message_model|>"),
        answers=("<|content_text|>",),
        stops=("<|content_model_end_sampling|>",),
        signs=("<|content_invoke_tool_json|>",),
    ),
    "Solar": Syntax(
        (
            "<|tool_call:begin|>$id<|tool_call:name|>$name<|tool_call:args|>$arguments<|tool_call:end|>",
        ),
        "<|tool_calls|>",
        reasoning=(Reasoning("<|think|>", "<|end|>"),),
        next_message=("<|end|>", "<|begin|>assistant"),
        answers=("<|content|>",),
        stops=("<|calls|>", "<|flush|>"),
    ),
}
