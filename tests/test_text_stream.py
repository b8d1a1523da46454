import pytest
from hypothesis import given
from hypothesis import strategies as st

from lowbit_llm.chat.text_stream import TextStream
from lowbit_llm.chatglm.tokenizers import ChatGLMTokenizer

PIECES = ["你好", "龘", "👩‍👩‍👧", " ", "  ", "\n", "word", " .", "'s", "é", "こんにちは", "🙏"]
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=40).map("".join)


@pytest.fixture(scope="module", params=["bytes", "merged bytes", "sentencepiece"])
def any_tokenizer(request):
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


def test_the_cost_of_a_token_does_not_grow(tokenizer):
    lengths = []

    def decode(ids):
        lengths.append(len(ids))
        return tokenizer.decode(ids)

    stream = TextStream(decode)
    for token in tokenizer.encode("你好 👋 world " * 100):
        stream.push(token)
    assert max(lengths) < 64
