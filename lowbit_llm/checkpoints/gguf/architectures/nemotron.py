"""Nemotron, and Nemotron-H, each of whose blocks is one of Mamba2, attention, an MLP or experts."""

from ..layout import OMITTED, Block, Layout, Settings
from ..mamba2 import MAMBA2_STEPS, mamba2_names
from ..metadata import Metadata
from ..settings import SIGMOID, grouped_experts, key_value_heads, layer_norms, partial_rope
from ..steps import rotary_pairs_to_halves, stack_experts

_NAMES = {
    "attn_norm": "norm",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
    **mamba2_names("mixer"),
}
_MODULES = dict.fromkeys(("self_attn", "mlp"), "mixer")
_TOP_NAMES = {"token_embd": "model.embeddings", "output_norm": "model.norm_f"}
_KIND_BY_TENSOR = {
    "ssm_in.weight": "linear_attention",
    "attn_output.weight": "full_attention",
    "ffn_gate_inp.weight": "moe",
}


def nemotron(get: Metadata) -> Layout:
    get.ignore("attention.layer_norm_rms_epsilon")
    settings = layer_norms(get, "norm_eps") | partial_rope(get)
    settings["mlp_bias"] = get.has("ffn_up.bias")
    return Layout("nemotron", settings, offset_norms=r".*norm\.weight")


def _experts(get: Metadata) -> Settings:
    return grouped_experts(get, SIGMOID) | {
        "first_k_dense_replace": OMITTED,
        "moe_shared_expert_intermediate_size": get("expert_shared_feed_forward_length"),
        "moe_latent_size": get("moe_latent_size", 0) or None,
    }


def _take_predicting_experts(block: Block) -> None:
    """The block that predicts a further token holds two layers: attention, then experts."""
    if block.index != block.metadata.layers:
        return
    stack_experts()(block)
    table = Layout(
        "", names={**_NAMES, "post_attention_norm": "norm"}, modules=_MODULES
    ).block_table()
    for name in [name for name in block if not name.startswith(("attn_", "nextn."))]:
        module, _, ending = name.rpartition(".")
        block.found[f"layers.1.{table.get(name) or f'{table[module]}.{ending}'}"] = block.pop(name)


def nemotron_h(get: Metadata) -> Layout:
    kinds = ["mlp"] * get.layers
    for tensor, kind in _KIND_BY_TENSOR.items():
        kinds = [
            kind if has else old for has, old in zip(get.layers_with(tensor), kinds, strict=True)
        ]
    get.ignore("feed_forward_length", "rope.dimension_count", "rope.freq_base")  # it has no RoPE
    heads = get("ssm.time_step_rank")
    settings = {
        "layers_block_type": kinds,
        "num_key_value_heads": key_value_heads(get),
        "intermediate_size": get.columns("ffn_down.weight") or get("embedding_length"),
        "mlp_bias": get.has("ffn_up.bias") or get.has("ffn_up_shexp.bias"),
        "rope_parameters": OMITTED,
        "rms_norm_eps": OMITTED,
        "layer_norm_epsilon": get("attention.layer_norm_rms_epsilon", 0)
        or get("attention.layer_norm_epsilon"),
        "mamba_num_heads": heads,
        "mamba_head_dim": get("ssm.inner_size") // heads,
        "n_groups": get("ssm.group_count"),
        "ssm_state_size": get("ssm.state_size"),
        "conv_kernel": get("ssm.conv_kernel"),
        "use_conv_bias": get.has("ssm_conv1d.bias"),
        "use_bias": get.has("ssm_in.bias"),
        **(_experts(get) if get("expert_count", 0) else {}),
    }
    steps = [rotary_pairs_to_halves(), *MAMBA2_STEPS, _take_predicting_experts]
    return Layout("nemotron_h", settings, steps, _NAMES, _MODULES, top_names=_TOP_NAMES)


ARCHITECTURES = {"nemotron": nemotron, "nemotron_h": nemotron_h, "nemotron_h_moe": nemotron_h}
MODEL_TYPES = ("nemotron", "nemotron_h")
