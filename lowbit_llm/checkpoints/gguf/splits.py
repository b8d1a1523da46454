"""How each byte-level tokenizer splits text before merging. A GGUF file gives only the name."""

from typing import NamedTuple


class Split(NamedTuple):
    """Each pattern splits the pieces that the one before it has left."""

    patterns: tuple[str, ...]
    whole_words_first: bool = False  # a piece that is a token is not built up from merges
    # For a file that does not say whether text is put in Unicode's form NFC, and begins with BOS.
    normalizes: bool = False
    starts: bool = False


_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # the space or mark that joins the word after it
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SPACES_TO_ONE_BREAK = r"\s*[\r\n]|\s+(?!\S)|\s+"
_MARKS = r" ?[^\s\p{L}\p{N}]+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"  # threes, counted from the right


def _by_words(
    digits: str, word: str = r"\p{L}+", marks: str = _MARKS + r"[\r\n]*", spaces: str = _SPACES
) -> str:
    return "|".join((_CONTRACTIONS, _LEAD + word, digits, marks, spaces))


def _cased_words(ending: str = "", within: str = "") -> str:
    """A capital after a small letter starts a new word."""
    upper, lower = (
        rf"[{own}\p{{Lm}}\p{{Lo}}\p{{M}}{within}]" for own in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
    )
    return "|".join(f"{_LEAD}{upper}{a}{lower}{b}{ending}" for a, b in ("*+", "+*"))


def _by_case(digits: str, ending: str = "", breaks: str = r"\r\n/", within: str = "") -> str:
    return "|".join((_cased_words(ending, within), digits, f"{_MARKS}[{breaks}]*", _SPACES))


_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_MARKS}|\s+(?!\S)|\s+"
_LLAMA3, _QWEN2 = _by_words(_THREE_DIGITS), _by_words(_DIGIT)
_QWEN35 = _by_words(_DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
_GPT4O = _by_case(_THREE_DIGITS, f"{_CONTRACTIONS}?")
_KIMI = r"\p{Han}+|" + _by_case(_THREE_DIGITS, f"{_CONTRACTIONS}?", r"\r\n", r"&&[^\p{Han}]")
_EXAONE_MOE = _by_words(
    _DIGIT, r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+", _MARKS + r"[\r\n/]?", _SPACES_TO_ONE_BREAK
)
_FLINT = "|".join((_cased_words(f"{_CONTRACTIONS}?"), r" ?[\p{P}\p{S}]+[\r\n]*", _SPACES))
_SPACES_BY_POWERS_OF_TWO = "|".join(
    (r"\s*[\r\n]+", *(rf"\s{{{2**n}}}(?!\S)" for n in range(9, 1, -1)), r"\s{1,2}(?!\S)|\s")
)
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"
_DEEPSEEK3 = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES
)
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_DEEPSEEK_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
# Letters that have a case, less some scripts and the mathematical alphabets.
_DEEPSEEK_WORDS = (
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^"
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2f\ua790-\uab6f"
    "\U00010570-\U000105bf\U00010d40-\U00010d8f\U00016e40-\U0001dfff]]+"
)
_DEEPSEEK_MARKS = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_AFMOE_ASIAN = (
    "[\u0e40-\u0eff\u1000-\u109f\u1100-\u11ff\u1780-\u17ff\u2f00-\u2fdf\u3040-\u30ff\u3400-\u4dbf"
    "\u4e00-\ufaff\uff65-\uff9f]+"
)

SPLITS = {
    name: split
    for names, split in {
        "gpt-2 phi-2 exaone4 gigachat jais trillion mellum a.x-4.0 granite-docling": Split(
            (_GPT2,)
        ),
        "olmo mpt": Split((_GPT2,), normalizes=True),
        "smollm starcoder refact codeshell exaone minerva-7b mellum2": Split((_DIGIT, _GPT2)),
        "command-r": Split((_DIGIT, _GPT2), normalizes=True),
        "falcon": Split((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
        "bloom poro-chat gpt3-finnish": Split((_BLOOM,)),
        "viking": Split((_BLOOM, _DIGIT)),
        "llama3 llama-v3 llama-bpe falcon3 falcon-h1 lfm2 midm-2.0": Split(
            (_LLAMA3,), whole_words_first=True, starts=True
        ),
        "smaug-bpe dbrx chatglm-bpe": Split((_LLAMA3,)),
        "glm4 glm5": Split((_LLAMA3,), whole_words_first=True),
        "jais-2": Split((_by_words(_THREE_DIGITS, spaces=_SPACES_BY_POWERS_OF_TWO),)),
        "flint": Split((_THREE_DIGITS, _HAN_AND_KANA, _FLINT)),
        "minicpm5": Split((_THREE_DIGITS, _by_words(r"\p{N}+")), whole_words_first=True),
        "qwen2 deepseek-r1-qwen": Split((_QWEN2,), normalizes=True),
        "stablelm2 hunyuan solar-open grok-2 megrez kormo domyn-edge": Split((_QWEN2,)),
        "qwen35": Split((_QWEN35,), normalizes=True),
        "laguna": Split((r"\n+", _QWEN2)),
        "seed-coder": Split((_by_words(_DIGIT, marks=_MARKS),)),
        "bailingmoe bailingmoe2": Split((_by_words(_DIGIT, spaces=_SPACES_TO_ONE_BREAK),)),
        "exaone-moe": Split((_EXAONE_MOE,)),
        "gpt-4o llama4 inkling2": Split((_GPT4O,), whole_words_first=True),
        "minimax-m2 kanana2 talkie": Split((_GPT4O,)),
        "tiny_aya cohere2moe": Split((_THOUSANDS, _GPT4O)),
        "kimi-k2": Split((_KIMI,), whole_words_first=True),
        "tekken pixtral": Split((_by_case(_DIGIT),), whole_words_first=True, starts=True),
        "tekken-num3": Split((_by_case(_THOUSANDS),), whole_words_first=True, starts=True),
        "deepseek-llm": Split(
            (r"[\r\n]", _DEEPSEEK_WORDS, _DEEPSEEK_MARKS, r"\s+$", _DEEPSEEK_ASIAN, r"\p{N}+")
        ),
        "deepseek-coder": Split((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_ASIAN, _DIGIT)),
        "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": Split(
            (_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK3)
        ),
        "afmoe": Split((_THOUSANDS, _AFMOE_ASIAN, _DEEPSEEK3)),
    }.items()
    for name in names.split()
}
# Files from before May 2024 name no split. These architectures had only one.
SPLIT_OF_ARCHITECTURE = {
    "command-r": "command-r",
    "falcon": "falcon",
    "gptneox": "olmo",
    "olmo": "olmo",
    "phi2": "phi-2",
    "qwen2": "qwen2",
    "qwen2moe": "qwen2",
    "starcoder2": "starcoder",
}
