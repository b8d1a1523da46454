"""A tokenizer from GGUF metadata."""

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

from .container import GGUFFile

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_words(digits: str) -> str:
    word, marks = r"[^\r\n\p{L}\p{N}]?\p{L}+", r" ?[^\s\p{L}\p{N}]+[\r\n]*"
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
        raise NotImplementedError(
            f"it splits text in a way, {name!r:.40}, that lowbit_llm does not know"
        )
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
    if _SPLITS[name] is _SPLITS["qwen2"]:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _sentencepiece(vocabulary: dict[str, int], fields: dict[str, Any]) -> Tokenizer:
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
    prefixed = fields.get("add_space_prefix", True)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(
        [*steps, *([decoders.Strip(" ", 1, 0)] if prefixed else [])]
    )
    prefix = [normalizers.Prepend("▁")] if prefixed else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    return tokenizer


def _fields(file: GGUFFile) -> dict[str, Any]:
    prefix = "tokenizer.ggml."
    return {
        key.removeprefix(prefix): value
        for key, value in file.metadata.items()
        if key.startswith(prefix)
    }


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
    stops += [index for index, token in enumerate(tokens) if token in ends]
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
            raise NotImplementedError(
                f"its tokenizer is of a kind, {kind!r:.40}, that lowbit_llm does not know"
            )
        tokens = [
            token.replace(" ", "▁") if kind == "llama" and not token.strip(" ") else token
            for token in fields["tokens"]
        ]
        vocabulary = {token: index for index, token in reversed(list(enumerate(tokens)))}
        backend = (_byte_level if kind == "gpt2" else _sentencepiece)(vocabulary, fields)
        for token, kind_of_token in zip(tokens, fields["token_type"], strict=True):
            if kind_of_token == TokenType.CONTROL:
                backend.add_special_tokens([AddedToken(token, normalized=False, special=True)])
            elif kind_of_token == TokenType.USER_DEFINED and token.strip("▁"):
                backend.add_tokens([AddedToken(token, normalized=False)])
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
        adds_start = fields.get(
            "add_bos_token", kind == "llama" or fields.get("pre") == "llama-bpe"
        )
        if adds_start and "bos_token" in named:
            start = {"id": "start", "ids": [numbers["bos"]], "tokens": [named["bos_token"]]}
            backend.post_processor = processors.TemplateProcessing(
                "start $A", "start $A start $B:1", [start]
            )
        template = file.metadata.get("tokenizer.chat_template")
        names = ["input_ids", "attention_mask"]
        return PreTrainedTokenizerFast(
            tokenizer_object=backend, chat_template=template, model_input_names=names, **named
        )
    except NotImplementedError as error:
        raise ValueError(
            f"Cannot build a tokenizer from {file.path}: {error}. "
            "Pass the original model's as tokenizer=."
        ) from None
    except Exception as error:  # the tokenizers library raises bare ones
        raise file.damaged(f"its tokenizer is broken ({error!r:.200})") from None
