"""History is the truth, and the cache only saves time."""

import functools

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import QUESTIONS, TEMPLATE, byte_tokenizer, converse, float_model, low_bit_model

import lowbit_llm
from lowbit_llm.nn.cache_argument import cache_argument_of
from lowbit_llm.ops import native

# Printable bytes only, so that a reply's text gives its tokens back.
PLAIN = {"max_new_tokens": 6, "suppress_tokens": list(range(94, 264))}
cached_model = functools.cache(low_bit_model)


def ask(model, question, history=None, cache=None, **options):
    options = {**PLAIN, "return_past_key_values": True, **options}
    return list(model.stream_chat(byte_tokenizer(), question, history, cache, **options))[-1]


@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.slow(30)
def test_ten_turns_on_a_real_model(smol, smol_tokenizer, do_sample):
    options = {"max_new_tokens": 12, "do_sample": do_sample}
    shown, caches = converse(smol, smol_tokenizer, QUESTIONS, True, **options)
    assert shown == converse(smol, smol_tokenizer, QUESTIONS, False, **options)[0]
    assert all(
        new.reused_tokens >= len(old.token_ids) - 12
        for old, new in zip(caches, caches[1:], strict=False)
    )
    assert not any(text.endswith("\ufffd") for turn in shown for text in turn)


@pytest.mark.slow(20)
def test_unfused_turns_part_only_at_a_near_tie(smol, smol_tokenizer):
    model, tokenizer = smol, smol_tokenizer
    lowbit_llm.optimize_model(model, None, optimize_llm=False)
    caches = converse(model, tokenizer, QUESTIONS[:5], True, max_new_tokens=8)[1]
    cold_caches = converse(model, tokenizer, QUESTIONS[:5], False, max_new_tokens=8)[1]
    assert caches[-1].reused_tokens > 100
    pairs = list(zip(caches[-1].token_ids, cold_caches[-1].token_ids, strict=False))
    parting = next((index for index, (a, b) in enumerate(pairs) if a != b), None)
    if parting is not None:
        logits = model(torch.tensor([caches[-1].token_ids[:parting]])).logits[0, -1]
        assert logits.max() - logits[list(pairs[parting])].min() < 0.25


def interrupted_turn(model, question, history, cache, native_calls, monkeypatch):
    """Ctrl-C right after so many native calls. Returns the last cache that was seen."""
    honest, calls = native.call, iter(range(native_calls))

    def call(*arguments):
        honest(*arguments)
        if next(calls, None) is None:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(native, "call", call)
        # A step is one call, and short drafts leave enough of them to interrupt.
        options = {**PLAIN, "max_new_tokens": 40, "lookahead": 2, "return_past_key_values": True}
        for step in model.stream_chat(byte_tokenizer(), question, history, cache, **options):
            cache = step[2]
    return cache


ACTIONS = st.sampled_from(["ask", "ask", "edit", "retry", "abandon", "interrupt", "stale", "none"])


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
@settings(max_examples=12)
@given(steps=st.lists(st.tuples(ACTIONS, st.integers(0, 9)), min_size=4, max_size=9))
def test_any_edits_and_caches_equal_a_cold_run(monkeypatch, family, steps):
    model, history, caches = cached_model(family), [], [None]
    for action, number in steps:
        question, cache = QUESTIONS[number] * (1 + number % 3 * 4), caches[-1]
        if action == "edit" and history:
            history[number % len(history)] = ("edited", history[0][1] + "!")
        elif action == "retry" and history:
            question = history.pop()[0]
        elif action == "abandon":
            stream = model.stream_chat(
                byte_tokenizer(), question, history, cache, return_past_key_values=True, **PLAIN
            )
            _, history, cache = next(stream)
        elif action == "interrupt":
            cache = interrupted_turn(model, question, history, cache, number, monkeypatch)
        elif action in ("stale", "none"):
            cache = caches[number % len(caches)] if action == "stale" else None
        results = []
        for passed in (cache, None):
            torch.manual_seed(number)
            results.append(ask(model, question, history, passed, do_sample=number % 2 == 1))
        warm, cold = results
        assert warm[:2] == cold[:2] and warm[2].token_ids == cold[2].token_ids
        assert torch.equal(warm[2].layers[1].keys, cold[2].layers[1].keys)
        history = warm[1]
        caches.append(warm[2])


def test_the_reply_is_what_generate_gives(tokenizer):
    model = cached_model("llama")
    ids = tokenizer.apply_chat_template(
        [{"role": "user", "content": "hi"}], add_generation_prompt=True, return_tensors="pt"
    )
    for options in (
        {},
        {"do_sample": True, "top_p": 0.7},
        {"num_beams": 3},
        {"use_cache": False},
        {"repetition_penalty": 2.0},
    ):
        torch.manual_seed(0)
        expected = model.generate(**ids, **PLAIN, **options)[0, -6:]
        torch.manual_seed(0)
        assert ask(model, "hi", **options)[0] == tokenizer.decode(expected)


def test_history_keeps_its_shape_and_the_callers_is_untouched():
    model, pairs = cached_model("llama"), [("a", "b")]
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    response, history, _ = ask(model, "c", pairs)
    assert history == [("a", "b"), ("c", response)] and len(pairs) == 1
    added = [{"role": "user", "content": "c"}, {"role": "assistant", "content": response}]
    assert ask(model, "c", messages)[1] == messages + added and len(messages) == 2


def test_template_arguments_are_passed_and_others_refused(tokenizer):
    model, tool = cached_model("llama"), {"name": "clock"}
    prompt = tokenizer.decode(ask(model, "hi", enable_thinking=True, tools=[tool])[2].token_ids)
    assert prompt.startswith('[{"name": "clock"}]<s>u:hi</s><s>a:?')
    with pytest.raises(TypeError, match="temprature is neither"):
        ask(model, "hi", temprature=0.5)


def test_a_cache_of_another_model_is_refused():
    _, history, cache = ask(cached_model("llama"), "hi")
    with pytest.raises(ValueError, match="another model"):
        ask(low_bit_model(seed=1), "more", history, cache)
    with pytest.raises(TypeError, match="does not know its tokens"):
        ask(cached_model("llama"), "more", history, transformers.DynamicCache())
    assert ask(low_bit_model(), "more", history, cache)[2].reused_tokens == len(cache.token_ids)


def test_a_cache_of_another_adapter_is_refused():
    import peft

    model = low_bit_model()
    _, history, cache = ask(model, "hi")
    model.add_adapter(peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    with pytest.raises(ValueError, match="another adapter"):
        ask(model, "more", history, cache)


HYBRID = {"layer_types": ["conv", "full_attention"], "head_dim": ...}


@pytest.mark.parametrize(
    "family, fields, can_go_back",
    [
        ("mistral", {}, True),
        ("olmo2", {}, True),
        ("cohere2", {"sliding_window": 8}, True),
        ("lfm2", HYBRID, False),
    ],
)
def test_other_kinds_of_model_reuse_what_they_can_and_say_so(tmp_path, family, fields, can_go_back):
    float_model(family, **fields).save_pretrained(tmp_path)
    model = lowbit_llm.AutoModelForCausalLM.from_pretrained(tmp_path)
    _, history, cache = ask(model, "a first question, longer than the window")
    response, history, cache = ask(model, "second", history, cache)
    assert cache.reused_tokens > 40 and response == ask(model, "second", history[:1])[0]
    response, _, cache = ask(model, "edited", history[:1], cache)
    assert response == ask(model, "edited", history[:1])[0]
    assert cache.reused_tokens > 40 if can_go_back else "cannot go back" in cache.reuse_note


@pytest.mark.parametrize("family", ["mamba", "rwkv"])
def test_models_with_other_names_for_their_cache_follow_generate(tmp_path, tokenizer, family):
    float_model(family, hidden_size=32).save_pretrained(tmp_path)
    model = lowbit_llm.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert ask(model, "hi")[0] == ask(model, "hi", use_cache=False)[0]


def test_the_cache_is_passed_by_the_name_that_a_forward_knows():
    assert cache_argument_of(lambda self, cache_params=None, **kwargs: None) == "cache_params"


def test_a_model_that_ignores_its_cache_is_refused():
    model = float_model("openai-gpt", hidden_size=32, max_position_embeddings=64)
    chat = lowbit_llm.Chat(model, byte_tokenizer(), **PLAIN)
    with pytest.raises(ValueError, match="did not fill the cache.*use_cache=False"):
        chat.send("hi")
    assert len(chat.send("hi", use_cache=False)) == 6


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
@pytest.mark.parametrize("second", ["crossed by the question", "two!"])
def test_no_prefix_is_reused_across_a_rope_boundary(kind, second):
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 8.0}
    if kind == "longrope":
        rope |= {
            "short_factor": [1.0] * 32,
            "long_factor": [4.0] * 32,
            "original_max_position_embeddings": 32,
        }
    model = low_bit_model(
        rope_parameters=rope, max_position_embeddings=32 if kind == "dynamic" else 256
    )
    questions = ["one", second, "three", "four"]
    shown, caches = converse(model, byte_tokenizer(), questions, True, **PLAIN)
    cold, cold_caches = converse(model, byte_tokenizer(), questions, False, **PLAIN)
    assert shown == cold and torch.equal(caches[-1].layers[1].keys, cold_caches[-1].layers[1].keys)
    assert second == "two!" or "rotary embedding changes" in caches[1].reuse_note
    assert kind == "dynamic" or all(cache.reused_tokens for cache in caches[2:])


def test_a_stop_string_never_shows_even_in_part(tokenizer):
    model = cached_model("llama")
    whole = ask(model, "hi", max_new_tokens=20)[0]
    stop = whole[8:12]
    shown = [
        text
        for text, _ in model.stream_chat(
            tokenizer, "hi", **PLAIN | {"max_new_tokens": 20}, stop_strings=[stop]
        )
    ]
    assert shown[-1] == whole[: whole.index(stop)] and all(
        shown[-1].startswith(text) for text in shown
    )


@pytest.mark.parametrize(
    "history, message",
    [
        ([("a", "b"), ("c",)], r"history\[1\] is not a \(question, reply\) pair"),
        ([("a", None)], r"history\[0\]"),
        ([{"role": "user", "content": "a"}, ("b", "c")], r"history\[1\] is not a message"),
        ([{"content": "a"}], r'history\[0\] has no "role"'),
        ([{"role": "user"}], r"history\[0\] has no text"),
    ],
)
def test_a_malformed_history_names_the_entry(history, message):
    with pytest.raises(ValueError, match=message):
        ask(cached_model("llama"), "hi", history)


def test_a_tokenizer_without_template_or_special_tokens(tokenizer):
    bare = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend_tokenizer)
    model = low_bit_model(pad_token_id=None, bos_token_id=None, eos_token_id=None)
    with pytest.raises(ValueError, match="no chat template.*chat_template="):
        model.chat(bare, "hi")
    assert len(model.chat(bare, "hi", chat_template=TEMPLATE, **PLAIN)[0]) == 6
