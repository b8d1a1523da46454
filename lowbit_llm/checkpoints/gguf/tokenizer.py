"""A tokenizer from GGUF metadata."""

import re
from collections.abc import Iterable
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
from .splits import SPLIT_OF_ARCHITECTURE, SPLITS, Split

_PREFIX, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
# The list of tokens shows the same, or llama.cpp applies the key only to other kinds of tokenizer.
_HARMLESS = any_of(r"""
    .*_token_ids? pre scores merges added_tokens token_type_count suppress_tokens add_space_prefix
    add_sep_token remove_extra_whitespaces clean_spaces precompiled_charsmap
""")
# Chat templates end turns with these, and many files do not list them as stops.
_TURN_ENDS = """
    <|im_end|> <|eot_id|> <|eom_id|> <|eot|> <end_of_turn> <|endoftext|> <|end_of_text|> <|call|>
    <|return|> <eos> <turn|> <|tool_response> <end_of_utterance> [EOT] [EOS] [e~[
    <|flush|> <|calls|>
"""
# In other architectures these end a message, which another of the same turn may follow.
_OWN_TURN_ENDS = {"phi3": "<|end|>", "phimoe": "<|end|>", "llama4": "<|eom|>"}
_NOT_BYTE_LEVEL = ("gemma4", "sarvam-moe", "domyn-small")  # whatever the file calls their kind

Merges = list[tuple[str, str]]


def _listed_merges(vocabulary: dict[str, int], fields: dict[str, Any]) -> Merges:
    merges: Merges = [merge.partition(" ")[::2] for merge in fields["merges"]]
    if not all({*pair, "".join(pair)} <= vocabulary.keys() for pair in merges):
        raise ValueError("its merges do not fit its tokens")
    return merges


def _implied_merges(vocabulary: dict[str, int], best_first: Iterable[str]) -> Merges:
    """SentencePiece and tiktoken merge whichever two neighbours make the best piece."""
    return [
        (piece[:cut], piece[cut:])
        for piece in best_first
        for cut in range(1, min(len(piece), 256))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]


def _split_of(file: GGUFFile) -> Split:
    name = file.metadata.get(f"{_PREFIX}pre")
    if name in (None, "default"):
        name = SPLIT_OF_ARCHITECTURE.get(file.metadata.get("general.architecture"), name)
    if name not in SPLITS:
        raise UnsupportedError(f"it splits text in a way, {name!r:.40}, that is not known")
    return SPLITS[name]


def _byte_level(vocabulary: dict[str, int], fields: dict[str, Any], split: Split) -> Tokenizer:
    if (scheme := fields.get("metaspace.prepend_scheme", "never")) != "never":
        refuse_settings({f"{_PREFIX}metaspace.prepend_scheme": scheme})
    if fields.get("pre") == "kimi-k2" and "merges" not in fields:
        merges = _implied_merges(vocabulary, sorted(vocabulary, key=vocabulary.__getitem__))
    else:
        merges = _listed_merges(vocabulary, fields)
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=split.whole_words_first))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in split.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.Sequence([*splits, as_bytes]),
        decoders.ByteLevel(),
    )
    if fields.get("normalizer.nfc", split.normalizes):
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _sentencepiece(
    vocabulary: dict[str, int], fields: dict[str, Any], added: list[AddedToken]
) -> Tokenizer:
    """Some, as Gemma 4's, list their merges. Those put no space before the text unless told."""
    scores, kinds = fields["scores"], fields["token_type"]
    is_scored = fields["model"] == "llama"
    if is_scored:
        mergeable = (TokenType.NORMAL, TokenType.USER_DEFINED)
        pieces = [piece for piece, index in vocabulary.items() if kinds[index] in mergeable]
        merges = _implied_merges(vocabulary, sorted(pieces, key=lambda p: -scores[vocabulary[p]]))
    else:
        merges = _listed_merges(vocabulary, fields)
    unknown = next((p for p, i in vocabulary.items() if kinds[i] == TokenType.UNKNOWN), None)
    tokenizer = Tokenizer(
        models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    scheme = fields.get("metaspace.prepend_scheme", "always")
    if scheme not in ("always", "first", "never"):
        refuse_settings({f"{_PREFIX}metaspace.prepend_scheme": scheme})
    prefixed = (
        fields.get("add_space_prefix", is_scored or "metaspace.prepend_scheme" in fields)
        and scheme != "never"
    )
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
    is_phi3 = bool(re.search(r"phi[-_ ]?(3|moe)", str(name), re.IGNORECASE))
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

    ends = {*_TURN_ENDS.split(), _OWN_TURN_ENDS.get(str(file.metadata.get("general.architecture")))}
    if "<|observation|>" in tokens:  # GLM ends its turn by starting the next
        ends |= {"<|user|>", "<|observation|>"}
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
        if kind not in ("gpt2", "llama", "gemma4"):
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
        if kind == "gpt2" and fields.get("pre") not in _NOT_BYTE_LEVEL:
            split = _split_of(file)
            backend, starts = _byte_level(vocabulary, fields, split), split.starts
        else:
            backend, starts = _sentencepiece(vocabulary, fields, added), kind != "gpt2"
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
