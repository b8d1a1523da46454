"""Each generation's prompts, stop tokens and replies."""

import ast
import json
from typing import Any

from ..chat.dialect import Dialect
from ..chat.history import Message, with_plain_text
from .tokenizers import ChatGLM4Tokenizer, ChatGLMTokenizer

_TRAINING_DATE_MARK, _TRAINING_DATE = "[[训练时间]]", "2023年"


def clean_reply(text: str) -> str:
    return text.strip().replace(_TRAINING_DATE_MARK, _TRAINING_DATE)


class _ChatGLMDialect(Dialect):
    held_back = (_TRAINING_DATE_MARK,)
    default_options = {"do_sample": True, "top_p": 0.8, "temperature": 0.8}
    tokenizer_class: type = ChatGLMTokenizer

    def __init__(self, tokenizer: Any) -> None:
        if not isinstance(tokenizer, self.tokenizer_class):
            raise TypeError(
                f"This model needs its own tokenizer, not a {type(tokenizer).__name__}. Import "
                "lowbit_llm and then load it with AutoTokenizer.from_pretrained."
            )
        super().__init__(tokenizer)

    def _in_own_form(self, messages: list[Message], arguments: dict[str, Any]) -> list[Message]:
        return list(map(with_plain_text, messages))

    def _prompt(self, messages: list[Message], arguments: dict[str, Any]) -> object:
        return self._encode(messages, arguments)

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids))

    def plain_text(self, ids: list[int]) -> str:
        return self.decode(ids).replace(_TRAINING_DATE_MARK, _TRAINING_DATE).lstrip()


def _refuse(arguments: dict[str, Any]) -> None:
    if arguments:
        raise TypeError(
            f"{min(arguments)} is not a generation option, and this model has no others."
        )


class ChatGLM2Dialect(_ChatGLMDialect):
    def _encode(self, messages: list[Message], arguments: dict[str, Any]) -> list[int]:
        _refuse(arguments)
        return list(self.tokenizer.encode(self.tokenizer.round_prompt(messages)))

    def read_reply(self, text: str, messages: list[Message]) -> tuple[Any, list[Message]]:
        return super().read_reply(clean_reply(text), messages)


class ChatGLM3Dialect(_ChatGLMDialect):
    def _encode(self, messages: list[Message], arguments: dict[str, Any]) -> list[int]:
        _refuse(arguments)
        return list(self.tokenizer.role_prompt_ids(messages))

    def text_stop_ids(self) -> list[int]:
        return [
            self.tokenizer.get_command(name) for name in ("<eos>", "<|user|>", "<|observation|>")
        ]

    @staticmethod
    def parse_parameters(content: str) -> Any:
        """From `tool_call(name=literal, ...)` between fence lines. Nothing is run."""
        source, _, fence = content.strip().partition("\n")[2].rpartition("\n")
        # A stream asks after every token, and parsing all of an unfinished call each time is slow.
        if not (fence.lstrip().startswith("`") or source.rstrip().endswith(")")):
            raise ValueError("the call is not finished")
        call = ast.parse(source.strip(), mode="eval").body
        if not isinstance(call, ast.Call) or call.args or not all(k.arg for k in call.keywords):
            raise ValueError("not a call with keyword arguments")
        return {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}

    @classmethod
    def read_reply(cls, text: str, messages: list[Message]) -> tuple[Any, list[Message]]:
        """A part's first line, if it has several, names a tool. The last part is the response."""
        added = []
        for part in text.split("<|assistant|>"):
            metadata, content = part.split("\n", 1) if "\n" in part else ("", part)
            content = content if metadata.strip() else content.strip()
            added.append({"role": "assistant", "metadata": metadata, "content": content})
        if not metadata.strip():
            return clean_reply(content), added
        if messages and messages[0]["role"] == "system" and "tools" in messages[0]:
            try:
                return {
                    "name": metadata.strip(),
                    "parameters": cls.parse_parameters(content),
                }, added
            except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
                pass  # unfinished or not literal: the caller gets the text
        return {"name": metadata.strip(), "content": content}, added


class GLM4Dialect(ChatGLM3Dialect):
    tokenizer_class = ChatGLM4Tokenizer

    def _encode(self, messages: list[Message], arguments: dict[str, Any]) -> list[int]:
        if "tools" in arguments:
            raise TypeError(
                'GLM-4 takes its tools in the history: {"role": "system", "tools": ...}.'
            )
        return Dialect._encode(self, messages, arguments)

    @staticmethod
    def parse_parameters(content: str) -> Any:
        return json.loads(content)
