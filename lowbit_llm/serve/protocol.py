"""Requests for completions of chats and of texts. The other APIs are translated into these."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator

from .fields import BY_TYPE, ApiError, Echoed, Fields, Json, List, parse

__all__ = ["ApiError", "Fields", "parse"]

MOST_CHOICES, MOST_REPLIES = 16, 64
MOST_MESSAGES, MOST_TOOLS = 4096, 128

Name = Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
Count = Annotated[int, Field(ge=1, le=2**31)]
TopCount = Annotated[int, Field(ge=0, le=20)]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
Stops = Annotated[List[_Stop], Field(max_length=16)]
_Amount = Annotated[int, Field(ge=0, le=2**31)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Bias = Annotated[float, Field(ge=-100, le=100)]
_Share = Annotated[float, Field(ge=0, le=1)]


class TextPart(Echoed):
    SPELLINGS = {"refusal": "text"}
    type: Literal["text", "refusal"]
    text: str


class ImageUrl(Fields):
    IGNORED = {"detail", "format"}  # the model's processor decides the size
    url: str


class ImagePart(Fields):
    type: Literal["image_url"]
    image_url: ImageUrl | str


class FunctionCall(Echoed):
    name: str
    arguments: str | Json = ""


class ToolCall(Echoed):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(Fields):
    SPELLINGS = {"reasoning": "reasoning_content", "thinking": "reasoning_content"}
    SPELLINGS |= {"partial": "prefix", "refusal": "content", "tool_name": "name"}
    IGNORED = Fields.IGNORED | {"id", "metadata", "status", "type"}
    NEUTRAL = {"audio": [], "function_call": [], "images": [[]], "content": [""]}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | List[Annotated[TextPart | ImagePart, BY_TYPE]] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: List[ToolCall] | None = None
    tool_call_id: str | None = None
    prefix: bool = False  # the reply continues this message

    @classmethod
    def _is_echoed(cls, given: Json) -> bool:
        return given.get("role") == "assistant"


class Function(Fields):
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Fields):
    type: Literal["function"]
    function: Function


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Annotated[List[Tool], Field(max_length=MOST_TOOLS)]


class ToolSubset(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class JsonSchema(Fields):
    name: str | None = None
    description: str | None = None
    schema_: Json = Field(alias="schema")
    strict: bool | None = None  # a schema is always enforced


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema_: Json | None = Field(None, alias="schema", exclude=True)  # llama.cpp's place for it

    @model_validator(mode="after")
    def _nest_schema(self) -> "ResponseFormat":
        if self.schema_ is not None:
            if self.json_schema or self.type == "text":
                raise ValueError('schema goes neither with json_schema nor with the type "text"')
            self.type, self.json_schema = "json_schema", JsonSchema(schema=self.schema_)
            self.schema_ = None
        return self


class StreamOptions(Fields):
    IGNORED = {"include_obfuscation", "continuous_usage_stats"}
    include_usage: bool | None = None


class Reasoning(Fields):
    """How much to reason: OpenAI's and OpenRouter's `reasoning`, and Anthropic's `thinking`."""

    SPELLINGS = {"max_tokens": "budget_tokens", "generate_summary": "summary"}
    IGNORED = {"display", "context", "clear_thinking", "block_binding"}
    NEUTRAL = {"exclude": [False], "mode": ["standard"], "summary": ["none"]}

    type: Literal["enabled", "adaptive", "disabled", "between_tools"] | None = None
    enabled: bool | None = None
    effort: str | None = None
    budget_tokens: _Amount | None = None
    summary: str | None = None


class SamplingFields(Fields):
    """What every API takes, under the same names."""

    SPELLINGS = {"repeat_penalty": "repetition_penalty"}
    IGNORED = Fields.IGNORED | {
        # These describe the caller.
        *("user", "safety_identifier", "metadata", "client_metadata", "access_programs"),
        # These tune another server's storage, caches, routing or reports.
        *("store", "storage_routing", "service_tier", "speed", "inference_geo", "priority"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_salt"),
        *("cache_prompt", "n_cache_reuse", "n_keep", "n_discard", "id_slot", "slot_id"),
        *("keep_alive", "ttl", "num_ctx", "request_id", "session_id", "prediction"),
        *("timings_per_token", "verbose", "sse_ping_interval", "backend_sampling", "usage"),
        *("speculative.n_max", "speculative.n_min", "speculative.p_min"),
        # These tune samplers that NEUTRAL keeps switched off.
        *("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold", "adaptive_decay"),
        *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
    }
    NEUTRAL = {
        **{name: [-1] for name in ("seed", "repeat_last_n", "adaptive_target")},
        **{name: [0] for name in ("mirostat", "dynatemp_range", "xtc_probability", "top_a")},
        **{name: [0] for name in ("dry_multiplier", "min_tokens", "n_indent")},
        **{name: [1] for name in ("tfs_z", "length_penalty", "best_of")},
        **{name: [False] for name in ("use_beam_search", "include_stop_str_in_output")},
        **{name: [False] for name in ("post_sampling_probs", "return_tokens")},
        "skip_special_tokens": [True],
        "top_n_sigma": [-1, 0],
        "min_keep": [0, 1],
        "grammar": [""],
        "lora": [[]],
        "stop_token_ids": [[]],
    }

    model: str | None = None
    stream: bool | None = None
    ignore_eos: bool | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[int, Field(ge=-1, le=2**31)] | None = None
    min_p: _Share | None = None
    typical_p: Annotated[float, Field(gt=0, le=1)] | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    repeat_last_n: _Amount | None = None
    logit_bias: Annotated[dict[str, _Bias], Field(fail_fast=True)] | None = None
    lookahead: int | None = None

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _from_pairs(cls, given: Any) -> Any:
        """llama.cpp's are [token, bias], where false bans the token."""
        if isinstance(given, list) and all(isinstance(p, list) and len(p) == 2 for p in given):
            return {str(token): -100 if bias is False else bias for token, bias in given}
        return given


class ChatFields(SamplingFields):
    """What every API of chats takes."""

    chat_template_kwargs: Json | None = None
    continue_final_message: bool | None = None

    def as_chat_fields(self) -> Json:
        return {name: getattr(self, name) for name in ChatFields.model_fields}


class GenerationRequest(SamplingFields):
    SPELLINGS = SamplingFields.SPELLINGS | {"n_cmpl": "n", "stop_sequences": "stop"}
    SPELLINGS |= dict.fromkeys(
        ["max_completion_tokens", "n_predict", "max_new_tokens"], "max_tokens"
    )
    SPELLINGS |= {"guided_json": "json_schema"}
    NEUTRAL = SamplingFields.NEUTRAL | {"max_tokens": [-1]}

    stream_options: StreamOptions | None = None
    return_progress: bool | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] | None = None
    max_tokens: Count | None = None
    stop: _Stop | Stops | None = None
    response_format: ResponseFormat | None = None
    json_schema: Json | None = None

    @model_validator(mode="after")
    def _nest_schema(self) -> "GenerationRequest":
        if self.json_schema is not None:
            if self.response_format:
                raise ValueError("Send json_schema or response_format, not both")
            self.response_format = ResponseFormat(type="json_schema", schema=self.json_schema)
        return self

    @property
    def replies(self) -> int:
        return self.n or 1

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens each logprob comes with. None: no logprobs."""
        return None


class ChatRequest(GenerationRequest, ChatFields):
    SPELLINGS = GenerationRequest.SPELLINGS | {"thinking_budget_tokens": "reasoning_budget_tokens"}
    SPELLINGS |= {"thinking_budget": "reasoning_budget_tokens"}
    IGNORED = GenerationRequest.IGNORED | {"verbosity"}
    NEUTRAL: ClassVar[dict[str, list[Any]]] = GenerationRequest.NEUTRAL | {
        "modalities": [["text"]],
        "echo": [False],
        "n_probs": [0],
        "parse_tool_calls": [True],
        "include_reasoning": [True],
        "reasoning_format": ["auto", "deepseek"],
        "reasoning_budget_tokens": [-1],
    }

    messages: Annotated[List[ChatMessage], Field(min_length=1, max_length=MOST_MESSAGES)]
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    n_probs: TopCount | None = None
    tools: Annotated[List[Tool], Field(max_length=MOST_TOOLS)] | None = None
    tool_choice: (
        Literal["none", "auto", "required"] | Annotated[Tool | ToolSubset, BY_TYPE] | None
    ) = None
    parallel_tool_calls: bool | None = None
    # Clients that talk to many servers send several of these at once.
    reasoning: Reasoning | None = None
    thinking: Reasoning | None = None
    think: Reasoning | None = None
    enable_thinking: Reasoning | None = None
    reasoning_effort: str | None = None
    reasoning_budget_tokens: _Amount | None = None
    add_generation_prompt: bool | None = None

    @field_validator("reasoning", "thinking", "think", "enable_thinking", mode="before")
    @classmethod
    def _as_object(cls, given: Any) -> Any:
        if isinstance(given, bool | str):
            return {"enabled" if isinstance(given, bool) else "effort": given}
        return given

    @model_validator(mode="after")
    def _settle(self) -> "ChatRequest":
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs: true.", "top_logprobs")
        if isinstance(self.tool_choice, ToolSubset):
            allowed = self.tool_choice.allowed_tools
            names = {tool.function.name for tool in allowed.tools}
            self.tools = [tool for tool in self.tools or () if tool.function.name in names]
            self.tool_choice = allowed.mode
        return self

    @property
    def image_parts(self) -> list[ImagePart]:
        lists = (each.content for each in self.messages if isinstance(each.content, list))
        return [part for parts in lists for part in parts if isinstance(part, ImagePart)]

    @property
    def reasoning_settings(self) -> list[Reasoning]:
        flat = Reasoning(effort=self.reasoning_effort, budget_tokens=self.reasoning_budget_tokens)
        given = self.reasoning, self.thinking, self.think, self.enable_thinking
        return [flat, *filter(None, given)]

    @property
    def alternatives(self) -> int | None:
        return self.n_probs or ((self.top_logprobs or 0) if self.logprobs else None)


def _as_prompts(given: Any) -> list[Any]:
    is_many = isinstance(given, list) and given and isinstance(given[0], str | list)
    return given if is_many else [given]


class CompletionRequest(GenerationRequest):
    NEUTRAL = GenerationRequest.NEUTRAL | {"suffix": [""], "n_probs": [0]}

    prompt: str | List[str] | List[int] | List[List[int]]
    max_tokens: _Amount | None = None
    logprobs: TopCount | None = None
    n_probs: TopCount | None = None
    echo: bool | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _count_first(cls, given: Any, info: ValidationInfo) -> Any:
        if len(_as_prompts(given)) * (info.data.get("n") or 1) > MOST_REPLIES:
            raise ApiError(400, f"A request may ask for {MOST_REPLIES} replies at most.", "prompt")
        return given

    @property
    def prompts(self) -> list[Any]:
        """Texts, or lists of token ids."""
        return _as_prompts(self.prompt)

    @property
    def replies(self) -> int:
        return len(self.prompts) * (self.n or 1)

    @property
    def alternatives(self) -> int | None:
        return self.n_probs or self.logprobs


def joined_replies(first: Json, second: Json) -> Json:
    """Two of the assistant's messages, as the fields of one ChatMessage."""

    def parts(message: Json) -> list[Any]:
        content = message.get("content") or []
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    thoughts = [each.get("reasoning_content") for each in (first, second)]
    calls = [*(first.get("tool_calls") or ()), *(second.get("tool_calls") or ())]
    return {
        "role": "assistant",
        "content": parts(first) + parts(second),
        "reasoning_content": "\n".join(filter(None, thoughts)) or None,
        "tool_calls": calls or None,
    }
