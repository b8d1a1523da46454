"""Gemma 4's assistant drafts from the model's own cache, as the stock one does from a copy."""

import argparse
import copy

import pytest
import torch
import transformers
from tiny import VOCABULARY, byte_tokenizer, float_model, low_bit_model, random_ids, relative_error

import lowbit_llm
from lowbit_llm.cli.loading import drafting_options
from lowbit_llm.generation.assistant import AssistantDrafter, _FusedAssistant
from lowbit_llm.generation.draft_length import Acceptance
from lowbit_llm.kernels.pages import Pages

pytestmark = pytest.mark.skipif(
    "gemma4_unified_assistant" not in transformers.CONFIG_MAPPING,
    reason="needs a newer transformers",
)

KINDS = ["sliding_attention", "full_attention"]
SHAPE = {
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 6,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "enable_moe_block": False,
    "use_double_wide_mlp": False,
    "attention_k_eq_v": False,
    "num_global_key_value_heads": None,
}
TARGETS = {
    "gemma4": {"num_hidden_layers": 6, "layer_types": KINDS * 3, "num_kv_shared_layers": 2},
    "gemma4_unified": {
        "layer_types": KINDS,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
}
OPTIONS = {"max_new_tokens": 10, "eos_token_id": [], "lookahead": 3}
PLAIN = OPTIONS | {"lookahead": 0}


def target(name, **options):
    settings = SHAPE | TARGETS[name] | {"hidden_size": 128}
    model = float_model(f"{name}_text", **settings)
    for layer in model.model.layers:  # Gemma 4 does not scale its scores
        layer.self_attn.q_norm.weight.data *= 0.2
    return lowbit_llm.optimize_model(model, "sym_int8", **options)


def float_assistant(name):
    """The first kind has its vocabulary in clusters."""
    text = SHAPE | TARGETS[name] | {"model_type": f"{name}_text", "vocab_size": VOCABULARY}
    text |= {"hidden_size": 64, "num_hidden_layers": 2, "layer_types": KINDS}
    config = transformers.AutoConfig.for_model(
        f"{name}_assistant",
        text_config=text | {"num_kv_shared_layers": 2},
        backbone_hidden_size=128,
        use_ordered_embeddings=name == "gemma4",
        num_centroids=12,
        centroid_intermediate_top_k=3,
    )
    assistant = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for path, parameter in assistant.named_parameters():
            if parameter.dim() == 2:
                parameter.normal_(std=parameter.shape[1] ** -0.5)
            elif "q_norm" in path:
                parameter.fill_(0.3)
        if assistant.masked_embedding is not None:
            assistant.masked_embedding.token_ordering.copy_(torch.randperm(VOCABULARY))
    return assistant


@pytest.fixture
def drafts(monkeypatch, cheap_drafts):
    """Every draft is as long as allowed. They are listed by their texts."""
    found = {}

    def together(self, requests, real=AssistantDrafter.draft_together):
        drafted = real(self, requests)
        found.update(zip((tuple(each.tokens) for each in requests), drafted, strict=True))
        return drafted

    monkeypatch.setattr(AssistantDrafter, "draft_together", together)
    monkeypatch.setattr(Acceptance, "best_length", lambda self, evidence, price, most: most)
    return found


def stock_draft(model, assistant, text, length):
    """By transformers' candidate generator. Also gives the assistant's first output."""
    from transformers.generation.candidate_generator import (
        SinglePositionMultiTokenCandidateGenerator as Generator,
    )

    ids, outputs = torch.tensor([text]), []
    assistant.generation_config.num_assistant_tokens = length
    config = transformers.GenerationConfig(max_length=1000)
    generator = Generator(assistant, model.get_input_embeddings(), config)
    read = model(ids[:, :-1], **generator.model_kwargs_overrides)
    with assistant.register_forward_hook(lambda *call: outputs.append(call[2])):
        candidates, _ = generator.get_candidates(ids, {}, read, False, 0)
    return candidates[0, len(text) :].tolist(), outputs[0].last_hidden_state[0, 0]


@pytest.mark.parametrize("name", TARGETS)
@torch.no_grad()
def test_drafts_are_the_stock_assistants_and_copy_no_keys(name, drafts, monkeypatch):
    model, assistant, ids, hidden = target(name), float_assistant(name), random_ids(1, 60), {}

    def step(self, pieces, inputs, real=_FusedAssistant.step):
        guesses, output = real(self, pieces, inputs)
        hidden.setdefault(len(pieces[0].state.tokens) + 1, output[0])
        return guesses, output

    with monkeypatch.context() as patch:
        patch.setattr(_FusedAssistant, "step", step)
        patch.setattr(Pages, "read", None)
        drafted = model.generate(ids, assistant_model=assistant, **OPTIONS)
    assert torch.equal(drafted, model.generate(ids, **PLAIN))

    stock, equal = lowbit_llm.dequantize(model), 0
    for text, draft in drafts.items():
        expected, first_output = stock_draft(stock, assistant, text, len(draft))
        assert relative_error(hidden[len(text)], first_output) < 0.12  # a window too short: 0.5
        equal += draft == expected
    assert equal > len(drafts) / 2 > 3  # rounding can tip a near tie


def test_a_saved_low_bit_assistant_drafts_for_chats_and_batches(tmp_path, drafts, recwarn):
    model, tokenizer = target("gemma4"), byte_tokenizer()
    float_assistant("gemma4").save_pretrained(tmp_path / "float")
    tokenizer.save_pretrained(tmp_path / "float")
    arguments = argparse.Namespace(
        draft=str(tmp_path / "float"), mtp=False, lookahead=3, trust_remote_code=False
    )
    recwarn.clear()
    drafting_options(arguments, tokenizer)["assistant_model"].save_low_bit(tmp_path / "saved")
    assistant = lowbit_llm.AutoModelForCausalLM.load_low_bit(tmp_path / "saved")
    assert not recwarn.list

    chats = [[{"role": "user", "content": "x" * length}] for length in (1, 70, 400)]
    plain = lowbit_llm.generate_many(model, tokenizer, chats, progress=False, **PLAIN)
    options = OPTIONS | {"assistant_model": assistant}
    results = lowbit_llm.generate_many(model, tokenizer, chats, progress=False, **options)
    assert [each.token_ids for each in results] == [each.token_ids for each in plain]
    in_batch = copy.deepcopy(drafts)
    drafts.clear()
    for [message], result in zip(chats, plain, strict=True):
        assert model.chat(tokenizer, message["content"], **options)[0] == result.text
    assert len(both := drafts.keys() & in_batch.keys()) > 12
    assert all(drafts[text] == in_batch[text] for text in both)


def test_right_guesses_are_accepted_and_the_next_draft_starts_after_them(drafts, monkeypatch):
    model, assistant, ids = target("gemma4"), float_assistant("gemma4"), random_ids(1, 20)
    written = model.generate(ids, assistant_model=assistant, **OPTIONS)[0].tolist()
    one_by_one = copy.deepcopy(drafts)

    def half_right(self, requests, real=AssistantDrafter.draft_together):
        [draft], start = real(self, requests), len(requests[0].tokens)
        return [(written[start : start + 2] + draft)[: len(draft)]]

    drafts.clear()
    monkeypatch.setattr(AssistantDrafter, "draft_together", half_right)
    output = model.generate(ids, assistant_model=assistant, return_dict_in_generate=True, **OPTIONS)
    assert output.sequences[0].tolist() == written and output.speculation.accepted >= 4
    assert len(drafts) > 1 and drafts.items() <= one_by_one.items()


def test_an_unfused_model_lends_copies_of_its_keys(drafts):
    model, assistant = target("gemma4", optimize_llm=False), float_assistant("gemma4")
    reply = model.chat(byte_tokenizer(), "Hello", assistant_model=assistant, **OPTIONS)[0]
    assert reply == model.chat(byte_tokenizer(), "Hello", **PLAIN)[0]
    text = min(drafts, key=len)
    with torch.no_grad():
        assert drafts[text] == stock_draft(model, assistant, text, 3)[0]
    drafts.clear()
    model.generate(random_ids(1, 20), assistant_model=assistant, max_new_tokens=4)
    assert drafts


def test_a_call_that_cannot_draft_says_so_and_gives_its_text():
    model, ids, options = target("gemma4"), random_ids(1, 20), OPTIONS | {"lookahead": None}
    options |= {"output_hidden_states": True, "return_dict_in_generate": True}
    with pytest.warns(UserWarning, match="assistant_model was not applied"):
        output = model.generate(ids, assistant_model=float_assistant("gemma4"), **options)
    assert torch.equal(output.sequences, model.generate(ids, **PLAIN))


def test_an_assistant_of_another_model_is_refused():
    with pytest.raises(ValueError, match="drafts for a Gemma 4 .* not for a llama"):
        low_bit_model().generate(
            random_ids(1, 5), assistant_model=float_assistant("gemma4"), **OPTIONS
        )
