"""llama.cpp's converter needs some fields of released configs that transformers does not write."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers.utils import CONFIG_NAME

Fields = dict[str, Any]

# Given a model type, the converter has transformers read the file, which drops the older fields.
_AS_WRITTEN = {"model_type": "as_written"}


def _rotary_share(config: Fields) -> float:
    return float(config["rope_parameters"].get("partial_rotary_factor", 1.0))


def _sliding(config: Fields) -> list[bool]:
    return [kind == "sliding_attention" for kind in config["layer_types"]]


def _granite(config: Fields) -> Fields:
    kinds = ["attention" if kind == "full_attention" else "mamba" for kind in config["layer_types"]]
    unrouted = {} if config["num_local_experts"] else {"num_experts_per_tok": 0}
    return {"layer_types": kinds} | unrouted | _AS_WRITTEN


def _hunyuan(config: Fields) -> Fields:
    sizes = {"moe_intermediate_size": config["intermediate_size"], "num_shared_expert": 1}
    fields = sizes | {"moe_topk": config["moe_topk"]}
    return {name: each if isinstance(each, list) else [each] for name, each in fields.items()}


def _mimo(config: Fields) -> Fields:
    full, sliding = (config["rope_parameters"][f"{x}_attention"] for x in ("full", "sliding"))
    alike = {f"swa_{x}": config[x] for x in ("head_dim", "v_head_dim", "num_attention_heads")}
    return (
        alike
        | _AS_WRITTEN
        | {
            "swa_num_key_value_heads": 2 * config["num_key_value_heads"],
            "hybrid_layer_pattern": list(map(int, _sliding(config))),
            "layernorm_epsilon": config["rms_norm_eps"],
            "topk_method": "noaux_tc",
            "rope_parameters": full,
            "swa_rope_theta": sliding["rope_theta"],
        }
    )


def _qwen4(config: Fields) -> Fields:
    kinds = [kind if "linear" in kind else "full_attention" for kind in config["layer_types"]]
    # N-grams start anew after the first of these in transformers, and the last in the converter.
    ends = config["eos_token_id"]
    return {"layer_types": kinds, "eos_token_id": ends[::-1] if isinstance(ends, list) else ends}


def _sarvam(config: Fields) -> Fields:
    """transformers saves it as GLM-4.5, whose special tokens the converter would look for."""
    return _AS_WRITTEN | {
        "architectures": ["SarvamMoEForCausalLM"],
        "num_experts": config["n_routed_experts"],
        "num_shared_experts": config["n_shared_experts"],
    }


_CHANGES: dict[str, Callable[[Fields], Fields]] = {
    "bamba": lambda config: {
        "attn_rotary_emb": int(
            config["hidden_size"] // config["num_attention_heads"] * _rotary_share(config)
        )
    },
    "cohere2": lambda _: {"rotary_pct": 1.0},
    "deepseek_v3": lambda _: {"scoring_func": "sigmoid"},
    "flint": lambda config: {
        "no_rope_layer_indices": [i for i, slides in enumerate(_sliding(config)) if not slides]
    },
    "gpt_neox": lambda config: {"rotary_pct": _rotary_share(config)} | _AS_WRITTEN,
    "granitemoehybrid": _granite,
    "hunyuan_v1_moe": _hunyuan,
    "laguna": lambda config: {} if any(_sliding(config)) else {"sliding_window": 0},
    "llama4_text": lambda config: {"interleave_moe_layer_step": config["moe_layers"][0] + 1},
    "mimo_v2_flash": _mimo,
    "minimax_m2": lambda config: {"rotary_dim": int(config["head_dim"] * _rotary_share(config))},
    "mistral4": lambda _: {"architectures": ["Mistral3ForConditionalGeneration"]},
    "phimoe": lambda _: {"architectures": ["PhiMoEForCausalLM"]},
    # Under its own name, the converter would take the experts to be transposed.
    "qwen3_vl_moe": lambda _: {"architectures": ["Qwen3MoeForCausalLM"]},
    "qwen4_exp": lambda config: (
        {"text_config": config["text_config"] | _qwen4(config["text_config"])} | _AS_WRITTEN
    ),
    "qwen4_exp_text": lambda config: _qwen4(config) | _AS_WRITTEN,
    "sarvam_moe": _sarvam,
}
# Unless it is told otherwise, the converter takes these to have an MTP layer.
_ALWAYS_WITH_MTP = "qwen3_next", "qwen3_5", "qwen4", "mimo"


def prepare_for_converter(folder: Path) -> list[str]:
    """Rewrites the folder's config, and returns the flags that its conversion needs."""
    config = json.loads((path := folder / CONFIG_NAME).read_bytes())
    if change := _CHANGES.get(model_type := config["model_type"]):
        path.write_text(json.dumps(config | change(config)), "utf-8")
    return ["--no-mtp"] if model_type.startswith(_ALWAYS_WITH_MTP) else []
