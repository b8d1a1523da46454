"""Tiny checkpoints with a multi-token-prediction layer, under the names that releases give it."""

import json
import re

import torch
from safetensors.torch import load_file, save_file
from tiny import byte_tokenizer, float_model

_SMALL = {"hidden_size": 128, "intermediate_size": 128}
_SPARSE = {"first_k_dense_replace": 0, "mlp_layer_types": ["sparse"]}
_FULL = {"layer_types": ["full_attention"]}
_QWEN4 = _FULL | {"ple_layer_ids": []}

# For each way to name the tensors: the decoder's layers, the joint's three, and the final norm.
_AFTER_LAST = (
    "model.layers.2.",
    *(f"model.layers.2.{n}" for n in ("enorm", "hnorm", "eh_proj", "shared_head.norm")),
)
_QWEN = (
    "mtp.layers.0.",
    *(f"mtp.{n}" for n in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")),
)
_TWO_BLOCKS = (
    "mtp.layers.0.",
    *(f"mtp.layers.{n}" for n in ("0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm")),
)
_LISTS = (
    "model.mtp_block.0.",
    *(f"model.{n}" for n in ("mtp_emb_norm.0", "mtp_hidden_norm.0", "mtp_linear_proj.0", "norm")),
)

# The names, and the settings in which the prediction layer differs from the model.
KINDS = {
    "qwen3_5_text": (_QWEN, _FULL),
    "qwen4_moe_text": (_QWEN, _QWEN4),
    "qwen4_text": (_QWEN, _QWEN4),
    "glm4_moe": (_AFTER_LAST, _SPARSE),
    "glm4_moe_lite": (_AFTER_LAST, _SPARSE),
    "deepseek_v3": (_AFTER_LAST, _SPARSE),
    "deepseek_v32": (_AFTER_LAST, _SPARSE),
    "glm_moe_dsa": (_AFTER_LAST, _SPARSE | {"indexer_types": ["full"]}),
    "nemotron_h": (
        _TWO_BLOCKS,
        {"num_hidden_layers": ..., "layers_block_type": ["full_attention", "moe"]},
    ),
    "exaone_moe": (_QWEN, _FULL | {"mlp_layer_types": ["dense"]}),
    "ernie4_5_moe": (_LISTS, {"moe_layer_start_index": 1}),
}


def save_checkpoint(family, folder, loudness=300, **settings):
    """Layers add little to loud embeddings, so a layer that passes those on guesses well.

    Returns that layer as a stock decoder, and the factors of its two norms and its projection.
    """
    (layers, *joint_names, final_norm), own = KINDS[family]
    model = float_model(family, **_SMALL | settings)
    block = float_model(family, 1, **_SMALL | settings | {"num_hidden_layers": 1} | own).model
    size, streams = model.config.hidden_size, getattr(model.config, "hc_count", 1)
    [(last_name, last)] = [
        (name, module)
        for name, module in model.model.named_children()
        if "norm" in name or "mixer" in name
    ]
    with torch.no_grad():
        model.get_input_embeddings().weight *= loudness
    block.get_submodule(last_name).load_state_dict(last.state_dict())
    block.save_pretrained(folder / "block")
    model.save_pretrained(folder), byte_tokenizer().save_pretrained(folder)

    norms = 1 + torch.randn(size) / 20, 1 + torch.randn(size * streams) / 5
    halves = torch.eye(size) * loudness / 15, torch.randn(size, size) / 20
    stored = [norm - family.startswith("qwen") * 1.0 for norm in norms] + [torch.cat(halves, 1)]
    added = {f"{name}.weight": each for name, each in zip(joint_names, stored, strict=True)}
    if streams > 1:
        del added["mtp.fc.weight"]
        added["mtp.fc_embedding.weight"], added["mtp.fc_hidden.weight"] = halves
    for name, tensor in load_file(folder / "block/model.safetensors").items():
        name = re.sub(r"^(model\.|backbone\.|language_model\.)+", "", name)
        if name.startswith("layers.0."):
            added[name.replace("layers.0.", layers)] = tensor
        elif name.startswith("norm"):
            added[f"{final_norm}.weight"] = tensor
        elif not name.startswith("embed"):
            added[f"mtp.{name}"] = tensor
    tensors = load_file(folder / "model.safetensors") | added
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return block, (*norms, stored[2])
