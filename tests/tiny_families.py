"""The settings of a small random model of every fused family, beside those of `float_model`."""

ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24}

HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 48,
}
_SHARED_EXPERT = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 36,
    "shared_expert_intermediate_size": 72,
}

_SIGMOID_ROUTED = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 48,
    "first_k_dense_replace": 1,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
}
_LATENT = {
    "kv_lora_rank": 80,
    "q_lora_rank": 72,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 48,
    "head_dim": ...,
    "num_key_value_heads": 4,
}
_DEEPSEEK = _SIGMOID_ROUTED | _LATENT
_INDEXED = _DEEPSEEK | {"index_n_heads": 16, "index_head_dim": 32, "index_topk": 24}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 1024.0,
    "original_max_position_embeddings": 16,
    "llama_4_scaling_beta": 0.3,
}
_AXES = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
}
_QWEN4 = HYBRID | {
    "hc_lowrank": 24,
    "indexer_n_heads": 12,
    "indexer_kv_heads": 1,
    "indexer_compress_ratio": 4,
    "indexer_head_dim": 32,
    "indexer_budget": 24,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
    },
}
_NGRAMS = (
    _QWEN4
    | _SHARED_EXPERT
    | {
        "ple_layer_ids": [1],
        "ple_embed_dim": 96,
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 500,
        "split_ngram_parts": 2,
        "intermediate_size": ...,
    }
)
_GEMMA4 = ALTERNATING | {"global_head_dim": 128, "final_logit_softcapping": 5.0}
_LFM = {"layer_types": ["conv", "full_attention"]}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.1,
    "logits_scaling": 2.0,
}
_FOUR_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_ROUTED = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 36}
_DENSE_FIRST = {"mlp_layer_types": ["dense", "sparse"]}
_WHOLE_HEADS = {"hidden_size": 128, "head_dim": ...}  # for those that divide it among the heads
_PART_TURNED = {"hidden_size": 160, "head_dim": ..., "num_attention_heads": 2}
_MAMBA = {"hidden_size": 128, "mamba_n_heads": 8, "mamba_d_state": 32, "mamba_chunk_size": 16}
_FEWER_AXES = _WHOLE_HEADS | {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
}

FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 24, "head_dim": 128},
    "smollm3": {"no_rope_layers": [1, 0], "num_key_value_heads": 4},
    "qwen2": {**ALTERNATING, "use_sliding_window": True, "hidden_size": 320, "head_dim": 80},
    "qwen3": {"num_key_value_heads": 1, "tie_word_embeddings": True},
    "glm": {"head_dim": 128},
    "glm4": {},
    "phi3": {"hidden_size": 384, "head_dim": 96, "partial_rotary_factor": 0.75},
    "gemma2": {
        **ALTERNATING,
        "head_dim": 256,
        "query_pre_attn_scalar": 200,
        "attn_logit_softcapping": 3.0,
        "final_logit_softcapping": 5.0,
    },
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 24},
    "qwen3_moe": {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 36},
    "gemma3_text": {**ALTERNATING, "query_pre_attn_scalar": 48},
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": {**HYBRID, **_SHARED_EXPERT, "linear_num_key_heads": 4},
    "qwen3_next": {**HYBRID, **_SHARED_EXPERT, "layer_types": HYBRID["layer_types"][::-1]},
    "ministral": ALTERNATING,
    "qwen3_vl_text": _AXES,
    "qwen3_vl_moe_text": _AXES
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 36},
    "glm4_moe": _SIGMOID_ROUTED | {"use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": _DEEPSEEK | {"qk_nope_head_dim": 24, "rope_interleave": False},
    "deepseek_v2": _DEEPSEEK | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _INDEXED,
    "glm_moe_dsa": _INDEXED | {"indexer_types": ["full", "shared"]},
    "ministral3": {"rope_parameters": _YARN},
    "mistral4": _DEEPSEEK | {"rope_parameters": _YARN | {"partial_rotary_factor": 1 / 3}},
    "qwen4_text": _QWEN4 | {"indexer_compress_ratio": 3},
    "qwen4_moe_text": _NGRAMS,
    "qwen4_exp_text": _NGRAMS | {"output_gate_type": "sigmoid", "hc_count": 2},
    "gemma4_text": _GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": ALTERNATING["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "vocab_size_per_layer_input": 264,
        "hidden_size_per_layer_input": 24,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 36,
    },
    "gemma4_unified_text": _GEMMA4
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 512},
    "gpt_oss": ALTERNATING | _FOUR_EXPERTS | {"num_local_experts": 5},
    "lfm2": _LFM | {"conv_bias": True, "block_auto_adjust_ff_dim": False},
    "lfm2_moe": _LFM
    | {
        "num_dense_layers": 1,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 36,
    },
    "lfm3": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "conv"],
        "sliding_window": 24,
    },
    "nemotron_h": {
        "num_hidden_layers": ...,
        "layers_block_type": ["linear_attention", "mlp", "full_attention", "moe"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 32,
        "n_groups": 2,
        "ssm_state_size": 16,
        "chunk_size": 16,
        "moe_intermediate_size": 36,
        "moe_shared_expert_intermediate_size": 72,
    },
    "granite": _GRANITE,
    "granitemoe": _GRANITE | _FOUR_EXPERTS,
    "granitemoeshared": _GRANITE | _FOUR_EXPERTS | {"shared_intermediate_size": 72},
    "granitemoehybrid": _GRANITE
    | _FOUR_EXPERTS
    | {
        "layer_types": HYBRID["layer_types"],
        "hidden_size": 128,
        "mamba_n_heads": 8,
        "mamba_d_state": 32,
        "mamba_chunk_size": 16,
        "shared_intermediate_size": 72,
    },
    "muse_glimmer_text": ALTERNATING
    | {"layer_rope_theta": [1e4, 0], "qk_scale_factor": 1.5, "output_multiplier": 0.7},
    "laguna": ALTERNATING
    | {
        "num_attention_heads_per_layer": [6, 4],
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 36,
        "shared_expert_intermediate_size": 72,
        "moe_routed_scaling_factor": 1.7,
        "moe_router_logit_softcapping": 2.0,
    },
    "minimax_m2": _FOUR_EXPERTS,
    "olmo": {"clip_qkv": 1.5},
    "olmo2": {},
    "olmo3": ALTERNATING
    | {
        "rope_parameters": {
            "full_attention": _YARN,
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
        }
    },
    "olmoe": _WHOLE_HEADS | {"num_experts": 6, "num_experts_per_tok": 2, "clip_qkv": 1.5},
    "flex_olmo": {"num_experts": 4, "num_experts_per_tok": 2},
    "cohere": {"use_qk_norm": True},
    "cohere2": ALTERNATING | _WHOLE_HEADS,
    "cohere2_moe": ALTERNATING
    | _DENSE_FIRST
    | {"num_experts": 4, "num_shared_experts": 1, "expert_selection_fn": "sigmoid"},
    "starcoder2": {"sliding_window": 24},
    "phi": _PART_TURNED | {"partial_rotary_factor": 0.4, "qk_layernorm": True},
    "falcon": _WHOLE_HEADS
    | {"new_decoder_architecture": True, "num_kv_heads": 2, "ffn_hidden_size": 200},
    "gpt_neox": _PART_TURNED,
    "persimmon": _WHOLE_HEADS,
    "stablelm": _PART_TURNED | {"qk_layernorm": True, "use_parallel_residual": True},
    "ernie4_5": {"use_bias": True},
    "ernie4_5_moe": {"moe_num_experts": 6, "moe_k": 2, "moe_intermediate_size": 36},
    "hunyuan_v1_dense": {},
    "hunyuan_v1_moe": {"num_experts": 4, "moe_topk": 2},
    "hy_v3": _ROUTED,
    "exaone4": ALTERNATING,
    "exaone_moe": ALTERNATING | _ROUTED,
    "llama4_text": {
        "num_local_experts": 4,
        "intermediate_size_mlp": 72,
        "no_rope_layer_interval": 2,
        "attention_chunk_size": 24,
        "floor_scale": 16,
        "attn_scale": 0.3,
    },
    "gemma": {"num_key_value_heads": 1},
    "vaultgemma": ALTERNATING | {"query_pre_attn_scalar": 48, "attn_logit_softcapping": 3.0},
    "qwen2_moe": ALTERNATING | _SHARED_EXPERT | {"use_sliding_window": True},
    "seed_oss": {},
    "arcee": {},
    "jais2": {},
    "nemotron": {},
    "helium": {"hidden_size": 128, "head_dim": 32},
    "dots1": ALTERNATING | _SIGMOID_ROUTED | {"n_shared_experts": 2},
    "afmoe": ALTERNATING | _ROUTED | {"mup_enabled": True, "route_scale": 1.7},
    "solar_open": _SIGMOID_ROUTED,
    "bamba": _MAMBA | {"attn_layer_indices": [1], "head_dim": ...},
    "falcon_h1": _MAMBA
    | {
        "mamba_d_ssm": 128,
        "mamba_n_groups": 2,
        "mamba_rms_norm": True,
        "mamba_norm_before_gate": False,
        "embedding_multiplier": 3.0,
        "lm_head_multiplier": 0.5,
        "key_multiplier": 0.7,
        "attention_in_multiplier": 1.2,
        "attention_out_multiplier": 0.8,
        "ssm_in_multiplier": 1.3,
        "ssm_out_multiplier": 0.6,
        "ssm_multipliers": [0.5, 0.6, 0.7, 0.8, 0.9],
        "mlp_multipliers": [0.7, 0.4],
    },
    "minicpm3": _LATENT,
    "minicpm5_moe": _SIGMOID_ROUTED | _DENSE_FIRST,
    "mimo_v2_flash": ALTERNATING | _SIGMOID_ROUTED | {"head_dim": 96, "v_head_dim": 64},
    "youtu": _LATENT,
    "axk1": _DEEPSEEK,
    "cwm": ALTERNATING,
    "mellum": ALTERNATING | _ROUTED,
    "granite_swa": _GRANITE | ALTERNATING | {"layer_rope_theta": [1e4, 0]},
    "granitemoe_swa": _GRANITE | ALTERNATING | _FOUR_EXPERTS,
    "hyperclovax": _GRANITE,
    "flint": ALTERNATING | _SHARED_EXPERT,
    "lara_mini": ALTERNATING
    | HYBRID
    | _SHARED_EXPERT
    | {"num_hidden_layers": 3, "layer_types": ["linear_attention", *ALTERNATING["layer_types"]]},
    "nanochat": {},
    "exaone": {},
    "internlm3": {},
    "iquestcoder": {},
    "param2moe": _SIGMOID_ROUTED,
    "sarvam_moe": _SIGMOID_ROUTED,
    "sarvam_mla": _DEEPSEEK,
    "qwen2_vl_text": _FEWER_AXES,
    "qwen2_5_vl_text": _FEWER_AXES | ALTERNATING | {"use_sliding_window": True},
    "glm4v_text": _FEWER_AXES,
    "glm4v_moe_text": _SIGMOID_ROUTED
    | {"rope_parameters": _FEWER_AXES["rope_parameters"] | {"partial_rotary_factor": 0.5}},
}

# One family for each kind of state, for the tests that cost more.
KINDS = [
    "llama",
    "gemma2",
    "qwen3_5_moe_text",
    "deepseek_v3",
    "glm_moe_dsa",
    "qwen4_moe_text",
    "gemma4_text",
    "lfm2",
    "nemotron_h",
]

# Text models that have a head only inside this multimodal model, with a vision tower like this.
WRAPPERS = {
    "qwen3_vl_text": (
        "qwen3_vl",
        (
            _QWEN_TOWER := {
                "depth": 1,
                "hidden_size": 16,
                "intermediate_size": 16,
                "num_heads": 1,
                "out_hidden_size": 136,
                "num_position_embeddings": 4,
                "deepstack_visual_indexes": [],
            }
        ),
    ),
    "qwen3_vl_moe_text": ("qwen3_vl_moe", _QWEN_TOWER),
    "qwen2_vl_text": ("qwen2_vl", _QWEN_TOWER | {"embed_dim": 16}),
    "qwen2_5_vl_text": ("qwen2_5_vl", _QWEN_TOWER),
    "glm4v_text": ("glm4v", _QWEN_TOWER | {"image_size": 28}),
    "glm4v_moe_text": ("glm4v_moe", _QWEN_TOWER | {"image_size": 28}),
    "muse_glimmer_text": (
        "muse_glimmer",
        {
            "num_hidden_layers": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_attention_heads": 1,
        },
    ),
}
