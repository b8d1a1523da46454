"""Converts a tiny random model of every causal-LM architecture, generates, saves and reloads.

usage: python benchmarks/architectures.py [MODEL_TYPE ...]

Our logits, for a prompt and for steps on its cache, are compared with stock transformers' on the
dequantized weights. Some random models amplify the int8 rounding of activations past the limit.
Those may instead match almost exactly on the back end that does not round or, if they are fused,
be about as far off as the stock model is when it rounds its activations.
"""

import copy
import os
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import lowbit_llm
from lowbit_llm.verify.reference import dequantized_twin, round_inputs

LIMIT, UNROUNDED_LIMIT = 0.05, 0.005
AMPLIFIES = "matches but for rounded activations"
MOST_PARAMETERS = 30e6
IDS = torch.randint(3, 256, (1, 12), generator=torch.Generator().manual_seed(0))

# Architectures name the same sizes differently.
_NAMES = {
    264: "vocab_size vocab_size_per_layer_input",
    128: "hidden_size n_embd d_model dim emb_dim embed_dim embedding_size hidden_dim d_embed "
    "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_inner dff d_ff "
    "ffn_hidden_size intermediate_size_mlp dense_intermediate_size word_embed_proj_dim lru_width "
    "attention_hidden_size shared_intermediate_size",
    64: "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size head_dim "
    "moe_shared_expert_intermediate_size kv_channels d_head mamba_d_head mamba_head_dim",
    32: "kv_lora_rank q_lora_rank rotary_dim mamba_chunk_size chunk_size",
    16: "mamba_d_state ssm_state_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads "
    "mamba_num_heads zero_expert_num",
    2: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_key_value_heads num_experts_per_tok moe_k moe_topk "
    "linear_num_key_heads linear_num_value_heads eos_token_id",
    1: "n_group topk_group n_groups first_k_dense_replace pad_token_id bos_token_id",
    0: "num_kv_shared_layers",
    512: "max_position_embeddings",
}
SIZES = {name: size for size, names in _NAMES.items() for name in names.split()}
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "depth")
_PARTICULAR: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "dots1": {"n_shared_experts": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 4, "state_size": 16},
    "param2moe": {"num_experts_per_tok": 4},  # all of them, since its router has a near tie
    "xmod": {"default_language": "en_XX"},
}


def _shrunk(config: Any, depth: int | None, keeps: set[str]) -> dict[str, Any]:
    sizes = SIZES | {"is_decoder": True} | dict.fromkeys(DEPTHS if depth else (), depth)
    fields = vars(config)
    keeps = keeps | ({"head_dim"} if "qk_rope_head_dim" in fields else set())
    changes = {name: sizes[name] for name in (sizes.keys() & fields.keys()) - keeps}
    for name in config.sub_configs:
        if isinstance(part := fields.get(name), transformers.PreTrainedConfig):
            changes[name] = {"model_type": part.model_type} | _shrunk(part, depth, keeps)
    return changes


def _candidates(model_type: str) -> Iterator[dict[str, Any]]:
    """Hybrids need several layers to have each kind, and some configs fix their depth."""
    default = transformers.CONFIG_MAPPING[model_type]()
    for depth in (2, 4, 6, None):
        for keeps in (set(), {"head_dim"}, {"num_heads", "mamba_n_heads", "mamba_d_head"}):
            changes = _shrunk(default, depth, keeps)
            yield changes | _PARTICULAR.get(model_type, {})


def _logits(model: Any, forced: list[int]) -> torch.Tensor:
    output = model.generate(
        IDS,
        attention_mask=torch.ones_like(IDS),
        max_new_tokens=3,
        do_sample=False,
        num_beams=1,
        eos_token_id=None,
        forced_eos_token_id=None,
        prefix_allowed_tokens_fn=lambda _, ids: [forced[len(ids) % 3]],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat([model(IDS).logits[0], *output.logits]).float().clamp(min=-1e4)


def save_tiny(model_type: str, folder: str) -> bool:
    """Whether stock transformers can build, save, load and run a small one."""
    auto = transformers.AutoModelForCausalLM
    try:
        candidates = list(_candidates(model_type))
    except Exception:
        return False
    for changes in candidates:
        try:
            config = transformers.CONFIG_MAPPING[model_type](**changes)
            with torch.device("meta"):
                if auto.from_config(copy.deepcopy(config)).num_parameters() > MOST_PARAMETERS:
                    continue
            torch.manual_seed(0)
            model = auto.from_config(config, dtype=torch.float32)
            for name, parameter in model.named_parameters():
                if name.endswith("router.gate.weight"):  # with zeros, all experts would tie
                    parameter.data.normal_(std=0.02)
            model.save_pretrained(folder)
            if _logits(auto.from_pretrained(folder), [5, 6, 7]).isfinite().all():
                return True
        except Exception:
            continue
    return False


@torch.no_grad()
def outcome(model_type: str) -> tuple[str, str]:
    """A verdict, and its detail."""
    auto, forced = lowbit_llm.AutoModelForCausalLM, [5, 6, 7]
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if not save_tiny(model_type, f"{folder}/float"):
            return "no tiny stock model", ""
        try:
            model = auto.from_pretrained(f"{folder}/float", load_in_4bit=True)
            ours, expected = _logits(model, forced), _logits(lowbit_llm.dequantize(model), forced)
            model.save_low_bit(f"{folder}/saved")
            if not _logits(auto.load_low_bit(f"{folder}/saved"), forced).equal(ours):
                return "WRONG", "the reloaded model differs"
        except FloatingPointError:
            return "WRONG", "its logits are NaN"
        except Exception as error:
            return "refused", f"{error!r:.200}"
        if (error := (ours - expected).norm() / expected.norm()) < LIMIT:
            return "matches", f"{error:.3f}"
        if any(layer.fused for layer in lowbit_llm.explain(model).layers):
            # The other back end says nothing about fused layers.
            round_inputs(rounding := dequantized_twin(model), True)
            noise = (_logits(rounding, forced) - expected).norm() / expected.norm()
            return AMPLIFIES if error < 1.5 * noise else "WRONG", f"{error:.3f}, {noise:.3f}"
        with mock.patch.dict(os.environ, LOWBIT_BACKEND="torch"):
            ours = _logits(auto.load_low_bit(f"{folder}/saved", optimize_model=False), forced)
        unrounded = (ours - expected).norm() / expected.norm()
        verdict = AMPLIFIES if unrounded < UNROUNDED_LIMIT else "WRONG"
        return verdict, f"{error:.3f}, {unrounded:.4f}"


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    found = defaultdict(list)
    for model_type in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        verdict, detail = outcome(model_type)
        print(model_type, verdict, detail, file=sys.stderr, flush=True)
        found[verdict].append(model_type)
    for verdict, names in sorted(found.items()):
        print(f"| {verdict} | {len(names)} | {', '.join(names)} |")


if __name__ == "__main__":
    main()
