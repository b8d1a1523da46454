"""Decoders inside vision models, and decoders whose layers differ, have the whole engine."""

import copy

import pytest
import torch
import transformers
from tiny import byte_tokenizer, float_model, last_call_was_fused, random_ids, relative_error

import lowbit_llm
from lowbit_llm.generation.runner import ProgramRunner

IMAGE, START = 260, 261
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
QWEN_VISION |= {"out_hidden_size": 136, "patch_size": 4}
GEMMA_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
GEMMA_VISION |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}


def converted(name):
    if name == "dense first layer":
        model = float_model("qwen3_moe", mlp_only_layers=[0])
    else:
        text = float_model(f"{name}_text")
        fields = {"vision_config": GEMMA_VISION, "mm_tokens_per_image": 4}
        if name != "gemma3":
            fields = {"vision_config": QWEN_VISION, "image_token_id": IMAGE}
            fields["vision_start_token_id"] = START
        config = transformers.AutoConfig.for_model(
            name, text_config=text.config.to_dict(), **fields
        )
        model = transformers.AutoModelForImageTextToText.from_config(config).eval()
        model.model.language_model.load_state_dict(text.model.state_dict())
    return lowbit_llm.optimize_model(model, optimize_llm="require", tokenizer=byte_tokenizer())


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5", "qwen3_5_moe", "dense first layer"])
def test_they_batch_and_speculate(name, tokenizer, monkeypatch, cheap_drafts):
    model, sizes, step = converted(name), [], ProgramRunner.step
    monkeypatch.setattr(
        ProgramRunner,
        "step",
        lambda self, pieces, *rest: sizes.append(len(pieces)) or step(self, pieces, *rest),
    )
    prompts, options = ["abcabcabc", "Hello", "x"], {"max_new_tokens": 20, "eos_token_id": []}
    results = lowbit_llm.generate_many(model, tokenizer, prompts, progress=False, **options)
    assert max(sizes) == 3
    options |= {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}
    for prompt, result in zip(prompts, results, strict=True):
        ids = torch.tensor([tokenizer.encode(prompt)])
        output = model.generate(ids, assistant_model=copy.deepcopy(model), **options)
        assert output.sequences[0, len(prompt) :].tolist() == result.token_ids
        assert output.speculation.accepted == output.speculation.drafted > 10
        expected = model(input_ids=output.sequences).logits[0, len(prompt) - 1 : -1]
        assert torch.equal(torch.cat(output.logits), expected)


@torch.no_grad()
def test_an_image_turns_each_axis_of_qwens_rope_as_in_transformers():
    model, ids = converted("qwen3_5"), random_ids(1, 40)
    ids[0, 4], ids[0, 5:29] = START, IMAGE
    image = {"pixel_values": torch.randn(96, 96), "image_grid_thw": torch.tensor([[1, 8, 12]])}
    inputs = {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE).int(), **image}
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    options["prefix_allowed_tokens_fn"] = lambda *_: [7]
    ours, stock = (
        torch.cat([each(**inputs).logits[0], *each.generate(**inputs, **options).logits])
        for each in (model, lowbit_llm.dequantize(model))
    )
    assert all(last_call_was_fused(model))
    flat = model(**inputs, position_ids=torch.arange(40)[None]).logits[0]
    assert relative_error(ours, stock) < 0.05 < relative_error(flat, stock[:40])
