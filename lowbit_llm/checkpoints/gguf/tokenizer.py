"""A tokenizer from GGUF metadata."""

import re
from typing import Any

from gguf import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from transformers import PreTrainedTokenizerFast

from ..leftovers import Recorded, UnsupportedError, any_of, refuse_settings
from .container import GGUFFile

_PREFIX, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_words(digits: str, letters: str = r"\p{L}") -> str:
    word, marks = rf"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+", rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join((_CONTRACTIONS, word, digits, marks, _SPACES))


def _by_case(digits: str, ending: str) -> str:
    words = (rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}{a}{_LOWER}{b}{ending}" for a, b in ("*+", "+*"))
    return "|".join((*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES))


# A file only names the patterns that split text before merging.
_SPLITS = {
    name: patterns
    for names, patterns in {
        ("gpt-2",): [_GPT2],
        ("smollm",): [r"\p{N}", _GPT2],
        ("llama3", "llama-v3", "llama-bpe", "smaug-bpe", "dbrx", "chatglm-bpe", "glm4", "glm5"): [
            _by_words(r"\p{N}{1,3}")
        ],
        ("qwen2", "deepseek-r1-qwen"): [_by_words(r"\p{N}")],
        ("qwen35",): [_by_words(r"\p{N}", r"\p{L}\p{M}")],
        ("gpt-4o",): [_by_case(r"\p{N}{1,3}", f"{_CONTRACTIONS}?")],
        ("tekken",): [_by_case(r"\p{N}", "")],
        ("deepseek-v3",): [
            r"\p{N}{1,3}",
            "[一-龥぀-ゟ゠-ヿ]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
            + _SPACES,
        ],
    }.items()
    for name in names
}
_WHOLE_WORDS_FIRST = ("llama3", "llama-v3", "llama-bpe", "glm4", "glm5", "gpt-4o", "tekken")
_NORMALIZED_BY_DEFAULT = ("qwen2", "deepseek-r1-qwen", "qwen35")
_STARTS_BY_DEFAULT = ("llama3", "llama-v3", "llama-bpe", "tekken")
# The list of tokens shows the same, or llama.cpp applies the key only to other kinds of tokenizer.
_HARMLESS = any_of(r"""
    .*_token_ids? pre scores merges added_tokens token_type_count suppress_tokens add_space_prefix
    add_sep_token remove_extra_whitespaces clean_spaces precompiled_charsmap
""")
# Chat templates end turns with these, and many files do not list them as stops.
_TURN_ENDS = (
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|call|>",
)


def _byte_level(vocabulary: dict[str, int], fields: dict[str, Any]) -> Tokenizer:
    name = fields.get("pre")
    if name not in _SPLITS:
        raise UnsupportedError(f"it splits text in a way, {name!r:.40}, that is not known")
    if (scheme := fields.get("metaspace.prepend_scheme", "never")) != "never":
        refuse_settings({f"{_PREFIX}metaspace.prepend_scheme": scheme})
    merges = [tuple(merge.split(" ")) for merge in fields["merges"]]
    if not all(len(pair) == 2 and {*pair, "".join(pair)} <= vocabulary.keys() for pair in merges):
        raise ValueError("its merges do not fit its tokens")
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=name in _WHOLE_WORDS_FIRST))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[name]]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.Sequence([*splits, as_bytes]),
        decoders.ByteLevel(),
    )
    if fields.get("normalizer.nfc", name in _NORMALIZED_BY_DEFAULT):
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _sentencepiece(
    vocabulary: dict[str, int], fields: dict[str, Any], added: list[AddedToken]
) -> Tokenizer:
    """SentencePiece merges whichever two neighbours make the piece with the best score."""
    scores, kinds = fields["scores"], fields["token_type"]
    pieces = [
        p for p, i in vocabulary.items() if kinds[i] in (TokenType.NORMAL, TokenType.USER_DEFINED)
    ]
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: -scores[vocabulary[piece]])
        for cut in range(1, min(len(piece), 256))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
    unknown = next((p for p, i in vocabulary.items() if kinds[i] == TokenType.UNKNOWN), None)
    tokenizer = Tokenizer(
        models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    scheme = fields.get("metaspace.prepend_scheme", "always")
    if scheme not in ("always", "first", "never"):
        refuse_settings({f"{_PREFIX}metaspace.prepend_scheme": scheme})
    prefixed = fields.get("add_space_prefix", True) and scheme != "never"
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(
        [*steps, *([decoders.Strip(" ", 1, 0)] if prefixed else [])]
    )
    changes: list[Any] = [normalizers.NFC()] if fields.get("normalizer.nfc") else []
    if stripping := [re.escape(token.content) for token in added if token.rstrip]:
        # rstrip alone would leave the white space in the token's text.
        changes.append(normalizers.Replace(Regex(rf"(?<={'|'.join(stripping)})\s+"), ""))
    if prefixed and scheme == "always" and not stripping:
        changes.append(normalizers.Prepend("▁"))
    elif prefixed:
        # This comes after normalized tokens are found. It adds no prefix to a leading space.
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        changes += [normalizers.Replace(Regex(r"\A[ ▁]"), "▁▁")] if scheme == "always" else []
    tokenizer.normalizer = normalizers.Sequence([*changes, normalizers.Replace(" ", "▁")])
    return tokenizer


def _fields(file: GGUFFile, prefix: str = _PREFIX) -> Recorded[Any]:
    return Recorded(
        {key.removeprefix(prefix): v for key, v in file.metadata.items() if key.startswith(prefix)}
    )


def _added_tokens(tokens: list[str], kinds: list[int], file: GGUFFile) -> list[AddedToken]:
    """Those that are found in text before it is split."""
    # Phi-3's take in the white space after them. No key says so: llama.cpp too goes by the name.
    name = file.metadata.get("general.name", file.metadata.get("general.architecture"))
    is_phi3 = bool(re.search(r"phi[-_ ]?3", str(name), re.IGNORECASE))
    is_phi3 &= file.metadata[f"{_PREFIX}model"] == "llama"

    def strips(token: str) -> bool:
        return is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")

    return [
        AddedToken(
            token,
            normalized=strips(token),
            special=kind == TokenType.CONTROL,
            rstrip=strips(token),
        )
        for token, kind in zip(tokens, kinds, strict=True)
        if kind == TokenType.CONTROL or (kind == TokenType.USER_DEFINED and token.strip("▁"))
    ]


def _framing(first: int | None, last: int | None, tokens: list[str]) -> Any:
    """Puts the tokens with these numbers around each text."""
    marks = {name: n for name, n in (("first", first), ("last", last)) if n is not None}
    one, other = (
        [part for part in ("first", text, "last") if part == text or part in marks]
        for text in ("$A", "$B:1")
    )
    pieces = [{"id": name, "ids": [n], "tokens": [tokens[n]]} for name, n in marks.items()]
    return processors.TemplateProcessing(" ".join(one), " ".join(one + other), pieces)


def _chat_template(file: GGUFFile) -> Any:
    """With several, such as one for tools, transformers takes them by name."""
    default, named = file.metadata.get(_TEMPLATE), dict(_fields(file, f"{_TEMPLATE}."))
    return ({"default": default} if default else {}) | named if named else default


def suppressed_tokens(file: GGUFFile) -> list[int] | None:
    """Those that must never be generated."""
    numbers = _fields(file).get("suppress_tokens", [])
    if not isinstance(numbers, list) or not all(isinstance(n, int) for n in numbers):
        raise file.damaged(f"its {_PREFIX}suppress_tokens is not a list of token numbers")
    return numbers or None


def special_token_ids(file: GGUFFile) -> dict[str, Any]:
    """The config's fields for them."""
    fields = _fields(file)
    tokens = fields["tokens"] if isinstance(fields.get("tokens"), list) else []

    def number(name: str) -> int | None:
        value = fields.get(f"{name}_token_id")
        return value if isinstance(value, int) and 0 <= value < len(tokens) else None

    ends = {
        *_TURN_ENDS,
        *(["<|end|>"] if file.metadata.get("general.architecture") == "phi3" else []),
    }
    stops = [number(name) for name in ("eos", "eot", "eom")]
    more = fields.get("eos_token_ids")  # Ollama lists them
    more = set(more) if isinstance(more, list) else set()
    stops += [index for index, token in enumerate(tokens) if token in ends or index in more]
    stops = [stop for stop in dict.fromkeys(stops) if stop is not None]
    return {
        "bos_token_id": number("bos"),
        "pad_token_id": number("padding"),
        "eos_token_id": stops or None,
    }


def read_tokenizer(file: GGUFFile) -> Any:
    fields, ids = _fields(file), special_token_ids(file)
    try:
        kind = fields.get("model")
        if kind not in ("gpt2", "llama"):
            raise UnsupportedError(f"its tokenizer is of a kind, {kind!r:.40}, that is not known")
        tokens = [
            token.replace(" ", "▁") if kind == "llama" and not token.strip(" ") else token
            for token in fields["tokens"]
        ]
        # Only the tokens themselves must be there.
        fields.setdefault("token_type", [TokenType.NORMAL] * len(tokens))
        fields.setdefault("scores", [0.0] * len(tokens))
        vocabulary = {token: index for index, token in reversed(list(enumerate(tokens)))}
        added = _added_tokens(tokens, fields["token_type"], file)
        if kind == "gpt2":
            backend = _byte_level(vocabulary, fields)
        else:
            backend = _sentencepiece(vocabulary, fields, added)
        backend.add_special_tokens([token for token in added if token.special])
        backend.add_tokens([token for token in added if not token.special])
        numbers = {
            "bos": ids["bos_token_id"],
            "pad": ids["pad_token_id"],
            "eos": (ids["eos_token_id"] or [None])[0],
        }
        named = {
            f"{name}_token": tokens[number]
            for name, number in numbers.items()
            if number is not None
        }
        starts = kind == "llama" or fields.get("pre") in _STARTS_BY_DEFAULT
        first = numbers["bos"] if fields.get("add_bos_token", starts) else None
        last = numbers["eos"] if fields.get("add_eos_token") else None
        if (first, last) != (None, None):
            backend.post_processor = _framing(first, last, tokens)
        refuse_settings({_PREFIX + n: v for n, v in fields.leftovers(_HARMLESS).items() if v})
        template = _chat_template(file)
        names = ["input_ids", "attention_mask"]
        return PreTrainedTokenizerFast(
            tokenizer_object=backend, chat_template=template, model_input_names=names, **named
        )
    except UnsupportedError as error:
        raise ValueError(
            f"Cannot build a tokenizer from {file.path}: {error}. "
            "Pass the original model's as tokenizer=."
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # the tokenizers library raises bare ones
        raise file.damaged(f"its tokenizer is broken ({error!r:.200})") from None
