"""Recurrent and sliding state: snapshots, their memory, and layers that run their own forward."""

import copy
import pickle

import pytest
import torch
from tiny import (
    TEMPLATE,
    byte_tokenizer,
    last_call_was_fused,
    logits_in_chunks,
    low_bit_model,
    random_ids,
    relative_error,
)

import lowbit_llm
from lowbit_llm import Chat
from lowbit_llm.batching.scheduler import Scheduler

IDS = random_ids(2, 90)
LOSSY = ["qwen3_5_text", "gemma4_text"]
SYSTEM = "A long system prompt. " * 20
# As Qwen3.5's does, it opens each reply with reasoning that the history then leaves out.
DROPS_REASONING = TEMPLATE.replace("<s>a:{%", "<s>a:<think>{%")
OPTIONS = {"max_new_tokens": 30, "suppress_tokens": [*range(128, 264)], "do_sample": False}


def next_logits(chat, question):
    seen = []
    chat.send(question, logits_processor=[lambda _, scores: seen.append(scores.clone()) or scores])
    return torch.cat(seen)


def assert_as_if_cold(chat, model, question, **options):
    cold = Chat(model, byte_tokenizer(), history=chat.history, **OPTIONS, **options)
    assert torch.equal(next_logits(chat, question), next_logits(cold, question))
    return chat.stats[-1]


@pytest.mark.parametrize("family", LOSSY)
def test_a_template_that_rewrites_the_last_reply_costs_one_exchange(tmp_path, tokenizer, family):
    model, template = low_bit_model(family), {"chat_template": DROPS_REASONING}
    chat = Chat(model, tokenizer, system=SYSTEM, **OPTIONS, **template)
    chat.send("First")
    for turn in range(11):
        if turn == 5:
            chat.save(tmp_path / "chat")
            before, chat = chat.stats[-1], Chat.load(tmp_path / "chat", model, tokenizer)
        else:
            before = chat.stats[-1]
        stats = assert_as_if_cold(chat, model, "Question " * (1 + turn % 3 * 4), **template)
        assert stats.reused_tokens >= before.prompt_tokens - len("sa:<think>")
    assert len(chat._cache.state.snapshots) == 8


@pytest.mark.parametrize("family", LOSSY)
def test_undo_regenerate_and_edits_go_back_to_a_snapshot(tokenizer, family):
    model = low_bit_model(family)
    chat = Chat(model, tokenizer, system=SYSTEM, **OPTIONS)
    for question in ("one " * 100, "two " * 100, "three " * 100):
        reply = chat.send(question)
    assert chat.regenerate() == reply
    assert chat.stats[-1].prompt_tokens - chat.stats[-1].reused_tokens < 8
    chat.undo()
    assert assert_as_if_cold(chat, model, "other").reused_tokens >= chat.stats[1].prompt_tokens
    chat.history[1]["content"] = "edited"
    assert assert_as_if_cold(chat, model, "last").reused_tokens > len(SYSTEM)


@pytest.mark.parametrize("family", LOSSY)
def test_requests_share_a_system_prompt(tokenizer, family):
    model, system = low_bit_model(family), {"role": "system", "content": SYSTEM}
    chats = [[system, {"role": "user", "content": f"{n} " * 200}] for n in range(4)]
    results = lowbit_llm.generate_many(model, tokenizer, chats, progress=False, **OPTIONS)
    assert sorted(each.cached_tokens > len(SYSTEM) for each in results) == [False, True, True, True]
    for result, (_, question) in zip(results, chats, strict=True):
        assert result.text == Chat(model, tokenizer, system=SYSTEM, **OPTIONS).send(
            question["content"]
        )


def test_sliding_layers_free_their_past_and_are_counted_so(tokenizer):
    model = low_bit_model("gemma3_text")
    chat = Chat(model, tokenizer, **OPTIONS)
    chat.send("x" * 3000)
    state = chat._cache.state
    sliding, full = ([page for page in pool.pages if page is not None] for pool in state.pools)
    assert len(sliding) <= 7 and len(full) == 48
    held = sum(page.nbytes for page in sliding + full)
    assert held <= state.nbytes(state.length) < 1.2 * held
    assert_as_if_cold(chat, model, "More")


@pytest.mark.parametrize("optimize", [True, False])
def test_a_recurrent_state_is_counted_once_and_not_for_each_token(optimize):
    model = low_bit_model("qwen3_5_text", options={"optimize_llm": optimize})
    pool = Scheduler(model, 1, None, 48).pool
    per_token = (pool.bytes_for(6464) - pool.bytes_for(64)) / 6400
    assert per_token == 2 * 2 * 64 * (2 if optimize else 4)
    assert pool.bytes_for(64) - 64 * per_token >= 4 * 32 * 48 * 4


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next", "lfm2", "granitemoehybrid"])
def test_a_recurrent_layer_can_step_back_and_forth_on_one_cache(family):
    model = low_bit_model(family, num_experts_per_tok=4)
    expected = lowbit_llm.dequantize(model)(IDS).logits
    noise = relative_error(model(IDS).logits[:, 30:38], expected[:, 30:38])
    names = "linear_attn", "0.conv", "mamba"
    [mixer] = (module for name, module in model.named_modules() if name.endswith(names))
    cache = model(IDS[:, :20]).past_key_values
    cache.activate_past_recording()
    model(IDS[:, 20:33], past_key_values=cache)
    cache.crop(-3)
    with mixer.register_forward_hook(lambda *_: None):
        own = logits_in_chunks(model, IDS[:, 30:34], [1, 1, 1, 1], cache=cache)
        assert sorted(last_call_was_fused(model)) == [False, True]
    fused = model(IDS[:, 34:], past_key_values=cache).logits
    assert all(last_call_was_fused(model))
    assert relative_error(own, expected[:, 30:34]) < 1.5 * noise
    assert relative_error(fused[:, :4], expected[:, 34:38]) < 1.5 * noise


@pytest.mark.parametrize(
    "change, reason",
    [
        ({"linear_key_head_dim": 24}, "head size, 24"),
        ({"linear_value_head_dim": 24}, "value size, 24"),
        ({"linear_conv_kernel_dim": 17}, "16 taps"),
        ({"hidden_act": "gelu_pytorch_tanh"}, "gelu_pytorch_tanh"),
    ],
)
def test_a_delta_net_that_the_ops_cannot_take_runs_its_own_forward(change, reason):
    with pytest.warns(UserWarning, match=f"layers are not fused .*{reason}.*more slowly"):
        model = low_bit_model("qwen3_5_text", **change)
    expected = lowbit_llm.dequantize(model)(IDS[:, :24]).logits
    ours = logits_in_chunks(model, IDS[:, :24], [21, 1, 1, 1])
    noise = relative_error(
        lowbit_llm.optimize_model(model, None, False)(IDS[:, :24]).logits, expected
    )
    assert relative_error(ours, expected) < 1.5 * noise


@torch.no_grad()
def test_a_recurrent_cache_can_be_read_and_copied_but_not_cropped_or_written():
    model = low_bit_model("qwen3_5_text")
    cache, stock = (
        each(IDS[:, :40]).past_key_values for each in (model, lowbit_llm.dequantize(model))
    )
    states = cache.layers[0].recurrent_states[0]
    assert relative_error(states, stock.layers[0].recurrent_states[0]) < 0.05
    with pytest.raises(RuntimeError, match="belongs to a fused model"):
        states.zero_()
    with pytest.raises(RuntimeError, match="cannot go back"):
        cache.crop(-1)
    for each in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)), cache):
        assert torch.equal(
            model(IDS[:, 40:], past_key_values=each).logits, model(IDS).logits[:, 40:]
        )


@torch.no_grad()
def test_latent_attention_can_step_back_and_forth_on_one_cache():
    model = low_bit_model("deepseek_v3", first_k_dense_replace=2)
    expected = lowbit_llm.dequantize(model)(IDS).logits
    noise, cache = relative_error(model(IDS).logits, expected), model(IDS[:, :30]).past_key_values
    assert cache.layers[0].batch.rows[0].nbytes(64) == 2 * 64 * (80 + 16) * 2
    with model.model.layers[1].self_attn.register_forward_hook(lambda *_: None):
        own = model(IDS[:, 30:50], past_key_values=cache).logits
        assert last_call_was_fused(model) == [True, False]
    fused = model(IDS[:, 50:], past_key_values=cache).logits
    assert relative_error(torch.cat((own, fused), dim=1), expected[:, 30:]) < 1.5 * noise


@pytest.mark.parametrize("family", ["gemma4_text", "glm_moe_dsa", "qwen4_moe_text"])
def test_layers_that_depend_on_each_other_leave_the_ops_together(tokenizer, family):
    model, options = low_bit_model(family), {"max_new_tokens": 3, "do_sample": False}
    unfused = low_bit_model(family, options={"optimize_llm": False})
    cache = model(IDS[:, :30]).past_key_values
    with model.model.layers[1].mlp.register_forward_hook(lambda *_: None):
        torch.testing.assert_close(model(IDS).logits, unfused(IDS).logits, atol=0.1, rtol=0)
        assert not any(last_call_was_fused(model))
        assert model.generate(IDS[:1, :9], **options).shape == (1, 12)
        assert Chat(model, tokenizer, **OPTIONS | options).send("Hello")
        with pytest.raises(ValueError, match="cannot read the cache that this model's fused"):
            model(IDS[:, 30:], past_key_values=cache)
    assert torch.equal(model(IDS[:, 30:], past_key_values=cache).logits, model(IDS).logits[:, 30:])
