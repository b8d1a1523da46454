"""Native tokenizers with the original class names, by which AutoTokenizer finds them."""

import base64
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import BatchEncoding, PreTrainedTokenizer

from ..chat.history import Message, require_text, to_messages, with_plain_text
from .identify import identify

_ROLES = ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")
_MASKS = ("[MASK]", "[gMASK]", "[sMASK]")
_GLM4_MARKERS = ("<|endoftext|>", *_MASKS, "<sop>", "<eop>", *_ROLES) + (
    "<|begin_of_image|>",
    "<|end_of_image|>",
    "<|begin_of_video|>",
    "<|end_of_video|>",
)
_GLM4_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# tiktoken runs out of stack, and panics, on a run of about a million.
_MOST_WHITESPACE = 500_000
_ENDLESS_WHITESPACE = re.compile(rf"(?<!\s)\s{{{_MOST_WHITESPACE + 1}}}")
# For `apply_chat_template`, where the folder has no template.
_ROUND_TEMPLATE = (
    "[gMASK]sop{% set rounds = namespace(count=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set rounds.count = rounds.count + 1 %}[Round {{ rounds.count }}]"
    "{{ '\n\n问：' + m.content + '\n\n答：' }}{% else %}{{ m.content + '\n\n' }}"
    "{% endif %}{% endfor %}"
)
_ROLE_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.metadata }}{{ '\nGAP' + m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def _text_messages(history: Any, query: str, role: str) -> list[Message]:
    messages = [*to_messages(history), {"role": role, "content": query}]
    require_text(messages)
    return list(map(with_plain_text, messages))


class _GLMTokenizer(PreTrainedTokenizer):
    """A vocabulary file, markers numbered after it, a two-token prefix, and left padding."""

    vocab_files_names = {"vocab_file": "tokenizer.model"}
    model_input_names = ["input_ids", "attention_mask", "position_ids"]
    padding_side = "left"

    def __init__(
        self, vocab_file: str | None, markers: Sequence[str], template: str, **kwargs: Any
    ) -> None:
        if vocab_file is None:
            raise OSError(
                f"{kwargs.get('name_or_path')} has no tokenizer.model. Download it again."
            )
        self._vocabulary = Path(vocab_file).read_bytes()
        try:
            self._piece_count = self._load_vocabulary()
        except (RuntimeError, ValueError) as error:
            raise OSError(f"{vocab_file} is damaged ({error}). Download it again.") from None
        self._markers = {name: self._piece_count + i for i, name in enumerate(markers)}
        self._marker_names = {number: name for name, number in self._markers.items()}
        kwargs.pop("auto_map", None)
        kwargs["chat_template"] = kwargs.get("chat_template") or template
        super().__init__(**kwargs)

    def _load_vocabulary(self) -> int:
        """Reads `_vocabulary`, and returns its size."""
        raise NotImplementedError

    @property
    def vocab_size(self) -> int:
        return self._piece_count + len(self._markers)

    def get_vocab(self) -> dict[Any, int]:
        pieces = {self._convert_id_to_token(number): number for number in range(self.vocab_size)}
        return pieces | self.added_tokens_encoder  # type: ignore[no-any-return]

    def get_command(self, token: str) -> int:
        aliases = {"<bos>": 1, "<eos>": self.eos_token_id, "<pad>": self.pad_token_id}
        commands = self._markers | aliases
        if token not in commands:
            raise ValueError(f"{token} is not one of this tokenizer's {', '.join(commands)}.")
        return int(commands[token])

    def get_prefix_tokens(self) -> list[int]:
        start = self._markers["[gMASK]"]
        return [start, start + 2]

    def build_inputs_with_special_tokens(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None
    ) -> list[int]:
        second = [] if token_ids_1 is None else [*token_ids_1, self.eos_token_id]
        return self.get_prefix_tokens() + token_ids_0 + second

    def _pad(self, encoded_inputs: Any, *args: Any, **kwargs: Any) -> Any:
        padded = super()._pad(encoded_inputs, *args, **kwargs)
        if "attention_mask" in padded:
            counts = itertools.accumulate(padded["attention_mask"])
            padded["position_ids"] = [max(0, count - 1) for count in counts]
        return padded

    def save_vocabulary(
        self, save_directory: str, filename_prefix: str | None = None
    ) -> tuple[str]:
        path = Path(save_directory, "-".join(filter(None, (filename_prefix, "tokenizer.model"))))
        path.write_bytes(self._vocabulary)
        return (str(path),)


class ChatGLMTokenizer(_GLMTokenizer):
    """ChatGLM2 and ChatGLM3. Markers in users' text stay text."""

    def __init__(
        self,
        vocab_file: str | None = None,
        chatglm_generation: int = 2,
        encode_special_tokens: bool = False,
        **kwargs: Any,
    ) -> None:
        self.chatglm_generation = chatglm_generation
        self.encode_special_tokens = encode_special_tokens
        markers = (*_MASKS, "sop", "eop", *(_ROLES if chatglm_generation > 2 else ()))
        template = "[gMASK]sop" + _ROLE_TEMPLATE.replace("GAP", " ")
        # Some folders list markers as added tokens, which would match "sop" inside words.
        for name in ("added_tokens_decoder", "extra_special_tokens", "additional_special_tokens"):
            kwargs.pop(name, None)
        kwargs |= {"unk_token": "<unk>", "pad_token": "<unk>", "eos_token": "</s>"}
        super().__init__(
            vocab_file,
            markers,
            template if chatglm_generation > 2 else _ROUND_TEMPLATE,
            chatglm_generation=chatglm_generation,
            encode_special_tokens=encode_special_tokens,
            **kwargs,
        )

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: Any, *inputs: Any, **kwargs: Any
    ) -> Any:
        kwargs["chatglm_generation"] = identify(str(pretrained_model_name_or_path), kwargs)
        return super().from_pretrained(pretrained_model_name_or_path, *inputs, **kwargs)

    def _load_vocabulary(self) -> int:
        import sentencepiece

        self.sp_model = sentencepiece.SentencePieceProcessor(model_proto=self._vocabulary)
        return int(self.sp_model.vocab_size())

    def tokenize(self, text: str, from_template: bool = False, **kwargs: Any) -> list[str]:
        prefix = ["[gMASK]", "sop"] if from_template and text.startswith("[gMASK]sop") else []
        text = text[len("".join(prefix)) :]
        matched = [
            token
            for token, number in self.added_tokens_encoder.items()
            if number >= self.vocab_size
        ]
        if self.chatglm_generation > 2 and (from_template or self.encode_special_tokens):
            matched += _ROLES
        parts = re.split(f"({'|'.join(map(re.escape, matched))})", text) if matched else [text]
        return prefix + [
            piece
            for part in parts
            for piece in ([part] if part in matched else self._tokenize(part))
        ]

    def _tokenize(self, text: str, **kwargs: Any) -> list[str]:
        return list(self.sp_model.encode(text, out_type=str))

    def apply_chat_template(self, conversation: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs["tokenizer_kwargs"] = {
            **(kwargs.get("tokenizer_kwargs") or {}),
            "from_template": True,
        }
        return super().apply_chat_template(conversation, *args, **kwargs)

    def _convert_token_to_id(self, token: str) -> int:
        return self._markers.get(token) or int(self.sp_model.piece_to_id(token))

    def _convert_id_to_token(self, index: int) -> str:
        if index < self._piece_count:
            return str(self.sp_model.id_to_piece(index))
        return self._marker_names.get(index, "")

    def _decode(
        self, token_ids: int | list[int], skip_special_tokens: bool = False, **kwargs: Any
    ) -> str:
        """Padding and the end token never print; markers print in the third generation."""
        prints_markers = self.chatglm_generation > 2 and not skip_special_tokens
        text, run = "", list[int]()
        for number in [token_ids] if isinstance(token_ids, int) else token_ids:
            added = self._added_tokens_decoder.get(number) if number >= self.vocab_size else None
            if 2 < number < self._piece_count:
                run.append(number)
            elif added or (prints_markers and number in self._marker_names):
                text += self.sp_model.decode(run) + str(added or self._marker_names[number])
                run = []
        return text + str(self.sp_model.decode(run))

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return self._decode(self.convert_tokens_to_ids(tokens))

    def build_prompt(self, query: str, history: Any = None) -> str:
        """ChatGLM2's prompt."""
        return self.round_prompt(_text_messages(history, query, "user"))

    @staticmethod
    def round_prompt(messages: list[Message]) -> str:
        prompt, rounds = "", 0
        for index, message in enumerate(messages):
            if message["role"] not in ("system", "user", "assistant"):
                raise ValueError(
                    f"history[{index}] has role {message['role']!r}, which ChatGLM2 lacks."
                )
            if message["role"] == "user":
                rounds += 1
                prompt += f"[Round {rounds}]\n\n问：{message['content']}\n\n答："
            else:
                prompt += f"{message['content']}\n\n"
        return prompt

    def build_single_message(self, role: str, metadata: str, message: str) -> list[int]:
        encode = self.sp_model.encode
        return [self.get_command(f"<|{role}|>"), *encode(f"{metadata}\n"), *encode(message)]

    def role_prompt_ids(self, messages: list[Message]) -> list[int]:
        ids = self.get_prefix_tokens()
        for index, message in enumerate(messages):
            role, content = message["role"], message["content"]
            if f"<|{role}|>" not in self._markers or not isinstance(content, str):
                raise ValueError(
                    f"history[{index}] must be text from system, user, assistant or observation, "
                    "and the tokenizer must be ChatGLM3's."
                )
            if role == "system" and "tools" in message:
                content += "\n" + json.dumps(message["tools"], indent=4, ensure_ascii=False)
            ids += self.build_single_message(role, message.get("metadata", ""), content)
        return [*ids, self.get_command("<|assistant|>")]

    def build_chat_input(
        self, query: str, history: Any = None, role: str = "user"
    ) -> BatchEncoding:
        """ChatGLM3's prompt, as a batch of one."""
        ids = self.role_prompt_ids(_text_messages(history, query, role))
        return self.pad({"input_ids": [ids]}, return_tensors="pt")


class ChatGLM4Tokenizer(_GLMTokenizer):
    """GLM-4-9B. Its pieces are bytes, and its markers are matched in text."""

    def __init__(self, vocab_file: str | None = None, **kwargs: Any) -> None:
        kwargs.setdefault("eos_token", _GLM4_MARKERS[0])
        kwargs.setdefault("pad_token", _GLM4_MARKERS[0])
        kwargs.pop("additional_special_tokens", None)
        kwargs["extra_special_tokens"] = list(_GLM4_MARKERS)
        template = "[gMASK]<sop>" + _ROLE_TEMPLATE.replace("GAP", "")
        super().__init__(vocab_file, _GLM4_MARKERS, template, **kwargs)

    def _load_vocabulary(self) -> int:
        import tiktoken

        lines = (line.split() for line in self._vocabulary.splitlines() if line.strip())
        self._ranks = {base64.b64decode(piece, validate=True): int(rank) for piece, rank in lines}
        self._encoding = tiktoken.Encoding(
            "glm4", pat_str=_GLM4_SPLIT, mergeable_ranks=self._ranks, special_tokens={}
        )
        return len(self._ranks)

    def _tokenize(self, text: str, **kwargs: Any) -> list[bytes]:
        if _ENDLESS_WHITESPACE.search(text):
            raise ValueError(
                f"The text has more than {_MOST_WHITESPACE:,} whitespace characters in a row, "
                "which this tokenizer cannot take. Remove them."
            )
        return self._encoding.decode_tokens_bytes(self._encoding.encode_ordinary(text))

    def convert_tokens_to_ids(self, tokens: Any) -> Any:
        if isinstance(tokens, bytes):
            return self._ranks[tokens]
        return super().convert_tokens_to_ids(tokens)

    def _convert_token_to_id(self, token: str | bytes) -> int | None:
        if isinstance(token, bytes):
            return self._ranks.get(token)
        return self._markers.get(token) or self._ranks.get(token.encode())

    def _convert_id_to_token(self, index: int) -> str | bytes:
        if index < self._piece_count:
            return self._encoding.decode_single_token_bytes(index)
        return self._marker_names.get(index, "")

    def convert_tokens_to_string(self, tokens: list[str | bytes]) -> str:
        pieces = (token if isinstance(token, bytes) else token.encode() for token in tokens)
        return b"".join(pieces).decode(errors="replace")

    def _decode(
        self, token_ids: int | list[int], skip_special_tokens: bool = False, **kwargs: Any
    ) -> str:
        ids = [token_ids] if isinstance(token_ids, int) else token_ids
        return self.convert_tokens_to_string(self.convert_ids_to_tokens(ids, skip_special_tokens))
