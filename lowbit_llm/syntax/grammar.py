"""llguidance, which enforces a grammar token by token. It is imported only when one is needed."""

import re
from collections.abc import Iterable
from copy import copy
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from .grammar_trial import require_affordable
from .rules import SchemaError, problem_of

# Making one takes a second for a large tokenizer.
_VOCABULARIES: WeakKeyDictionary[Any, dict[Any, LLTokenizer]] = WeakKeyDictionary()


def _piece_bytes(piece: str | bytes | None) -> bytes:
    """Of a SentencePiece or tiktoken piece."""
    if not isinstance(piece, str):
        return piece or b""
    if byte := re.fullmatch("<0x(..)>", piece):
        return bytes.fromhex(byte[1])
    return piece.replace("▁", " ").encode()


def _new_vocabulary(
    tokenizer: Any, size: int, stop_ids: list[int], marker_ids: Iterable[int]
) -> LLTokenizer:
    """A grammar takes the markers as special tokens: never as a part of some text."""
    size = max(size, len(tokenizer))
    if tokenizer.is_fast:
        backend = copy(tokenizer.backend_tokenizer)
        backend.no_padding(), backend.no_truncation()
        backend.add_special_tokens(tokenizer.convert_ids_to_tokens(list(marker_ids)))
        return LLTokenizer(backend.to_str(), size, stop_ids or tokenizer.eos_token_id)
    pieces = list(map(_piece_bytes, tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))))
    special = {*tokenizer.all_special_ids, *stop_ids, *marker_ids, *range(len(pieces), size)}
    pieces += [b"<unused>"] * (size - len(pieces))

    class Pieces(SimpleNamespace):
        def __call__(self, text: bytes) -> list[int]:
            return [by_bytes[bytes([byte])] for byte in text]

    by_bytes = {piece: token for token, piece in enumerate(pieces)}
    described = Pieces(
        eos_token_id=stop_ids[0], bos_token_id=None, tokens=pieces, special_token_ids=list(special)
    )
    return LLTokenizer(TokenizerWrapper(described), size, stop_ids)


def byte_vocabulary(
    tokenizer: Any, size: int, stop_ids: list[int], marker_ids: Iterable[int] = ()
) -> LLTokenizer:
    known, key = (
        _VOCABULARIES.setdefault(tokenizer, {}),
        (len(tokenizer), size, *stop_ids, None, *marker_ids),
    )
    if key not in known:
        known[key] = _new_vocabulary(tokenizer, size, stop_ids, marker_ids)
    return known[key]


def compile_grammar(vocabulary: LLTokenizer, lark: str, subject: str, param: str) -> LLMatcher:
    """Only for a grammar that we wrote, or that has passed `try_grammar`."""
    matcher = LLMatcher(vocabulary, LLMatcher.grammar_from_lark(lark), log_level=0)
    if matcher.is_error():
        raise SchemaError(f"{subject} cannot be enforced: {problem_of(matcher)}", param)
    return matcher


def try_grammar(lark: str, subject: str, param: str) -> None:
    try:
        require_affordable(LLMatcher.grammar_from_lark(lark))
    except OverflowError as error:
        raise SchemaError(f"{subject} cannot be enforced: {error}", param) from None
