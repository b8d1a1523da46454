"""The Chat object, and chats on disk."""

import copy
import json
import sys
import types
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny import byte_tokenizer, low_bit_model

import lowbit_llm
from lowbit_llm import Chat
from lowbit_llm.chat import notebook, storage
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
        ("llama", {"kv_cache": "int4"}),
        ("llama", {"optimize_llm": False}),
        ("apertus", {}),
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


@pytest.fixture
def saved(chat, tmp_path):
    chat.send("one")
    chat.save(tmp_path / "chat")
    return tmp_path / "chat"


def with_tensors(change):
    def damage(path):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        save_file(tensors | change(tensors), path, safe_open(path, "pt").metadata())

    return damage


def with_bytes(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


CACHE_DAMAGE = {
    "a bit": with_bytes(lambda data: data[:-999] + bytes([data[-999] ^ 1]) + data[-998:]),
    "cut in the tensors": with_bytes(lambda data: data[:-1]),
    "cut in their table": with_bytes(lambda data: data[: data.index(b"data_offsets")]),
    "the header's length": with_bytes(lambda data: b"\xff" * 8 + data[8:]),
    "the layout": with_bytes(
        lambda data: data.replace(b'boundary\\": false', b'boundary\\": true ')
    ),
    "token ids": with_tensors(lambda old: {"token_ids": old["token_ids"].flip(0)}),
    "a short page": with_tensors(lambda old: {"0.0": old["0.0"][:9]}),
    "another tensor": with_tensors(lambda _: {"state": torch.ones(1)}),
}


@pytest.mark.parametrize("damage", CACHE_DAMAGE)
def test_a_damaged_cache_is_dropped(chat, saved, model, tokenizer, damage):
    CACHE_DAMAGE[damage](saved)
    with pytest.warns(UserWarning, match="cache in .*chat is damaged"):
        resumed = Chat.load(saved, model, tokenizer)
    assert resumed.history == chat.history and resumed.send("two") == chat.send("two")
    assert resumed.stats[-1].reused_tokens == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.replace(b"brief", b"grief"),
        lambda data: data.replace(b'tokens\\": 6', b'tokens\\": 7'),
        lambda data: data.replace(b'version\\": 3', b'version\\": 1'),
        lambda data: data[:100],
        lambda data: b"",
    ],
)
def test_damaged_history_or_settings_are_refused(saved, model, tokenizer, change):
    with_bytes(change)(saved)
    for history_only in (False, True):
        with pytest.raises(ValueError, match="chat is damaged"):
            Chat.load(saved, model, tokenizer, history_only=history_only)


def test_a_newer_file_is_named(model, tokenizer, tmp_path):
    save_file({}, tmp_path / "newer", {"lowbit_llm.chat": json.dumps({"version": 99})})
    with pytest.raises(ValueError, match="newer has chat format version 99. Upgrade"):
        Chat.load(tmp_path / "newer", model, tokenizer)


def test_a_loaded_chat_is_free_of_its_file(chat, saved, model, tokenizer):
    resumed = Chat.load(saved, model, tokenizer)
    with saved.open("rb+") as file:
        file.write(bytes(saved.stat().st_size))
    assert torch.equal(resumed._cache.layers[1].keys, chat._cache.layers[1].keys)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("version", [1, 2])
def test_every_version_opens(tokenizer, monkeypatch, version):
    """The kernels are made to match: even then, a cache without a checksum is not used."""
    model = lowbit_llm.AutoModelForCausalLM.load_low_bit(FIXTURES / "checkpoint-v1")
    path = FIXTURES / f"chat-v{version}.safetensors"
    kernels = json.loads(safe_open(path, "pt").metadata()["lowbit_llm.chat"])["fingerprint"][
        "kernels"
    ]
    identity = storage.fingerprint(model)._replace(kernels=kernels)
    monkeypatch.setattr(storage, "fingerprint", lambda *_, **__: identity)
    chat = Chat.load(path, model, tokenizer)
    assert [message["content"] for message in chat.history[:2]] == ["Be brief.", "你好 👋"]
    assert bool(chat._cache.token_ids) == (version > 1)
    assert cold_reply(chat, "more") == chat.send("more")


def swap_mlps(model):
    first, second = model.model.layers
    first.mlp, second.mlp = second.mlp, first.mlp


def swap_two_values(model):
    values = model.model.layers[0].input_layernorm.weight.detach().numpy()
    values[[0, 2]] = values[[2, 0]]


def flip_a_packed_bit(model):
    model.model.layers[0].self_attn.v_proj._parameters["weight"].data[64, 3] ^= 1


EDITS = {
    "data": lambda model: model.model.layers[0].input_layernorm.weight.data.mul_(2),
    "numpy": swap_two_values,
    "packed": flip_a_packed_bit,
    "modules": swap_mlps,
    "activation": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.GELU()),
    "buffer": lambda model: model.model.rotary_emb.inv_freq.data.mul_(2),
    "attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
    "attention": lambda model: model.set_attn_implementation("eager"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_after_an_edit_of_the_model_the_history_is_read_again(model, tokenizer, edit):
    chat = Chat(copy.deepcopy(model), tokenizer, **PLAIN)
    chat.send("one")
    EDITS[edit](chat._model)
    assert cold_reply(chat, "two") == chat.send("two")
    assert chat.stats[-1].reused_tokens == 0 and chat.stats[-1].reuse_note
    chat.send("three")
    assert chat.stats[-1].reused_tokens > 20


def test_the_scheduler_forgets_its_prefixes_after_an_edit(model, tokenizer):
    model = copy.deepcopy(model)

    def edit_once(index, result):
        if not done:
            swap_mlps(model)
        done.append(result)

    done, prompts = [], ["the same prompt"] * 3
    lowbit_llm.generate_many(model, tokenizer, prompts, max_streams=1, on_result=edit_once, **PLAIN)
    assert [result.cached_tokens > 0 for result in done] == [False, False, True]


def test_nothing_is_reused_that_a_hook_may_have_changed(chat, model):
    strength = [1.0]
    steer = torch.no_grad()(lambda _, __, output: output * strength[0])
    with model.model.layers[0].register_forward_hook(steer):
        chat.send("one")
        strength[0] = -3.0
        assert cold_reply(chat, "two") == chat.send("two")
    assert cold_reply(chat, "three") == chat.send("three")
    assert all(each.reused_tokens == 0 and "hook" in each.reuse_note for each in chat.stats[1:])


def test_a_chat_saved_after_an_edit_belongs_to_the_edited_model(model, tokenizer, tmp_path):
    chat = Chat(copy.deepcopy(model), tokenizer, **PLAIN)
    chat.send("one")
    EDITS["data"](chat._model)
    chat.save(tmp_path / "chat")
    assert Chat.load(tmp_path / "chat", chat._model, tokenizer).send("two") == chat.send("two")


def test_dropping_many_turns_tokenizes_the_history_a_few_times(model, tokenizer, monkeypatch):
    history = [(f"question {number}", "reply") for number in range(300)]
    chat = Chat(model, tokenizer, history=history, when_full="drop", max_length=200, **PLAIN)
    counts, encode = [], chat._dialect.prompt_ids
    monkeypatch.setattr(
        chat._dialect, "prompt_ids", lambda *given: counts.append(len(given[0])) or encode(*given)
    )
    chat.send("Hi")
    assert sum(counts) < 3 * 600
    # Three quarters of the room are 145 tokens: 9 for the question, and 25 for each older turn.
    assert chat.stats[-1].prompt_tokens == 9 + 5 * 25


@pytest.fixture
def page(monkeypatch):
    """A notebook's shell, which keeps what is displayed."""
    shell = types.SimpleNamespace(kernel=None, execution_count=1, updates=[])
    shell.displayhook = types.SimpleNamespace(msg={})
    handle = types.SimpleNamespace(update=lambda data, raw: shell.updates.append(data))
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    display = types.SimpleNamespace(display=lambda *_, **__: handle)
    monkeypatch.setitem(sys.modules, "IPython.display", display)
    return shell


def test_a_reply_is_silent_only_as_the_result_of_its_own_cell(chat, page):
    reply = chat.send("one")
    assert page.updates[-1]["text/plain"] == reply and callable(reply._ipython_display_)
    assert type(copy.deepcopy(reply)) is str
    page.displayhook.msg = None
    assert reply._ipython_display_ is None
    page.displayhook.msg, page.execution_count = {}, 2
    assert reply._ipython_display_ is None


def test_a_long_reply_is_rendered_less_often(page, monkeypatch):
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)

    def render(text):
        clock.now += len(text) * 1e-4
        return text

    monkeypatch.setattr(notebook, "time", clock)
    monkeypatch.setattr(notebook, "render", render)
    view = notebook.NotebookView()
    for length in range(5000):
        clock.now += 0.02
        view.show_reply("a" * length)
    assert len(page.updates) > 10 and sum(len(each["text/plain"]) for each in page.updates) < 60_000


def test_a_models_markup_stays_text_in_a_notebook():
    markup = notebook.render(
        "**bold** <script>x()</script> [a](javascript:x()) ![b](http://localhost/b)"
    )
    assert "<strong>bold</strong> &lt;script&gt;" in markup
    assert "<img" not in markup and 'href="javascript' not in markup
