"""JSON schemas, enforced token by token with llguidance."""

import json
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import llguidance.hf
import numpy
import torch
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from .grammar_trial import require_affordable
from .protocol import ApiError

Schema = dict[str, Any]

# Small models never stop writing white space where it is free.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_TRIGGER_TOKENS = 16
# Each token of a constant costs time by the constant's whole length, in which no reply grows.
_LONGEST_STRING = 32_000


def _piece_bytes(piece: str | bytes | None) -> bytes:
    """Of a SentencePiece or tiktoken piece."""
    if not isinstance(piece, str):
        return piece or b""
    if byte := re.fullmatch("<0x(..)>", piece):
        return bytes.fromhex(byte[1])
    return piece.replace("▁", " ").encode()


def byte_vocabulary(tokenizer: Any, size: int, stop_ids: list[int]) -> LLTokenizer:
    size = max(size, len(tokenizer))
    if tokenizer.is_fast:
        return llguidance.hf.from_tokenizer(tokenizer, size, stop_ids or None)
    pieces = list(map(_piece_bytes, tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))))
    special = {*tokenizer.all_special_ids, *stop_ids, *range(len(pieces), size)}
    pieces += [b"<unused>"] * (size - len(pieces))

    class Pieces(SimpleNamespace):
        def __call__(self, text: bytes) -> list[int]:
            return [by_bytes[bytes([byte])] for byte in text]

    by_bytes = {piece: token for token, piece in enumerate(pieces)}
    described = Pieces(
        eos_token_id=stop_ids[0], bos_token_id=None, tokens=pieces, special_token_ids=list(special)
    )
    return LLTokenizer(TokenizerWrapper(described), size, stop_ids)


def _longest_string(value: Any) -> int:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return max(map(_longest_string, value), default=0)
    return len(value) if isinstance(value, str) else 0


def json_rule(name: str, schema: Schema) -> str:
    """A rule of a Lark grammar. Each schema is its own document, so its references hold."""
    if _longest_string(schema) > _LONGEST_STRING:
        raise ApiError(400, f"A string in a schema may have {_LONGEST_STRING} characters at most.")
    return f"{name}: %json {json.dumps(schema | {'x-guidance': _LAYOUT})}\n"


def compile_grammar(vocabulary: LLTokenizer, rules: str, param: str) -> LLMatcher:
    """`rules` define `value`."""
    grammar = LLMatcher.grammar_from_lark("start: SPACE? value\nSPACE: /[ \\n]{1,2}/\n" + rules)
    try:
        require_affordable(grammar)
    except OverflowError as error:
        problem = str(error)
    else:
        matcher = LLMatcher(vocabulary, grammar, log_level=0)
        if not matcher.is_error():
            return matcher
        problem = matcher.get_error().partition("\n")[0][:300]
    raise ApiError(400, f"The schema in {param} cannot be enforced: {problem}", param)


class Constraint:
    """A logits processor. With a `trigger`, the grammar applies once the reply has written that.

    If it `repeats`, the reply is free again after each complete value.
    """

    def __init__(
        self,
        matcher: LLMatcher,
        vocabulary: LLTokenizer,
        decode: Callable[[list[int]], str],
        trigger: str | None = None,
        repeats: bool = False,
    ) -> None:
        self._matcher, self._vocabulary, self._decode = matcher.deep_copy(), vocabulary, decode
        self._trigger, self._repeats = trigger, repeats
        self._is_active = trigger is None
        self._free_tokens: list[int] | None = None

    def _read(self, token: int) -> None:
        assert self._free_tokens is not None
        if self._is_active:
            self._matcher.consume_token(token)
            if self._repeats and self._matcher.is_accepting():
                self._matcher.reset()
                self._is_active, self._free_tokens = False, []
            return
        self._free_tokens.append(token)
        text = self._decode(self._free_tokens[-_TRIGGER_TOKENS:])
        if self._trigger and self._trigger in text:
            self._is_active = True
            rest = text.partition(self._trigger)[2]
            self._matcher.try_consume_tokens(self._vocabulary.greedy_tokenize(rest))

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self._free_tokens is None:
            self._free_tokens = []  # the last of `ids` is still the prompt's
        else:
            self._read(int(ids[0, -1]))
        if not self._is_active:
            return scores
        allowed = numpy.frombuffer(self._matcher.compute_logit_bias(), numpy.uint8)
        if self._matcher.is_error():
            problem = self._matcher.get_error().partition("\n")[0][:300]
            raise ApiError(400, f"The schema is too complex to enforce: {problem}")
        return scores.masked_fill_(torch.from_numpy(allowed[: scores.shape[1]] == 0), -torch.inf)
