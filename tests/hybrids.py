"""Tiny checkpoints of Qwen3.5 and Qwen3-Next with a multi-token-prediction layer."""

import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import float_model

_DELTA_NETS = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "partial_rotary_factor": 0.5,
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
}
HYBRIDS = {
    "qwen3_5_text": _DELTA_NETS,
    "qwen3_5_moe_text": _DELTA_NETS | _EXPERTS,
    "qwen3_next": _DELTA_NETS | _EXPERTS,
}


def hybrid_model(family, seed=0, **overrides):
    return float_model(family, seed, **HYBRIDS[family] | overrides)


def prediction_block(family, **overrides):
    """A stock decoder of one layer."""
    one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    return hybrid_model(family, seed=1, **overrides | one_layer).model


def _in_vision_wrapper(model):
    size = model.config.hidden_size
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = transformers.AutoConfig.for_model(
        model.config.model_type.removesuffix("_text"),
        text_config=model.config.to_dict(),
        vision_config=vision
        | {"patch_size": 2, "num_position_embeddings": 4, "out_hidden_size": size},
    )
    wrapper = transformers.AutoModelForImageTextToText.from_config(config)
    wrapper.model.language_model, wrapper.lm_head = model.model, model.lm_head
    return wrapper


def save_with_mtp(family, folder, tokenizer, wrapped=False, **overrides):
    """Layers add little here, so a prediction layer that passes on the next token's embedding
    guesses well. Returns that layer as a stock decoder, and its other tensors by their names.
    """
    model, block = hybrid_model(family, **overrides), prediction_block(family, **overrides)
    size = model.config.hidden_size
    with torch.no_grad():
        model.model.embed_tokens.weight *= 300
        block.norm.weight.copy_(model.model.norm.weight)
    (_in_vision_wrapper(model) if wrapped else model).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    joint = {
        "pre_fc_norm_embedding.weight": torch.randn(size) / 20,
        "pre_fc_norm_hidden.weight": torch.randn(size) / 5,
        "fc.weight": torch.cat((torch.eye(size) * 20, torch.randn(size, size) / 10), 1),
    }
    added = joint | block.state_dict()
    del added["embed_tokens.weight"]
    if family == "qwen3_next":  # its checkpoints hold each expert apart
        experts = "layers.0.mlp.experts"
        gate, up = added.pop(f"{experts}.gate_up_proj").chunk(2, 1)
        for x, stack in {"gate": gate, "up": up, "down": added.pop(f"{experts}.down_proj")}.items():
            added |= {f"{experts}.{n}.{x}_proj.weight": each for n, each in enumerate(stack)}
    tensors = load_file(folder / "model.safetensors")
    tensors |= {f"mtp.{name}": tensor.clone() for name, tensor in added.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return block, joint
