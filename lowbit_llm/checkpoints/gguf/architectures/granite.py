"""Granite and Bamba. The converter names them loosely, so the tensors tell which class fits."""

from ..layout import Block, Layout, Settings
from ..mamba2 import MAMBA2_STEPS, mamba2_names, mamba2_settings
from ..metadata import Metadata
from ..rope import read_rope
from ..settings import experts, key_value_heads, windows
from ..steps import join, rotary_pairs_to_halves

_MIXTURE_NAMES = {
    "ffn_gate_inp": "block_sparse_moe.router",
    **{f"ffn_up{x}": "shared_mlp.input_linear" for x in ("", "_shexp")},
    **{f"ffn_down{x}": "shared_mlp.output_linear" for x in ("", "_shexp")},
    **mamba2_names("mamba"),
}
_MIXTURE_STEPS = (
    *(join(f"ffn_up{x}", f"ffn_gate{x}", f"ffn_up{x}") for x in ("", "_shexp")),
    *MAMBA2_STEPS,
)
# These differ only at an image's positions, or describe layers that may not be there.
_OPTIONAL = (
    "deepstack_mapping",
    *(
        f"ssm.{x}"
        for x in ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank")
    ),
)


def _restore_rotary_order(block: Block) -> None:
    """The converter takes a hybrid's "full_attention" layers for Mamba2, as it knows only the older
    name. It then records no key heads for them, and leaves their rows in place."""
    if block.metadata.of_layer("attention.head_count_kv", block.index, 1):
        rotary_pairs_to_halves()(block)


def _multipliers(get: Metadata) -> Settings:
    get.ignore(*_OPTIONAL)
    heads = key_value_heads(get)
    return {
        "num_key_value_heads": get.rows("attn_k.weight") // get.head_size or heads,
        "attention_multiplier": get("attention.scale", 0) or get.head_size**-0.5,
        "embedding_multiplier": get("embedding_scale", 0) or 1.0,
        "residual_multiplier": get("residual_scale", 0) or 1.0,
        "logits_scaling": get("logit_scale", 0) or 1.0,
    }


def _mixture(get: Metadata, model_type: str, settings: Settings) -> Layout:
    """Without experts, the hybrid keeps its dense MLP where the shared one would be."""
    get.require("expert_weights_norm", True)
    routed = (
        experts(get, "num_local_experts") if get("expert_count", 0) else {"num_local_experts": 0}
    )
    shared = get.columns("ffn_down_shexp.weight") or get.columns("ffn_down.weight")
    get.ignore("expert_used_count")
    settings = routed | {"shared_intermediate_size": shared} | settings
    steps = [_restore_rotary_order, *_MIXTURE_STEPS]
    return Layout(model_type, settings, steps, _MIXTURE_NAMES, {"mlp": "block_sparse_moe"})


def _dense(get: Metadata, model_type: str, settings: Settings) -> Layout:
    get.ignore("expert_used_count")
    own = {"intermediate_size": get.columns("ffn_down.weight"), "mlp_bias": get.has("ffn_up.bias")}
    get.ignore("feed_forward_length")
    return Layout(model_type, settings | own, [rotary_pairs_to_halves()])


def _bamba(get: Metadata, recurs: list[bool]) -> Layout:
    # RoPE turns half of each head. The converter records the whole unless the config spells it out.
    get.require("rope.dimension_count", get.head_size // 2, get.head_size)
    settings = mamba2_settings(get) | {
        "num_key_value_heads": key_value_heads(get),
        "rope_parameters": read_rope(get) | {"partial_rotary_factor": 0.5},
        "attn_layer_indices": [index for index, each in enumerate(recurs) if not each],
        "mlp_bias": get.has("ffn_up.bias"),
    }
    names = {"ffn_norm": "pre_ff_layernorm", **mamba2_names("mamba")}
    modules = {"mlp": "feed_forward", "norm": "final_layernorm"}
    return Layout("bamba", settings, [_restore_rotary_order, *MAMBA2_STEPS], names, modules)


def granite(get: Metadata) -> Layout:
    recurs = get.layers_with("ssm_in.weight")
    has_rope = get("rope.scaling.finetuned", True)  # llama.cpp's switch for it
    if any(recurs) and has_rope and get("logit_scale", None) is None:
        return _bamba(get, recurs)
    settings = _multipliers(get)
    if any(recurs) or not has_rope:
        settings |= mamba2_settings(get) | {
            "layer_types": ["linear_attention" if each else "full_attention" for each in recurs],
            "position_embedding_type": "rope" if has_rope else "nope",
        }
        return _mixture(get, "granitemoehybrid", settings)
    if not get("expert_count", 0):
        return _dense(get, "granite", settings)
    is_shared = get.has("ffn_down_shexp.weight")
    return _mixture(get, "granitemoeshared" if is_shared else "granitemoe", settings)


def granite_swa(get: Metadata) -> Layout:
    theta, turns = read_rope(get)["rope_theta"], get.each_layer("attention.rope_pattern", True)
    settings = _multipliers(get) | windows(get, 0)
    settings["layer_rope_theta"] = [theta if each else 0 for each in turns]
    if get("expert_count", 0):
        return _mixture(get, "granitemoe_swa", settings)
    return _dense(get, "granite_swa", settings)


ARCHITECTURES = {
    **dict.fromkeys(("granite", "granitemoe", "granitehybrid"), granite),
    "granite_swa": granite_swa,
}
MODEL_TYPES = (
    "granite",
    "granitemoe",
    "granitemoeshared",
    "granitemoehybrid",
    "granite_swa",
    "granitemoe_swa",
    "bamba",
)
