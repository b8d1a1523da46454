"""Short chat templates in each family's syntax, and models that try to write a given text."""

from functools import cache
from typing import NamedTuple

import torch
from tiny import low_bit_model, tokenizer_with

from lowbit_llm.batching.job import Job, Listener, plan_reply
from lowbit_llm.chat.dialect import Dialect
from lowbit_llm.chat.reply_plan import ReplyPlan
from lowbit_llm.syntax.reader import add_deltas

VOCABULARY = 288
QUESTION = [{"role": "user", "content": "Hi"}]


class Family(NamedTuple):
    call: str  # Jinja for the function `f`
    tokens: str = ""  # its markers that are special tokens
    before: str = ""  # the calls
    between: str = ""
    after: str = ""
    reasoning: str = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
    answer: str = "{{ m.content }}"
    has_one_call: bool = False


def each_argument(form, separator=""):
    text = "{% set text = v if v is string else v | tojson %}"
    separator = "{% if not loop.last %}" + separator + "{% endif %}"
    return "{% for k, v in f.arguments.items() %}" + text + form + separator + "{% endfor %}"


JSON, NEWLINE = "{{ f.arguments | tojson }}", "{{ '\\n' }}"
OBJECT = '{"name": "{{ f.name }}", "arguments": ' + JSON + "}"
GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    '{% for k in v | sort %}{{ k }}:{{ value(v[k]) }}{{ "" if loop.last else "," }}{% endfor %}}'
    "{% elif v is iterable %}[{% for x in v %}{{ value(x) }}{{ '' if loop.last else ',' }}"
    "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
DEEPSEEK = "<｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜>"

FAMILIES = {
    "JSON in tags": Family(f"<tool_call>\n{OBJECT}\n</tool_call>", between=NEWLINE),
    "Qwen XML": Family(
        "<tool_call>\n<function={{ f.name }}>\n"
        + each_argument("<parameter={{ k }}>\n{{ text }}\n</parameter>\n")
        + "</function>\n</tool_call>",
        "<tool_call> </tool_call> <think> </think>",
        between=NEWLINE,
    ),
    "GLM": Family(
        "<tool_call>{{ f.name }}"
        + each_argument("<arg_key>{{ k }}</arg_key><arg_value>{{ text }}</arg_value>")
        + "</tool_call>",
        "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
    ),
    "Gemma 4": Family(
        "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
        '<|tool_call> <tool_call|> <|"|> <|channel> <channel|> <|tool_response>',
        reasoning="<|channel>thought\n{{ m.reasoning }}\n<channel|>",
    ),
    "Harmony": Family(
        "{{ ' ' }}to=functions.{{ f.name }}<|channel|>commentary json<|message|>" + JSON,
        "<|start|> <|end|> <|channel|> <|message|> <|constrain|> <|call|>",
        after="<|call|>",
        reasoning="<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant",
        answer="{% if m.content %}<|channel|>final<|message|>{{ m.content }}{% endif %}",
        has_one_call=True,
    ),
    "Mistral": Family(
        "[TOOL_CALLS]{{ f.name }}[ARGS]" + JSON,
        "[TOOL_CALLS] [ARGS] [THINK] [/THINK]",
        reasoning="[THINK]{{ m.reasoning_content }}[/THINK]",
    ),
    "Mistral list": Family(
        "{% if c.id | length != 9 %}{{ raise_exception('Nine!') }}{% endif %}"
        + OBJECT[:-1]
        + ', "id": "{{ c.id }}"}',
        "[TOOL_CALLS]",
        "[TOOL_CALLS][",
        ", ",
        "]",
    ),
    "Llama": Family(OBJECT.replace('"arguments"', '"parameters"'), has_one_call=True),
    "LFM": Family(
        "{{ f.name }}(" + each_argument("{{ k }}={{ ([v] | string)[1:-1] }}", ", ") + ")",
        "<|tool_call_start|> <|tool_call_end|>",
        "<|tool_call_start|>[",
        ", ",
        "]<|tool_call_end|>",
    ),
    "DeepSeek-V3": Family(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n```json\n{{ '' + f.arguments }}\n"
        "```<｜tool▁call▁end｜>",
        DEEPSEEK + " <｜tool▁sep｜>",
        "<｜tool▁calls▁begin｜>",
        NEWLINE,
        "<｜tool▁calls▁end｜>",
    ),
    "DeepSeek-V3.1": Family(
        "<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>" + JSON + "<｜tool▁call▁end｜>",
        DEEPSEEK + " <｜tool▁sep｜>",
        "<｜tool▁calls▁begin｜>",
        after="<｜tool▁calls▁end｜>",
    ),
    "DeepSeek-V4": Family(
        '<｜DSML｜invoke name="{{ f.name }}">\n'
        + each_argument(
            '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">'
            "{{ text }}</｜DSML｜parameter>\n"
        )
        + "</｜DSML｜invoke>\n",
        "｜DSML｜",
        "<｜DSML｜tool_calls>\n",
        after="</｜DSML｜tool_calls>",
    ),
    "MiniMax-M2": Family(
        '<invoke name="{{ f.name }}">\n'
        + each_argument('<parameter name="{{ k }}">{{ text }}</parameter>\n')
        + "</invoke>\n",
        "<minimax:tool_call> </minimax:tool_call>",
        "<minimax:tool_call>\n",
        after="</minimax:tool_call>",
    ),
    "Kimi K2": Family(
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>" + JSON + "<|tool_call_end|>",
        "<|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|>",
        "<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
    ),
}


def template_of(family):
    key = family.reasoning.split("{{ ")[1].split(" }}")[0]
    calls = "m.tool_calls[:1]" if family.has_one_call else "m.tool_calls"
    return (
        GEMMA_VALUE * ("value(" in family.call)
        + "{% if tools %}{{ tools | tojson }}{% endif %}"
        + "{% for m in messages %}<s>{{ m.role[0] }}:"
        + f"{{% if {key} %}}{family.reasoning}{{% endif %}}"
        + "{% if m.role == 'assistant' %}"
        + family.answer
        + "{% else %}{{ m.content }}{% endif %}{% if m.tool_calls %}"
        + f"{family.before}{{% for c in {calls} %}}{{% set f = c.function %}}"
        + f"{family.call}{{% if not loop.last %}}{family.between}{{% endif %}}{{% endfor %}}"
        + family.after
        + "{% endif %}</s>{% endfor %}{% if add_generation_prompt %}<s>a:{% endif %}"
    )


@cache
def dialect_for(name, has_tokens=True):
    family = FAMILIES[name]
    return Dialect(tokenizer_with(template_of(family), family.tokens * has_tokens))


@cache
def tiny_model():
    return low_bit_model(vocab_size=VOCABULARY, max_position_embeddings=8192)


def tool(name, properties, strict=False, **more):
    parameters = {"type": "object", "properties": properties, **more}
    function = {"name": name, "description": "Does it.", "parameters": parameters}
    return {"type": "function", "function": function | {"strict": strict}}


def prompt_of(dialect, messages=QUESTION, **asked):
    plan = ReplyPlan(tiny_model(), dialect, {}, **asked)
    return plan, dialect.prompt_ids(*plan.for_template(messages))


def written(dialect, message, tools=None):
    """The text with which the template has the assistant say `message`."""
    plan, prompt = prompt_of(dialect, tools=tools, separate_reasoning=True)
    messages, variables = plan.for_template(
        [*QUESTION, {"role": "assistant", "content": ""} | message]
    )
    whole = dialect.tokenizer.apply_chat_template(messages, tokenize=False, **variables)
    return whole.removeprefix(dialect.tokenizer.decode(prompt)).removesuffix("</s>")


def reply_to(dialect, wish, noise=None, limit=2000, **asked):
    """The message that results when a model tries to write `wish`, or picks tokens at random."""
    plan, prompt = prompt_of(dialect, **{"separate_reasoning": True} | asked)
    options = plan.steered({"max_new_tokens": limit}, prompt)
    decoding = plan_reply(tiny_model(), prompt, options, plan.stop_ids, 8192)
    job = Job(prompt, decoding, 0, Listener(), plan.decode)
    wanted = list(dialect.tokenizer.encode(wish) if isinstance(wish, str) else wish)
    while not job.has_ended:
        logits = torch.zeros(1, VOCABULARY) if noise is None else noise()
        logits[0, wanted.pop(0) if wanted else dialect.tokenizer.eos_token_id] += 99
        job.choose(logits)
    return without_ids(add_deltas({}, plan.reader(prompt).read(job.completion.text, True)))


def without_ids(message):
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return message | ({"tool_calls": calls} if calls else {})
