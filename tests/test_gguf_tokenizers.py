"""How the tokenizers of GGUF files split and merge text, and which tokens end a reply."""

import pytest
from tokenizers import decoders, pre_tokenizers

from lowbit_llm.checkpoints.gguf.container import GGUFFile
from lowbit_llm.checkpoints.gguf.splits import SPLITS
from lowbit_llm.checkpoints.gguf.tokenizer import read_tokenizer, special_token_ids

BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
TEXT = "It's myName 12345 你好x=$y.\n/z"


def file_with(architecture="llama", **fields):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    return GGUFFile("a.gguf", {"general.architecture": architecture, **metadata}, {})


def pieces(tokenizer, text):
    found = tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str(text)
    return "|".join(decoders.ByteLevel().decode([piece]) for piece, _ in found)


@pytest.mark.parametrize(
    "name, expected",
    [
        ("phi-2", "It|'s| myName| 12345| 你好x|=$|y|.|\n|/|z"),
        ("starcoder", "It|'s| myName| |1|2|3|4|5| 你好x|=$|y|.|\n|/|z"),
        ("falcon", "It|'|s| myName| |123|45| 你好x|=$|y|.|\n|/|z"),
        ("falcon3", "It|'s| myName| |123|45| 你好x|=$|y|.\n|/z"),
        ("deepseek-r1-qwen", "It|'s| myName| |1|2|3|4|5| 你好x|=$|y|.\n|/z"),
        ("laguna", "It|'s| myName| |1|2|3|4|5| 你好x|=$|y|.|\n|/z"),
        ("exaone-moe", "It|'s| myName| |1|2|3|4|5| 你好x|=$|y|.\n|/z"),
        ("pixtral", "It|'s| my|Name| |1|2|3|4|5| 你好x|=$|y|.\n/|z"),
        ("llama4", "It's| my|Name| |123|45| 你好x|=$|y|.\n/|z"),
        ("cohere2moe", "It's| my|Name| |12|345| 你好x|=$|y|.\n/|z"),
        ("kimi-k2", "It's| my|Name| |123|45| |你好|x|=$|y|.\n|/z"),
        ("deepseek-llm", "It|'|s| myName| |12345| |你好|x|=$|y|.|\n|/|z"),
        ("deepseek-coder", "It|'|s| myName| |1|2|3|4|5| |你好|x|=$|y|.|\n|/|z"),
        ("deepseek-v3", "It|'s| myName| |123|45| |你好|x|=$|y|.\n|/z"),
        ("afmoe", "It|'s| myName| |12|345| |你好|x|=$|y|.\n|/z"),
    ],
)
def test_a_name_stands_for_its_makers_split(name, expected):
    tokenizer = read_tokenizer(file_with(model="gpt2", pre=name, tokens=BYTES, merges=[]))
    assert pieces(tokenizer, TEXT) == expected


def test_no_split_loses_text():
    text = TEXT + " \t\r\n\n  ไทย 한국 👋  "
    for name in {split: name for name, split in SPLITS.items()}.values():
        tokenizer = read_tokenizer(file_with(model="gpt2", pre=name, tokens=BYTES, merges=[]))
        assert tokenizer.decode(tokenizer.encode(text)) == text, name


def test_an_early_file_is_split_as_its_architecture_is():
    fields = {"model": "gpt2", "tokens": BYTES, "merges": []}
    assert pieces(read_tokenizer(file_with("starcoder2", **fields)), "a 12") == "a| |1|2"
    with pytest.raises(ValueError, match="splits text in a way, None.*tokenizer="):
        read_tokenizer(file_with("llama", **fields))


def test_kimis_merges_follow_from_the_order_of_its_tokens():
    file = file_with(model="gpt2", pre="kimi-k2", tokens=[*BYTES, "bc", "ab", "bcd"])
    assert read_tokenizer(file).tokenize("abcd") == ["a", "bcd"]


def test_only_glm_stops_where_the_users_turn_starts():
    for tokens, stops in ((["<|user|>"], None), (["<|user|>", "<|observation|>"], [0, 1])):
        assert special_token_ids(file_with(tokens=tokens))["eos_token_id"] == stops


@pytest.mark.parametrize(
    "kind", [{"model": "gemma4"}, {"model": "gpt2", "pre": "sarvam-moe", "add_bos_token": True}]
)
def test_gemma_4s_kind_follows_its_merges_and_puts_no_space_first(kind):
    file = file_with(
        **kind,
        tokens=["<bos>", "<|channel>", "<0x21>", "▁", "a", "b", "ab", "▁a"],
        token_type=[3, 4, 6, 1, 1, 1, 1, 1],
        merges=["▁ a", "a b"],
        bos_token_id=0,
    )
    tokenizer, text = read_tokenizer(file), "ab ab<|channel>b!"
    assert tokenizer(text).tokens() == ["<bos>", "ab", "▁a", "b", "<|channel>", "b", "<0x21>"]
    assert tokenizer.decode(tokenizer.encode(" " + text), skip_special_tokens=True) == " " + text


@pytest.mark.parametrize(
    "architecture, stops", [("gpt-oss", [0, 1]), ("phimoe", [0, 1, 2]), ("llama4", [0, 1, 3])]
)
def test_the_end_of_a_message_stops_only_models_whose_turn_it_ends(architecture, stops):
    file = file_with(architecture, tokens=["<|return|>", "<turn|>", "<|end|>", "<|eom|>"])
    assert special_token_ids(file)["eos_token_id"] == stops
