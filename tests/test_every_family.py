"""What "fused" means, for every family. Costlier behaviours are tested on KINDS, elsewhere."""

import copy
import runpy
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from tiny import (
    byte_tokenizer,
    float_model,
    last_call_was_fused,
    logits_in_chunks,
    low_bit_model,
    random_ids,
)
from tiny_families import FAMILIES

import lowbit_llm
from lowbit_llm.devices import operations
from lowbit_llm.formats import reference
from lowbit_llm.kernels.structs import HIDDEN_BUFFER, OUTPUT_BUFFER, SIDE_BUFFER
from lowbit_llm.models import family_names
from lowbit_llm.models.blocks import latent
from lowbit_llm.models.family import Inputs
from lowbit_llm.models.text_model import fused_text_model
from lowbit_llm.nn.layers import LowBitLinear
from lowbit_llm.ops import definitions as ops
from lowbit_llm.ops import twins
from lowbit_llm.quantize import calibration
from lowbit_llm.state.program_state import ProgramState
from lowbit_llm.verify.reference import dequantized_twin, round_inputs

# Settings that take other branches of a family's file than its row of FAMILIES does.
VARIANTS = {
    "deepseek_v2": {"topk_method": "greedy"},
    "gemma4_text": {
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": False,
    },
    "granitemoehybrid": {"position_embedding_type": "rope", "num_local_experts": 0},
    "laguna": {"gating": "per-element"},
    "lfm2_moe": {"use_expert_bias": False},
    "lfm3": {"use_sandwich_norm": False, "use_attention_gate": False},
    "nemotron_h": {
        "moe_latent_size": 64,
        "layers_block_type": ["full_attention", "moe", "linear_attention"],
    },
}
# Settings that change only a layer's arithmetic, and none of its state.
SETTINGS = [
    ("olmo", {"clip_qkv": None}),
    ("olmoe", {"num_key_value_heads": 1}),
    (
        "cohere2_moe",
        {
            "expert_selection_fn": "softmax",
            "norm_topk_prob": False,
            "shared_expert_combination_strategy": "sum",
            "rms_norm_eps": 1e-6,
            "layer_types": ["full_attention"] * 2,
        },
    ),
    ("falcon", {"new_decoder_architecture": False, "hidden_size": 160, "num_attention_heads": 5}),
    (
        "falcon",
        {
            "new_decoder_architecture": False,
            "multi_query": False,
            "num_kv_heads": 4,
            "parallel_attn": False,
            "bias": True,
        },
    ),
    ("falcon", {"num_ln_in_parallel_attn": 1}),
    ("gpt_neox", {"use_parallel_residual": False}),
    ("stablelm", {"qk_layernorm": False, "use_parallel_residual": False, "use_qkv_bias": True}),
    ("exaone4", {"sliding_window": None, "layer_types": ["full_attention"] * 2}),
    (
        "llama4_text",
        {
            "use_qk_norm": False,
            "attn_temperature_tuning": False,
            "interleave_moe_layer_step": 2,
            "num_experts_per_tok": 2,
        },
    ),
    ("falcon_h1", {"mamba_norm_before_gate": True, "mamba_proj_bias": True}),
    ("falcon_h1", {"mamba_rms_norm": False}),
    ("hyperclovax", {"use_post_norm": False}),
    ("solar_open", {"n_shared_experts": 0}),
]
PEFT_REFUSES = "lm_head", "mixer.out_proj", "mamba.out_proj"
CASES = [pytest.param(name, {}, id=name) for name in FAMILIES]
CASES += [pytest.param(name, fields, id=f"{name} variant") for name, fields in VARIANTS.items()]


def twin_logits(model, ids):
    """The model's ops as their torch twins run them, for ids [tokens]."""
    text = fused_text_model(model)
    plan, decoder = text.plan, text.decoder
    segments = text.programs[False, not plan.family.before_head].segments
    buffers = {}
    for segment in segments:
        buffers |= {index: torch.zeros(len(ids), 4096) for index in segment.buffer_widths}
    hidden = text.embed(ids.tolist())
    buffers[HIDDEN_BUFFER] = plan.family.start(decoder, hidden) if plan.family.start else hidden
    sequences = [(ProgramState(plan.layout), len(ids))]
    if plan.side_width:
        buffers[SIDE_BUFFER] = plan.side_rows(
            decoder, Inputs(ids[None], None, {}, lambda x: x[0], sequences)
        )
    rotary = [(cos[0], sin[0]) for cos, sin in decoder.rotary_tables(torch.arange(len(ids))[None])]
    step = twins.TwinStep(buffers, ids, rotary, len(ids))
    for op in (op for segment in segments for op in segment.ops):
        twins.run_twin(op, step)
    if plan.family.before_head:
        normed = decoder.norm(step.buffers[HIDDEN_BUFFER][:, : hidden.shape[1]])
        return reference.linear(text.head.parsed(), plan.family.before_head(model.config, normed))
    logits = step.buffers[OUTPUT_BUFFER][:, : text.head.out_features]
    return plan.family.logits(model.config, logits) if plan.family.logits else logits


@pytest.fixture
def exact_twins(monkeypatch):
    """They round neither activations, nor the cache, nor what latent attention packs again."""
    unrounded = {}

    def remembering(heads, pack=latent._in_int8):
        rows = F.pad(heads, (0, 0, 0, -heads.shape[1] % 16)).flatten(0, 1)
        weight = pack(heads)
        unrounded[weight.data.data_ptr()] = weight, rows  # held, so that its address stays its own
        return weight

    def linear(weight, inputs):
        if (rows := unrounded.get(weight.data.data_ptr())) is None:
            return F.linear(inputs, operations.decode(weight))
        return F.linear(inputs, rows[1][weight.first_row :][: weight.rows])

    def cache(step, place, *fields):
        step.stores |= {(place, index): new for index, new in enumerate(fields)}

    monkeypatch.setattr(latent, "_in_int8", remembering)
    monkeypatch.setattr(reference, "linear", linear)
    monkeypatch.setattr(twins.TwinStep, "cache", cache)


def converted(model):
    """Unlike `low_bit_model`, it neither keeps nor copies the model, and calibrates briefly."""
    with mock.patch.object(calibration, "_MOST_TOKENS", 64):
        return lowbit_llm.optimize_model(model, tokenizer=byte_tokenizer())


def errors(actual, expected):
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1)


def test_every_family_has_a_row():
    assert {*FAMILIES, "chatglm"} == set(family_names())


def require_stock_logits(model, ids):
    """Returns the logits, and the error that rounding the activations would cause."""
    whole = model(ids, use_cache=False).logits
    assert all(last_call_was_fused(model))

    # Without any rounding, its ops are the stock model.
    stock = lowbit_llm.dequantize(model)(ids).logits
    assert errors(twin_logits(model, ids[0]), stock[0]).max() < 1e-4

    # The kernels add the noise of rounded activations. A near tie in a router or an indexer can
    # go either way, so the usual position counts.
    round_inputs(rounding := dequantized_twin(model), True)
    noise = errors(rounding(ids).logits, stock).median()
    assert errors(whole, stock).median() < 1.5 * noise
    return whole, noise


@pytest.mark.parametrize("family, fields", SETTINGS, ids=[name for name, _ in SETTINGS])
@torch.no_grad()
def test_settings(family, fields, exact_twins):
    require_stock_logits(converted(float_model(family, **fields)), random_ids(1, 40))


@pytest.mark.parametrize(
    "family, fields, reason",
    [
        ("falcon", {"alibi": True}, "ALiBi"),
        ("ernie4_5_moe", {"moe_norm_min": 0.9}, "moe_norm_min"),
        ("granite_swa", {"layer_rope_theta": [1e4, 50.0]}, "layer_rope_theta"),
    ],
)
@torch.no_grad()
def test_a_setting_without_ops_is_left_to_transformers(family, fields, reason):
    model, ids = low_bit_model(family, **fields), random_ids(1, 40)
    assert reason in lowbit_llm.explain(model).layers[1].reason
    ours, stock = logits_in_chunks(model, ids, [30, 1, 9]), lowbit_llm.dequantize(model)(ids).logits
    assert errors(ours, stock).median() < 0.05


@torch.no_grad()
def test_a_scale_of_looked_up_embeddings_leaves_given_ones_alone():
    model, ids = low_bit_model("falcon_h1"), random_ids(1, 8)
    given = model.get_input_embeddings()(ids) * model.config.embedding_multiplier
    assert torch.equal(model(inputs_embeds=given).logits, model(ids).logits)


def wrapped(model_type, family, **tower):
    tower |= {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 28}
    text = float_model(family).config
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=tower | {"intermediate_size": 64}
    )
    return converted(transformers.AutoModelForImageTextToText.from_config(config).eval())


@pytest.mark.parametrize(
    "model_type, family, tower, is_one_program",
    [
        (
            "llama4",
            "llama4_text",
            dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16),
            True,
        ),
        ("mistral3", "granite", {}, False),  # its head does not scale the logits as Granite's does
    ],
)
@torch.no_grad()
def test_a_wrapper_generates_the_logits_of_its_forward(model_type, family, tower, is_one_program):
    model = wrapped(model_type, family, **tower)
    assert (fused_text_model(model) is not None) == is_one_program
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(random_ids(1, 30), eos_token_id=None, **options)
    assert torch.equal(torch.cat(output.logits), model(output.sequences).logits[0, 29:-1])
    assert all(last_call_was_fused(model))


@torch.no_grad()
def test_an_option_of_none_means_the_configs():
    model = low_bit_model("falcon")  # its head passes None for what it was not given
    model.config.output_hidden_states = True
    assert len(model(random_ids(1, 4)).hidden_states) == 3


def test_verify_gives_bamba_its_positions():
    assert lowbit_llm.verify(converted(float_model("bamba")), long_tokens=128).passed


@torch.no_grad()
def test_a_row_of_several_sequences_is_left_to_transformers():
    model = low_bit_model("llama")
    model(random_ids(1, 4), seq_idx=torch.tensor([[0, 0, 1, 1]]))
    assert not any(last_call_was_fused(model))


@pytest.mark.parametrize("family, fields", CASES)
@torch.no_grad()
def test_fused(family, fields, exact_twins, cheap_drafts, tmp_path):
    model = converted(float_model(family, **fields))
    batch = random_ids(2, 78)
    batch[0, 20] = 258  # the end of a text, at which n-grams stop
    ids = batch[:1, 5:75]
    whole, noise = require_stock_logits(model, ids)

    # The same bits in any chunks, in a padded batch, on other threads, and layer by layer.
    mask = torch.ones_like(batch)
    mask[0, :5] = mask[0, 75:] = 0
    torch.set_num_threads(3)
    assert torch.equal(
        logits_in_chunks(model, batch, [3, 30, 1, 1, 38, 1, 4], mask)[:1, 5:75], whole
    )
    torch.set_num_threads(1)
    assert torch.equal(model(ids, output_hidden_states=True).logits, whole)
    assert all(last_call_was_fused(model))

    # And in the decoding loop, with right and wrong drafts, from a copy of a cache.
    cache = copy.deepcopy(model(ids[:, :40], use_cache=True).past_key_values)
    text = ids.repeat(1, 2)[:, :-60]
    output = model.generate(
        text,
        past_key_values=cache,
        max_new_tokens=12,
        eos_token_id=None,
        lookahead=4,
        output_logits=True,
        return_dict_in_generate=True,
        prefix_allowed_tokens_fn=lambda _, so_far: [
            int(ids[0, len(so_far) % 70]) + (len(so_far) == 86)
        ],
    )
    assert 0 < output.speculation.accepted < output.speculation.drafted
    assert torch.equal(torch.cat(output.logits), model(output.sequences).logits[0, 79:-1])

    model.save_pretrained(tmp_path)
    reloaded = lowbit_llm.AutoModelForCausalLM.from_pretrained(tmp_path, optimize_model="require")
    assert torch.equal(reloaded(ids).logits, whole)
    first = reloaded.generate(
        ids, max_new_tokens=1, output_logits=True, return_dict_in_generate=True
    )
    assert torch.equal(first.logits[0], whole[:, -1])  # with a cache of its own making

    # With an int8 cache and an adapter on every projection.
    linears = [
        name
        for name, each in model.named_modules()
        if isinstance(each, LowBitLinear) or name.endswith(("router.proj", "gate.wg"))
    ]
    # In some mixtures, PEFT takes an MLP's names for those of the packed experts.
    is_mixture = any("experts" in name for name, _ in model.named_modules())
    left_out = PEFT_REFUSES + ("gate_proj", "up_proj", "down_proj") * is_mixture
    names = "|".join(name for name in linears if not name.endswith(left_out))
    lora = peft.LoraConfig(r=4, lora_alpha=1, target_modules=names, init_lora_weights=False)
    adapted = lowbit_llm.optimize_model(model, None, kv_cache="int8")
    adapted = peft.inject_adapter_in_model(lora, adapted).eval()
    ours = adapted(ids).logits
    assert all(last_call_was_fused(adapted))
    assert torch.equal(logits_in_chunks(adapted, ids, [30, 1, 39]), ours)
    by_peft = dequantized_twin(adapted)(ids).logits
    assert errors(ours, by_peft).median() < 2 * noise < errors(whole, by_peft).median() / 1.5


@pytest.mark.parametrize("family", ["deepseek_v3", "glm_moe_dsa", "qwen4_text"])
@torch.no_grad()
def test_gathered_keys_over_several_segments(family):
    heads = {"num_attention_heads": 50, "num_key_value_heads": 50} if "glm" in family else {}
    model, ids = (
        low_bit_model(family, **heads, index_topk=200, indexer_budget=201),
        random_ids(1, 600),
    )
    whole, stock = model(ids).logits, lowbit_llm.dequantize(model)(ids).logits
    round_inputs(rounding := dequantized_twin(model), True)
    noise = errors(rounding(ids).logits, stock)[:, 512:].median()
    assert errors(whole, stock)[:, 512:].median() < 1.5 * noise
    torch.set_num_threads(3)
    assert torch.equal(logits_in_chunks(model, ids, [255, 1, 1, 300, 1, 3, 39]), whole)


def test_select_follows_the_last_layer_that_has_a_state():
    segments = low_bit_model("gemma4_text").model.fusion_plan().segments.values()
    assert [any(isinstance(op, ops.Select) for op in each.ops) for each in segments] == [0, 1, 0, 0]


def test_the_table_in_the_docs_is_current():
    script = runpy.run_path(str(Path(__file__).parents[1] / "scripts/model_table.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"](), "run scripts/model_table.py"
