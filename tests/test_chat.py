"""The Chat object, and chats on disk."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny import byte_tokenizer, low_bit_model

import lowbit_llm
from lowbit_llm import Chat
from lowbit_llm.chat import notebook
from lowbit_llm.kernels.library import supported_isas

PLAIN = {"max_new_tokens": 6, "suppress_tokens": list(range(94, 264))}
FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(scope="module")
def model():
    return low_bit_model()


@pytest.fixture
def chat(model, tokenizer):
    return Chat(model, tokenizer, system="Be brief.", **PLAIN)


def cold_reply(chat, question):
    return Chat(chat._model, byte_tokenizer(), history=chat.history, **PLAIN).send(question)


def test_send_stream_regenerate_and_undo(chat):
    first = chat.send("one")
    second = "".join(chat.stream("two"))
    assert [message["content"] for message in chat.history] == [
        "Be brief.",
        "one",
        first,
        "two",
        second,
    ]
    assert chat.regenerate() == second and len(chat.history) == 5
    assert chat.stats[-1].reused_tokens == chat.stats[-1].prompt_tokens - 1
    assert chat.regenerate(do_sample=True, temperature=9.0) != second
    assert chat.undo() == "two" and chat.send("two") == second
    stats = chat.stats[-1]
    assert (stats.new_tokens, stats.finish_reason) == (6, "length") and stats.tokens_per_second > 0
    chat.undo(), chat.undo()
    for nothing_left in (chat.undo, chat.regenerate):
        with pytest.raises(ValueError, match="There is no"):
            nothing_left()


def test_progress_runs_from_nothing_to_all_new_tokens(chat):
    chat.send("short")
    seen = []
    chat.send("long " * 140, on_progress=seen.append)
    assert {(each.total, each.cached) for each in seen} == {
        (chat.stats[-1].prompt_tokens, chat.stats[-1].reused_tokens)
    }
    fractions = [each.fraction for each in seen]
    assert (
        fractions == sorted(set(fractions))
        and len(seen) > 3
        and (fractions[0], fractions[-1]) == (0, 1)
    )


def test_an_interrupted_prefill_keeps_its_work_and_not_its_question(chat):
    def interrupt(progress):
        if progress.processed:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        chat.send("long " * 140, on_progress=interrupt)
    assert len(chat.history) == 1
    assert cold_reply(chat, "long " * 100) == chat.send("long " * 100)
    assert chat.stats[-1].reused_tokens > 100


def test_an_abandoned_stream_keeps_its_text_and_cannot_overwrite_later_turns(chat):
    stream = chat.stream("one")
    piece = next(stream)
    assert cold_reply(chat, "two") == chat.send("two")
    assert list(stream) == [] and chat.history[2]["content"] == piece and len(chat.history) == 5


def test_a_full_window_is_an_error_or_drops_old_turns(tokenizer):
    model = low_bit_model(max_position_embeddings=100)
    strict, dropping = (
        Chat(model, tokenizer, system="Hi", when_full=mode, **PLAIN) for mode in ("error", "drop")
    )
    with pytest.raises(ValueError, match='window.*100.*when_full="drop"'):
        for number in range(9):
            strict.send(f"question {number}")
    assert strict.history[-1]["role"] == "assistant"
    for number in range(9):
        dropping.send(f"question {number}")
    assert (
        dropping.history[0]["content"] == "Hi" and dropping.history[-2]["content"] == "question 8"
    )
    assert len(dropping.history) < 10 and all(stats.new_tokens == 6 for stats in dropping.stats)


@pytest.mark.parametrize(
    "family, options",
    [
        ("llama", {}),
        ("gemma2", {"kv_cache": "int8"}),
        ("llama", {"optimize_llm": False}),
        ("olmo2", {}),
    ],
)
def test_a_saved_chat_resumes_with_its_cache(tmp_path, tokenizer, family, options):
    chat, path = (
        Chat(low_bit_model(family, options=options), tokenizer, **PLAIN),
        tmp_path / "对话 1",
    )
    chat.send("你好 👋" * 9)
    chat.save(path)
    resumed = Chat.load(path, low_bit_model(family, options=options), tokenizer)
    resumed.save(path)
    assert resumed.send("more") == chat.send("more") and resumed.history == chat.history
    assert resumed.stats[-1].reused_tokens == chat.stats[-1].reused_tokens > 100
    assert torch.equal(resumed._cache.layers[1].keys, chat._cache.layers[1].keys)


@pytest.mark.skipif(len(supported_isas()) < 2, reason="needs a second instruction set")
def test_with_other_kernels_a_saved_chat_is_read_again(
    chat, model, tokenizer, tmp_path, monkeypatch
):
    chat.send("one")
    chat.save(tmp_path / "chat")
    monkeypatch.setenv("LOWBIT_ISA", "portable")
    resumed = Chat.load(tmp_path / "chat", model, tokenizer)
    assert cold_reply(chat, "two") == resumed.send("two")
    assert resumed.stats[-1].reused_tokens == 0 and "other kernels" in str(resumed.stats[-1])


def test_another_model_gets_only_the_history(chat, tokenizer, tmp_path):
    chat.send("one")
    chat.save(tmp_path / "chat")
    with pytest.raises(ValueError, match="another model.*history_only=True"):
        Chat.load(tmp_path / "chat", low_bit_model(seed=1), tokenizer)
    assert (
        Chat.load(tmp_path / "chat", low_bit_model(seed=1), tokenizer, history_only=True).history
        == chat.history
    )


def test_damaged_and_newer_files_are_named(chat, model, tokenizer, tmp_path):
    chat.send("one")
    chat.save(tmp_path / "chat")
    tensors = load_file(tmp_path / "chat")
    [(key, record)] = safe_open(tmp_path / "chat", "pt").metadata().items()
    (tmp_path / "cut").write_bytes((tmp_path / "chat").read_bytes()[:-1])
    save_file(
        tensors | {"0.page.0": torch.zeros(9, dtype=torch.int8)}, tmp_path / "short", {key: record}
    )
    save_file(tensors, tmp_path / "newer", {key: json.dumps({"version": 2})})
    for name, message in (
        ("cut", "is damaged"),
        ("short", "is damaged"),
        ("newer", "has chat format version 2. Upgrade"),
    ):
        with pytest.raises(ValueError, match=f"{name} {message}"):
            Chat.load(tmp_path / name, model, tokenizer)


def test_version_1_opens(tokenizer):
    model = lowbit_llm.AutoModelForCausalLM.load_low_bit(FIXTURES / "checkpoint-v1")
    chat = Chat.load(FIXTURES / "chat-v1.safetensors", model, tokenizer)
    assert [message["content"] for message in chat.history[:2]] == ["Be brief.", "你好 👋"]
    assert cold_reply(chat, "more") == chat.send("more")


def test_a_models_markup_stays_text_in_a_notebook():
    markup = notebook.render(
        "**bold** <script>x()</script> [a](javascript:x()) ![b](http://localhost/b)"
    )
    assert "<strong>bold</strong> &lt;script&gt;" in markup
    assert "<img" not in markup and 'href="javascript' not in markup
