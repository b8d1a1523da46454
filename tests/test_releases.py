"""Families in the wrappers and layouts in which they are published."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file
from test_foreign import LAYOUTS, rewrite
from tiny import MIXTURES, byte_tokenizer, float_model, random_ids, relative_error

import lowbit_llm
from lowbit_llm import AutoModelForCausalLM

IDS = random_ids(1, 12)
SIZES = {"hidden_size": 128, "intermediate_size": 128}
LATENT = MIXTURES["deepseek_v3"] | SIZES | {"n_routed_experts": 4}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 2}
GEMMA = SIZES | {"global_head_dim": 128, "vocab_size_per_layer_input": 264}
GEMMA |= {"enable_moe_block": True, "num_experts": 2, "top_k_experts": 2}
GEMMA |= {"moe_intermediate_size": 64, "hidden_size_per_layer_input": 0}
MERGED_ROTATION = {"type": "hadamard", "apply": [{"location": "weight_input", "inverse": True}]}


def static_fp8(rows, columns):
    codes, scale = (torch.randn(rows, columns) * 90).to(torch.float8_e4m3fn), torch.tensor(1e-3)
    tensors = {"weight": codes, "weight_scale_inv": scale, "activation_scale": scale.clone()}
    return tensors, codes.float() * scale


WRITERS = {name: layout[:2] for name, layout in LAYOUTS.items()}
WRITERS["static fp8"] = static_fp8, {"quant_method": "fp8", "activation_scheme": "static"}
WRITERS["rotated"] = (
    LAYOUTS["compressed"][0],
    LAYOUTS["compressed"][1] | {"transform_config": {"config_groups": {"R1": MERGED_ROTATION}}},
)


def wrapped(wrapper, family, fields, **others):
    text = {"vocab_size": 264, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 64}
    text |= {"num_key_value_heads": 2, "pad_token_id": 256, "eos_token_id": 258} | fields
    text = {name: value for name, value in text.items() if value is not ...}
    config = transformers.AutoConfig.for_model(
        wrapper, text_config=text | {"model_type": family}, **{"vision_config": TOWER} | others
    )
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


def quantized_parts(name, tensor, write, splits_stacks):
    """What a quantizer stores for a matrix or a stack of experts, whose values are set to that."""
    if tensor.dim() == 2:
        parts, values = write(*tensor.shape)
        tensor.copy_(values)
        return {name.removesuffix("weight") + part: each for part, each in parts.items()}
    if not splits_stacks:
        experts = [quantized_parts("weight", matrix, write, False) for matrix in tensor]
        stacks = {part: torch.stack([each[part] for each in experts]) for part in experts[0]}
        owner = name.removesuffix("weight") if name.endswith("weight") else f"{name}_"
        return {
            (owner + part).replace("proj_weight", "proj"): each for part, each in stacks.items()
        }
    owner, kinds = name.rpartition(".")[0], ("gate", "up") if "gate_up" in name else ("down",)
    return {
        key: part
        for index, matrix in enumerate(tensor)
        for kind, rows in zip(kinds, matrix.chunk(len(kinds)), strict=True)
        for key, part in quantized_parts(
            f"{owner}.{index}.{kind}_proj.weight", rows, write, 0
        ).items()
    }


@torch.no_grad()
def check_release(folder, model, layout=None, rounded="", splits_stacks=False, **fields):
    """`rounded` matches the names of the weights that are quantized. `fields` edit the config."""
    model.save_pretrained(folder)
    floats = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    tensors = dict(floats)
    for name, tensor in floats.items() if layout else ():
        if re.search(rounded, name) and tensor.dim() > 1:
            del tensors[name]
            tensors |= quantized_parts(name, tensor, WRITERS[layout][0], splits_stacks)
    rewrite(folder, floats)
    expected = type(model).from_pretrained(folder).state_dict()
    rewrite(
        folder, tensors, **fields, **{"quantization_config": WRITERS[layout][1]} if layout else {}
    )

    model = AutoModelForCausalLM.from_pretrained(
        folder, load_in_4bit=True, tokenizer=byte_tokenizer()
    )
    weights, stock = lowbit_llm.explain(model).weights, lowbit_llm.dequantize(model)
    assert all(each.format != "float32" for each in weights if len(each.shape) == 3)
    kept = [w.name for w in weights if not re.fullmatch(r"int\d|float32|.*mapped", w.format)]
    assert bool(kept) == bool(layout)
    for name, values in stock.state_dict().items():
        original = expected.get(name, expected.get(name.replace("model.", "model.language_model.")))
        limit = 0.01 if name.removesuffix(".weight") in kept else 0.25
        assert torch.equal(values, original) or relative_error(values, original) < limit, name
    model.save_low_bit(folder / "saved")
    loaded = AutoModelForCausalLM.load_low_bit(folder / "saved")
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)
    return loaded


UNTIED = {"tie_word_embeddings": False}
RELEASES = {
    "kimi_k25": lambda folder: check_release(
        folder,
        wrapped("kimi_k25", "deepseek_v3", LATENT, projection_hidden_size=32, **UNTIED),
        "compressed",
        r"\.experts\.",
    ),
    "deepseek_v3": lambda folder: check_release(
        folder,
        float_model("deepseek_v3", **LATENT),
        "rotated",
        r"_proj",
        model_type="kimi_k2",
        auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
    ),
    "mistral4": lambda folder: check_release(
        folder, wrapped("mistral3", "mistral4", LATENT), "static fp8", r"language.*_proj"
    ),
    "gemma4": lambda folder: check_release(
        folder, wrapped("gemma4", "gemma4_text", GEMMA), "nvfp4", r"\.experts\.", True
    ),
    "muse_glimmer": lambda folder: check_release(
        folder,
        wrapped(
            "muse_glimmer",
            "muse_glimmer_text",
            SIZES,
            out_hidden_size=128,
            projector_hidden_size=32,
        ),
    ),
}


@pytest.mark.filterwarnings("ignore:.*(not fused|8-bit floats|stay in float32)")
@pytest.mark.parametrize("family", RELEASES)
def test_it_loads_in_four_bits_and_saves(family, tmp_path):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a newer transformers")
    assert (
        RELEASES[family](tmp_path).generate(IDS, min_new_tokens=2, max_new_tokens=2).numel() == 14
    )


def test_a_rotation_of_activations_is_refused(tmp_path):
    rotations = {"R1": MERGED_ROTATION, "R4": {"apply": [{"location": "input"}]}}
    settings = WRITERS["rotated"][1] | {"transform_config": {"config_groups": rotations}}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    with pytest.raises(ValueError, match="rotations of activations"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
