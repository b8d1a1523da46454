import tracemalloc

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from lowbit_llm.chatglm.tokenizers import ChatGLMTokenizer
from lowbit_llm.replies.text_stream import TextStream

PIECES = ["你好", "龘", "👩‍👩‍👧", " ", "  ", "\n", "word", " .", "'s", "é", "こんにちは", "🙏"]
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=40).map("".join)


def byte_fallback_tokenizer():
    """Decodes as Llama 2's does: a run of bytes is whole or blank, and the first space goes."""
    pieces = ["</s>", "▁", "▁word", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback=True)
    backend, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


@pytest.fixture(scope="module", params=["bytes", "merged bytes", "byte fallback", "sentencepiece"])
def any_tokenizer(request):
    if request.param == "byte fallback":
        return byte_fallback_tokenizer()
    if request.param == "sentencepiece":
        return ChatGLMTokenizer(request.getfixturevalue("shared_data") / "chatglm/tokenizer.model")
    return request.getfixturevalue("tokenizer" if request.param == "bytes" else "smol_tokenizer")


@given(text=TEXTS, silent_places=st.lists(st.integers(0, 60), max_size=20))
def test_every_step_is_a_prefix_of_the_one_shot_text(any_tokenizer, text, silent_places):
    def decode(ids):
        return any_tokenizer.decode(ids, skip_special_tokens=True)

    ids = any_tokenizer.encode(text, add_special_tokens=False)
    for place in silent_places:
        ids.insert(place, any_tokenizer.eos_token_id)
    stream, whole, shown = TextStream(decode), decode(ids), ""
    for token in ids:
        stream.push(token)
        assert stream.visible().startswith(shown) and whole.startswith(stream.visible())
        shown = stream.visible()
    assert shown == stream.final() == whole


@given(
    text=st.text("ab你", max_size=30),
    stops=st.lists(st.text("ab你", min_size=1, max_size=4), max_size=2),
)
def test_stop_strings(tokenizer, text, stops):
    stream, shown = TextStream(tokenizer.decode, stops), []
    for token in tokenizer.encode(text):
        stream.push(token)
        if stream.has_stopped:
            break
        shown.append(stream.visible())
    final = stream.final()
    assert all(final.startswith(each) for each in shown) and not any(
        stop in final for stop in stops
    )
    assert final == text or any(text.startswith(final + stop) for stop in stops)


def test_a_character_cut_short_is_dropped(tokenizer):
    stream = TextStream(tokenizer.decode)
    for token in tokenizer.encode("a你")[:-1]:
        stream.push(token)
    assert stream.visible() == stream.final() == "a"


@pytest.mark.parametrize("kind", ["words", "rare", "spaces", "lines", "silent", "undecodable"])
def test_the_cost_of_a_token_does_not_grow(any_tokenizer, kind):
    def encode(text):
        return any_tokenizer.encode(text, add_special_tokens=False)

    def decode(ids):
        lengths.append(len(ids))
        return any_tokenizer.decode(ids, skip_special_tokens=True)

    middle = {
        "words": encode("你好 👋 word " * 30),
        "rare": encode("龘" * 100),
        "spaces": encode(" ")[-1:] * 300,
        "lines": encode("\n")[-1:] * 300,
        "silent": [any_tokenizer.eos_token_id] * 300,
        "undecodable": encode("龘")[-1:] * 300,
    }[kind]
    lengths, stream, ids = [], TextStream(decode), [*encode("a word"), *middle, *encode(" word")]
    for token in ids:
        stream.push(token)
    assert max(lengths) <= 96 and stream.visible() == stream.final() == decode(ids)


def test_long_stop_strings_cost_no_more_memory_than_themselves(tokenizer):
    stops = ["ab" * 2000, *(f"stop {number}." for number in range(100))]
    tracemalloc.start()
    stream = TextStream(tokenizer.decode, stops)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000
    for token in tokenizer.encode("x" + "ab" * 50):
        stream.push(token)
    assert stream.visible() == "x" and not stream.has_stopped
    for token in tokenizer.encode("stop 42."):
        stream.push(token)
    assert stream.has_stopped and stream.final() == "x" + "ab" * 50
