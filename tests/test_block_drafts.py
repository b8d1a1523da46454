"""A DFlash drafter reads the model's hidden states, and guesses a block of tokens in one pass."""

import pytest
import torch
import transformers
from tiny import VOCABULARY, last_call_was_fused, low_bit_model, random_ids

import lowbit_llm

pytestmark = pytest.mark.skipif(
    "muse_glimmer_assistant" not in transformers.CONFIG_MAPPING,
    reason="needs a newer transformers",
)


def save_drafter(folder, width):
    config = transformers.MuseGlimmerAssistantConfig(
        hidden_size=width,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        block_size=4,
        mask_token_id=VOCABULARY - 1,
        target_layer_ids=[0, 1],
    )
    torch.manual_seed(0)
    transformers.MuseGlimmerAssistantModel(config).save_pretrained(folder)


@pytest.mark.parametrize("low_bit", [False, True])
def test_block_drafts_leave_the_text_as_it_is(tmp_path, low_bit):
    model, ids, steps = low_bit_model(), random_ids(1, 20), []
    save_drafter(tmp_path, model.config.hidden_size)
    drafter = lowbit_llm.AutoModel.from_pretrained(tmp_path, load_in_4bit=low_bit)
    assert low_bit == any(w.format == "int4" for w in lowbit_llm.explain(drafter).weights)
    drafter.register_forward_hook(lambda *_: steps.append(last_call_was_fused(model)))
    options = {"max_new_tokens": 12, "eos_token_id": [], "do_sample": False}
    expected = model.generate(ids, lookahead=0, **options)
    found = model.generate(ids, assistant_model=drafter, speculation_type="dflash", **options)
    assert torch.equal(found, expected)
    assert len(steps) > 2 and all(map(all, steps))
