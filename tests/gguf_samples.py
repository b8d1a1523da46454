"""Tiny models of each GGUF architecture. fixtures/gguf holds their files, from llama.cpp.

After adding or changing a row, record its file with a checkout of llama.cpp:

    python tests/gguf_samples.py LLAMA_CPP_FOLDER NAME...
"""

import collections
import copy
import functools
import json
import lzma
import multiprocessing
import re
import runpy
import sys
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import safetensors.torch
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import TEMPLATE, VOCABULARY, byte_tokenizer

RECORDED = Path(__file__).parent / "fixtures" / "gguf"
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "pad_token_id": 256,
    "bos_token_id": 257,
    "eos_token_id": 258,
}


@functools.cache
def byte_pair_tokenizer():
    """The converter leaves out an empty list of merges."""
    backend = tokenizers.Tokenizer.from_str(byte_tokenizer().backend_tokenizer.to_str())
    backend.model = tokenizers.models.BPE(backend.get_vocab() | {"Hi": 259}, [("H", "i")])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="</s>", chat_template=TEMPLATE
    )


@dataclass
class Sample:
    model_type: str
    fields: dict = field(default_factory=dict)  # of the config; `...` leaves out one of SIZES
    saved: dict = field(
        default_factory=dict
    )  # where a released config.json differs; `...` likewise
    wrapper: dict | None = None  # the fields of a config that has the above as its text_config
    adjust: Callable | None = None  # changes the model's weights
    prepare: Callable | None = None  # changes the saved folder further
    arguments: tuple = ()  # for the converter
    tokenizer: Callable = byte_pair_tokenizer
    splitting: str = "qwen2"  # the converter knows only released tokenizers
    plain_vocabulary: bool = False  # where it would look for certain tokens or files


def _merged(fields, changes):
    return {name: value for name, value in (fields | changes).items() if value is not ...}


def patterned(name, shape, is_scale=False):
    """Values that repeat, so that the files compress well. Matrices have three levels, which
    Q8_0 holds exactly in whatever blocks."""
    places = (torch.arange(torch.Size(shape).numel()) + zlib.crc32(name.encode())) % 257
    numbers = torch.tensor([zlib.crc32(b"%d" % n) for n in range(257)])[places].view(shape)
    return (numbers % 3 - 1) * 127 / 1024 if len(shape) > 1 else (numbers % 7 - 3) / 8 + is_scale


def source_model(sample):
    fields = copy.deepcopy(_merged(SIZES, sample.fields))
    config = transformers.AutoConfig.for_model(sample.model_type, **fields)
    auto_class = transformers.AutoModelForCausalLM
    if sample.wrapper:
        config = transformers.AutoConfig.for_model(**sample.wrapper, text_config=config)
    if type(config) not in auto_class._model_mapping:
        auto_class = transformers.AutoModelForImageTextToText
    model = auto_class.from_config(config).eval().requires_grad_(False)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(patterned(name, tensor.shape, bool((tensor == 1).all())))
    if sample.adjust:
        sample.adjust(model)
    return model


def _run_converter(llama_cpp, arguments, sample):
    torch.set_num_threads(1)  # a fork has lost the others
    for name in [name for name in sys.modules if name.split(".")[0] == "gguf"]:
        del sys.modules[name]
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    from conversion.base import TextModel

    def prepare_metadata(self, vocab_only, original=TextModel.prepare_metadata):
        self.set_vocab = self._set_vocab_gpt2
        original(self, vocab_only)

    TextModel.get_vocab_base_pre = lambda *_: sample.splitting
    TextModel._set_vocab_sentencepiece = lambda self, *_, **__: self._set_vocab_gpt2()
    if sample.plain_vocabulary:
        TextModel.prepare_metadata = prepare_metadata
    sys.argv = ["convert_hf_to_gguf.py", *map(str, arguments)]
    runpy.run_path(str(llama_cpp / sys.argv[0]), run_name="__main__")


def save_as_released(sample, model, folder):
    model.save_pretrained(folder)
    sample.tokenizer().save_pretrained(folder)
    config = folder / "config.json"
    config.write_text(json.dumps(_merged(json.loads(config.read_text()), sample.saved)))
    if sample.prepare:
        sample.prepare(folder)


def convert_folder(llama_cpp, sample, folder, path, kind, *flags):
    arguments = folder, "--outfile", path, "--outtype", kind, "--model-name", "a", *flags
    process = multiprocessing.get_context("fork").Process(
        target=_run_converter, args=(llama_cpp, arguments, sample)
    )
    process.start()
    process.join()
    assert process.exitcode == 0, "the converter failed"


def convert(llama_cpp, sample, model, folder, kind):
    """Returns the path of the GGUF file, which has this type."""
    save_as_released(sample, model, folder)
    convert_folder(
        llama_cpp, sample, folder, path := folder / f"{kind}.gguf", kind, *sample.arguments
    )
    return path


def record(llama_cpp, name):
    with tempfile.TemporaryDirectory() as folder:
        sample = SAMPLES[name]
        path = convert(llama_cpp, sample, source_model(sample), Path(folder), "q8_0")
        packed = lzma.compress(path.read_bytes(), preset=6 | lzma.PRESET_EXTREME)
        (RECORDED / f"{name}.gguf.xz").write_bytes(packed)


def _stack_norms_by_head(folder):
    """As the converter did for StableLM 2 12B, before that step broke."""
    path, parts = folder / "model.safetensors", collections.defaultdict(list)
    for name, tensor in sorted(safetensors.torch.load(path.read_bytes()).items()):
        parts[re.sub(r"\.norms\.\d", "", name)].append(tensor)
    stacked = {name: torch.stack(each).squeeze(0) for name, each in parts.items()}
    safetensors.torch.save_file(stacked, path)


def _add_nemotrons_prediction_layers(folder):
    """Copies of its attention and of its experts."""
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    for name, tensor in list(tensors.items()):
        if match := re.search(r"layers\.([12])\.(.*)", name):
            tensors[f"mtp.layers.{2 - int(match[1])}.{match[2]}"] = tensor.clone()
    shapes = dict.fromkeys(("0.enorm", "0.hnorm", "1.final_layernorm"), (128,))
    for name, shape in (shapes | {"0.eh_proj": (128, 256)}).items():
        tensors[f"mtp.layers.{name}.weight"] = patterned(name, shape, is_scale=True)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")


WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24}

# Given a model type, the converter has transformers read the config, which drops older fields.
AS_WRITTEN = {"model_type": "unknown"}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GROUPS = {"n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5, "norm_topk_prob": True}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 5e4,
    "factor": 256.0,
    "original_max_position_embeddings": 16,
}
CONVOLVING = {"layer_types": ["conv", "full_attention"], "head_dim": ...}
GRANITE = {
    "head_dim": ...,
    "attention_multiplier": 0.25,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 4.0,
}
GRANITE_4 = GRANITE | {"shared_intermediate_size": 64, "mamba_n_heads": 4, "mamba_d_state": 16}
NEMOTRON_H = {"mamba_num_heads": 6, "mamba_head_dim": 32, "n_groups": 2, "ssm_state_size": 16}
FALCON = {"head_dim": ..., "num_key_value_heads": ..., "intermediate_size": ...}
LLAMA4 = {"intermediate_size_mlp": 64, "num_local_experts": 4, "no_rope_layers": [1, 0]}
HUNYUAN_ROPE = {"rope_type": "dynamic", "rope_theta": 1e4, "alpha": 1000.0, "factor": 1.0}

SAMPLES = {
    "llama": Sample("llama", {"attention_bias": True, "mlp_bias": True}),
    "mixtral": Sample("mixtral", {"num_local_experts": 4}),
    "phi3": Sample(
        "phi3",
        {"head_dim": ..., "partial_rotary_factor": 0.5, "original_max_position_embeddings": 4096},
        plain_vocabulary=True,
    ),
    "lfm2": Sample(
        "lfm2",
        CONVOLVING | {"block_multiple_of": 32},
        saved={"block_ff_dim": 96},
    ),
    "lfm2_moe": Sample("lfm2_moe", CONVOLVING | EXPERTS | {"num_dense_layers": 1}),
    "lfm3": Sample(
        "lfm3",
        WINDOWS | {"num_hidden_layers": 3, "layer_types": ["conv", *WINDOWS["layer_types"]]},
    ),
    "nemotron_h": Sample(
        "nemotron_h",
        NEMOTRON_H | {"num_hidden_layers": 3, "hybrid_override_pattern": "M*-"},
    ),
    "nemotron_h_moe": Sample(
        "nemotron_h",
        NEMOTRON_H
        | GROUPS
        | {
            "num_hidden_layers": 3,
            "hybrid_override_pattern": "ME*",
            "moe_intermediate_size": 32,
            "moe_shared_expert_intermediate_size": 96,
            "moe_latent_size": 64,
            "num_nextn_predict_layers": 1,
        },
        prepare=_add_nemotrons_prediction_layers,
    ),
    "granite": Sample("granite", GRANITE),
    "granitemoe": Sample("granitemoe", GRANITE | LOCAL_EXPERTS),
    "granitemoeshared": Sample(
        "granitemoeshared", GRANITE | LOCAL_EXPERTS | {"shared_intermediate_size": 64}
    ),
    "granitemoehybrid": Sample(
        "granitemoehybrid",
        GRANITE_4 | LOCAL_EXPERTS | {"layer_types": ["mamba", "attention"]},
        saved={"layer_types": ["mamba", "attention"]},
    ),
    "granite_4_h_micro": Sample(
        "granitemoehybrid",
        GRANITE_4 | {"layer_types": ["mamba", "attention"], "num_local_experts": 0},
        saved={"num_experts_per_tok": 0},
    ),
    "granite_4_micro": Sample(
        "granitemoehybrid",
        GRANITE_4
        | {
            "layer_types": ["attention"] * 2,
            "num_local_experts": 0,
            "position_embedding_type": "rope",
        },
        saved={"layer_types": ["attention"] * 2, "num_experts_per_tok": 0},
    ),
    "granite_swa": Sample("granite_swa", GRANITE | WINDOWS),
    "granitemoe_swa": Sample(
        "granitemoe_swa", GRANITE | WINDOWS | LOCAL_EXPERTS | {"shared_intermediate_size": 64}
    ),
    "ministral3": Sample(
        "ministral3",
        {
            "rope_parameters": YARN
            | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
        },
    ),
    "mistral_small_3": Sample(
        "mistral",
        {"sliding_window": None},
        saved={"architectures": ["Mistral3ForConditionalGeneration"]},
    ),
    "laguna": Sample(
        "laguna",
        EXPERTS
        | {
            "layer_types": WINDOWS["layer_types"][::-1],
            "sliding_window": 24,
            "num_attention_heads_per_layer": [4, 6],
            "shared_expert_intermediate_size": 64,
            "moe_routed_scaling_factor": 2.5,
            "rope_parameters": {
                "full_attention": YARN | {"partial_rotary_factor": 0.5, "attention_factor": 1.25},
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
            },
        },
    ),
    "laguna_m": Sample(
        "laguna",
        EXPERTS | {"gating": "per-element", "shared_expert_intermediate_size": 32},
        saved={"sliding_window": 0},
    ),
    "muse_glimmer": Sample(
        "muse_glimmer_text",
        {"num_hidden_layers": 4, "sliding_window": 24, "qk_scale_factor": 1.5},
        wrapper={
            "model_type": "muse_glimmer",
            "vision_config": {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 32},
            "out_hidden_size": 256,
            "projector_hidden_size": 32,
        },
        plain_vocabulary=True,
    ),
    "gemma": Sample("gemma", plain_vocabulary=True),
    "minimax_m2": Sample("minimax_m2", LOCAL_EXPERTS | {"rotary_dim": 16}),
    "olmo": Sample("olmo", {"clip_qkv": 1.0}),
    "olmo2": Sample("olmo2"),
    "olmo3": Sample(
        "olmo3",
        WINDOWS
        | {
            "rope_parameters": {
                "full_attention": YARN,
                "sliding_attention": {"rope_type": "default", "rope_theta": 5e4},
            }
        },
    ),
    "olmoe": Sample("olmoe", EXPERTS),
    "cohere": Sample("cohere", {"use_qk_norm": True}),
    "cohere2": Sample(
        "cohere2", {"num_hidden_layers": 4, "sliding_window": 24}, saved={"rotary_pct": 1.0}
    ),
    "cohere2_moe": Sample(
        "cohere2_moe",
        EXPERTS
        | {
            "num_hidden_layers": 3,
            "layer_types": ["full_attention", *WINDOWS["layer_types"]],
            "sliding_window": 24,
            "first_k_dense_replace": 1,
            "prefix_dense_intermediate_size": 64,
            "num_shared_experts": 1,
            "expert_selection_fn": "sigmoid",
            "norm_topk_prob": False,
            "rms_norm_eps": 1e-6,
        },
    ),
    "starcoder2": Sample("starcoder2"),
    "phi": Sample("phi", {"head_dim": ...}),
    "phimoe": Sample(
        "phimoe",
        LOCAL_EXPERTS
        | {
            "attention_bias": True,
            "lm_head_bias": True,
            "rope_parameters": {
                "rope_type": "longrope",
                "rope_theta": 1e4,
                "original_max_position_embeddings": 256,
                "short_factor": [1.5] * 16,
                "long_factor": [4.0] * 16,
                "short_mscale": 1.5**0.5,
                "long_mscale": 1.5**0.5,
            },
        },
        saved={"architectures": ["PhiMoEForCausalLM"]},
        plain_vocabulary=True,
    ),
    "falcon_7b": Sample("falcon", FALCON | {"num_kv_heads": 1}),
    "falcon_40b": Sample("falcon", FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "gpt_neox": Sample(
        "gpt_neox",
        {"head_dim": ..., "num_key_value_heads": ...},
        saved={"rotary_pct": 0.25, **AS_WRITTEN},
    ),
    "stablelm": Sample("stablelm", {"use_qkv_bias": True}),
    "stablelm_12b": Sample(
        "stablelm",
        {"qk_layernorm": True, "use_parallel_residual": True},
        prepare=_stack_norms_by_head,
    ),
    "ernie4_5": Sample("ernie4_5"),
    "ernie4_5_moe": Sample(
        "ernie4_5_moe", {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 32}
    ),
    "hunyuan_v1_dense": Sample(
        "hunyuan_v1_dense", {"rope_parameters": HUNYUAN_ROPE, "max_position_embeddings": 2**15}
    ),
    "hunyuan_v1_moe": Sample(
        "hunyuan_v1_moe",
        {"num_experts": 4, "moe_topk": 2},
        saved={"moe_topk": [2, 2], "moe_intermediate_size": [96, 96], "num_shared_expert": [1, 1]},
        plain_vocabulary=True,
    ),
    "exaone4": Sample("exaone4", WINDOWS),
    "exaone4_1b": Sample(
        "exaone4", {"sliding_window": None, "layer_types": ["full_attention"] * 2}
    ),
    "llama4_text": Sample("llama4_text", LLAMA4 | {"interleave_moe_layer_step": 2}),
    "qwen2_moe": Sample("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 64}),
    "seed_oss": Sample("seed_oss"),
    "arcee": Sample("arcee", {"rope_parameters": YARN}),
    "afmoe": Sample(
        "afmoe",
        EXPERTS
        | {"num_hidden_layers": 4, "sliding_window": 24, "route_scale": 2.0, "mup_enabled": True},
    ),
    "nemotron": Sample("nemotron"),
    "dots1": Sample(
        "dots1",
        GROUPS
        | {
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
            "n_shared_experts": 2,
            "moe_intermediate_size": 32,
            "first_k_dense_replace": 1,
        },
    ),
}


@functools.cache
def glm_tokenizer():
    tokenizer = copy.deepcopy(byte_pair_tokenizer())
    tokenizer.add_tokens(["[gMASK]", "<|user|>", "<|endoftext|>", "<|observation|>"], True)
    return tokenizer


@functools.cache
def gemma_tokenizer():
    tokens = [
        *(f"<0x{n:02X}>" for n in range(256)),
        "<pad>",
        "<s>",
        "</s>",
        "▁",
        "H",
        "i",
        "Hi",
        "a",
    ]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, [("H", "i")], byte_fallback=True)
    )
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    backend.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback()])
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=TEMPLATE, **names
    )


def editing_tensors(edit):
    def prepare(folder):
        tensors = load_file(folder / "model.safetensors")
        edit(tensors)
        tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    return prepare


def with_prediction_layer(layer, prefix, **shapes):
    """It is a copy of layer 1. In the names of the other tensors, __ stands for a dot."""

    def edit(tensors):
        for name in [name for name in tensors if name.startswith("model.layers.1.")]:
            tensors[name.replace("model.layers.1.", layer)] = tensors[name]
        for name, shape in shapes.items():
            name = f"{name.replace('__', '.')}.weight"
            tensors[prefix + name] = patterned(name, shape)

    return editing_tensors(edit)


def on_mxfp4_levels(model):
    for name, tensor in model.named_parameters():
        if re.search(r"experts\.\w+_proj$", name):
            tensor.sign_().div_(8)


def pack_in_mxfp4(tensors):
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        values = tensors.pop(name).mT.unflatten(-1, (-1, 16, 2))
        codes = ((values != 0) * 2 + (values < 0) * 8).byte()  # 2 is 1.0, and 8 the sign
        tensors[f"{name}_blocks"] = codes[..., 0] | codes[..., 1] << 4
        tensors[f"{name}_scales"] = torch.full(codes.shape[:-2], 127 - 3, dtype=torch.uint8)


def turn_experts(tensors):
    """To [experts, inputs, outputs], as Qwen3-VL's released checkpoints have them."""
    tensors |= {name: tensor.mT for name, tensor in tensors.items() if ".experts." in name}


def keep_unused_keys(tensors):
    """As Gemma 4's released checkpoints do in the layers that share."""
    for name in [name for name in tensors if re.search(r"layers\.[01]\.self_attn\.[kv]_", name)]:
        tensors[name.replace("layers.0", "layers.2").replace("layers.1", "layers.3")] = tensors[
            name
        ]


def mrope(*sections, **others):
    rope = {"rope_type": "default", "rope_theta": 5e5, "mrope_interleaved": True, **others}
    return {"rope_parameters": rope | {"mrope_section": list(sections)}}


def yarn(**others):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "original_max_position_embeddings": 16}
    return {"rope_parameters": rope | {"factor": 256.0, **others}}


def qwen_vision(model_type):
    sizes = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}
    sizes |= {"out_hidden_size": 8, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
    return {"model_type": model_type, "vision_config": sizes}


TOP_2 = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN_EXPERTS = TOP_2 | {"num_experts": 4, "norm_topk_prob": True}
DEEPSEEK_EXPERTS = TOP_2 | {
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
LATENT = {
    "num_key_value_heads": 4,
    "head_dim": ...,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 64,
}
INDEXER = {"index_n_heads": 8, "index_head_dim": 32, "index_topk": 24}
NEXTN = {
    "saved": {"num_nextn_predict_layers": 1},
    "prepare": with_prediction_layer(
        "model.layers.2.",
        "model.layers.2.",
        **dict.fromkeys(("enorm", "hnorm", "shared_head__norm"), (128,)),
        **dict.fromkeys(("embed_tokens", "shared_head__head"), (VOCABULARY, 128)),
        eh_proj=(128, 256),
    ),
}
GLM = {"tokenizer": glm_tokenizer, "splitting": "glm4"}
GEMMA4 = WINDOWS | {"global_head_dim": 64, "hidden_size_per_layer_input": 0}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}

MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 64, "mamba_d_state": 16}
QWENS_PREDICTION = {
    "pre_fc_norm_embedding": (128,),
    "pre_fc_norm_hidden": (128,),
    "norm": (128,),
    "fc": (128, 256),
}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}

SAMPLES |= {
    "bamba": Sample(
        "bamba", MAMBA | {"attn_layer_indices": [1], "head_dim": ...}, saved={"attn_rotary_emb": 16}
    ),
    "falcon_h1": Sample(
        "falcon_h1",
        MAMBA
        | {
            "mamba_d_ssm": 256,
            "mamba_n_groups": 2,
            "mamba_rms_norm": True,
            "mamba_norm_before_gate": False,
            "key_multiplier": 0.5,
            "mlp_multipliers": [0.5, 0.25],
            "embedding_multiplier": 2.0,
        },
    ),
    "flint": Sample(
        "flint",
        WINDOWS | EXPERTS | {"mlp_only_layers": [0], "shared_expert_intermediate_size": 64},
        saved={"no_rope_layer_indices": [1]},
    ),
    "hy_v3": Sample("hy_v3", EXPERTS, **NEXTN),
    "jais2": Sample("jais2"),
    "mellum": Sample(
        "mellum",
        WINDOWS | EXPERTS | {"num_mtp_layers": 1},
        prepare=with_prediction_layer("mtp.layers.0.", "mtp.", **QWENS_PREDICTION),
    ),
    "mimo_v2_flash": Sample(
        "mimo_v2_flash",
        ROUTED
        | {
            "layer_types": WINDOWS["layer_types"][::-1],
            "sliding_window": 24,
            "head_dim": 96,
            "v_head_dim": 32,
        },
        saved={
            "swa_head_dim": 96,
            "swa_v_head_dim": 32,
            "swa_num_attention_heads": 4,
            "swa_num_key_value_heads": 4,
            "hybrid_layer_pattern": [0, 1],
            "topk_method": "noaux_tc",
            "partial_rotary_factor": 0.334,
            "rope_parameters": ...,
            "rope_theta": 5e6,
            "swa_rope_theta": 1e4,
            **AS_WRITTEN,
        },
    ),
    "minicpm3": Sample(
        "minicpm3",
        {"head_dim": ..., "num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 64},
    ),
    "exaone": Sample(
        "exaone",
        saved={"architectures": ["ExaoneForCausalLM"], "activation_function": "silu", **AS_WRITTEN},
    ),
    "sarvam_moe": Sample(
        "sarvam_moe",
        ROUTED,
        saved={
            "architectures": ["SarvamMoEForCausalLM"],
            "num_shared_experts": 1,
            "num_experts": 4,
            **AS_WRITTEN,
        },
    ),
    "solar_open": Sample(
        "solar_open", ROUTED | {"partial_rotary_factor": 1.0}, plain_vocabulary=True
    ),
    "exaone_moe": Sample(
        "exaone_moe",
        WINDOWS
        | EXPERTS
        | GROUPS
        | {
            "num_hidden_layers": 3,
            "layer_types": [*WINDOWS["layer_types"], "sliding_attention"],
            "first_k_dense_replace": 2,
        },
        saved={"num_nextn_predict_layers": 1},
        prepare=with_prediction_layer("mtp.layers.0.", "mtp.", **QWENS_PREDICTION),
    ),
    "glm4v": Sample(
        "glm4v_text",
        mrope(2, 3, 3, partial_rotary_factor=0.5),
        wrapper=qwen_vision("glm4v"),
        plain_vocabulary=True,
    ),
    "glm4v_moe": Sample(
        "glm4v_moe_text",
        ROUTED | mrope(2, 3, 3, partial_rotary_factor=0.5),
        wrapper=qwen_vision("glm4v_moe"),
        plain_vocabulary=True,
    ),
    "youtu": Sample("youtu", LATENT),
}

# Qwen, GLM, DeepSeek, Gemma and gpt-oss.
SAMPLES |= {
    "qwen3_vl": Sample("qwen3_vl_text", mrope(6, 5, 5), wrapper=qwen_vision("qwen3_vl")),
    "qwen3_vl_moe": Sample(
        "qwen3_vl_moe_text",
        QWEN_EXPERTS | mrope(6, 5, 5),
        wrapper=qwen_vision("qwen3_vl_moe"),
        prepare=editing_tensors(turn_experts),
    ),
    "qwen4_exp": Sample(
        "qwen4_exp_text",
        {
            **QWEN_EXPERTS,
            **mrope(3, 3, 2, partial_rotary_factor=0.5),
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 32,
            "linear_value_head_dim": 32,
            "shared_expert_intermediate_size": 64,
            "output_gate_type": "sigmoid",
            "hc_count": 2,
            "hc_lowrank": 32,
            "indexer_n_heads": 8,
            "indexer_kv_heads": 1,
            "indexer_head_dim": 32,
            "indexer_budget": 24,
            "indexer_compress_ratio": 2,
            "ple_layer_ids": [1],
            "heads_per_ngram": 2,
            "ngram_vocab_size_base": 50,
            "split_ngram_parts": 2,
            "seed": 7,
            "eos_token_id": 47,  # not the tokenizer's, and among the tested ids
        },
        saved={"mtp_num_hidden_layers": 1},
        prepare=with_prediction_layer(
            "mtp.layers.0.",
            "mtp.",
            pre_fc_norm_embedding=(128,),
            pre_fc_norm_hidden=(256,),
            fc_embedding=(128, 128),
            fc_hidden=(128, 128),
            hyper_connection_mixer__hc_norm=(256,),
            hyper_connection_mixer__input_mix_weight_down=(32, 256),
            hyper_connection_mixer__input_mix_weight_up=(256, 32),
        ),
    ),
    "glm4_moe": Sample(
        "glm4_moe",
        DEEPSEEK_EXPERTS
        | {"use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 2.5},
        **NEXTN,
        **GLM,
    ),
    "glm4_moe_lite": Sample(
        "glm4_moe_lite", LATENT | TOP_2 | {"n_routed_experts": 4}, **NEXTN, **GLM
    ),
    "glm_moe_dsa": Sample(
        "glm_moe_dsa",
        LATENT | DEEPSEEK_EXPERTS | INDEXER | {"indexer_types": ["full", "shared"]},
        **GLM,
    ),
    "deepseek_v2": Sample(
        "deepseek_v2",
        LATENT
        | DEEPSEEK_EXPERTS
        | yarn(mscale=0.707, mscale_all_dim=0.707)
        | {
            "q_lora_rank": None,
            "topk_method": "group_limited_greedy",
            "routed_scaling_factor": 4.0,
        },
    ),
    "deepseek_v3": Sample(
        "deepseek_v3",
        LATENT | DEEPSEEK_EXPERTS | yarn(mscale=1.0, mscale_all_dim=1.0, beta_fast=1.0),
        saved={"scoring_func": "sigmoid"},
        splitting="kimi-k2",
    ),
    "deepseek_v32": Sample(
        "deepseek_v32",
        LATENT | DEEPSEEK_EXPERTS | INDEXER | yarn(mscale=1.0, mscale_all_dim=1.0),
        **NEXTN,
        splitting="deepseek-v3",
        plain_vocabulary=True,
    ),
    "mistral4": Sample(
        "mistral4",
        LATENT
        | TOP_2
        | yarn(mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1)
        | {"n_routed_experts": 4},
        saved={"architectures": ["Mistral3ForConditionalGeneration"]},
        splitting="tekken",
    ),
    "gemma4_e2b": Sample(
        "gemma4_text",
        GEMMA4
        | {
            "num_hidden_layers": 4,
            "layer_types": WINDOWS["layer_types"] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": VOCABULARY,
            "final_logit_softcapping": 5.0,
        },
        prepare=editing_tensors(keep_unused_keys),
        arguments=("--fuse-qkv",),
        tokenizer=gemma_tokenizer,
    ),
    "gemma4_12b": Sample(
        "gemma4_unified_text",
        GEMMA4 | KEYS_AS_VALUES | {"hidden_size_per_layer_input": ...},
        wrapper={"model_type": "gemma4_unified"},
        tokenizer=gemma_tokenizer,
    ),
    "gemma4_26b": Sample(
        "gemma4_text",
        GEMMA4
        | KEYS_AS_VALUES
        | {
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        },
        wrapper={"model_type": "gemma4"},
        tokenizer=gemma_tokenizer,
    ),
    "gemma4_assistant": Sample(
        "gemma4_text",
        GEMMA4 | KEYS_AS_VALUES | {"hidden_size": 64, "vocab_size_per_layer_input": 0},
        wrapper={"model_type": "gemma4_assistant", "backbone_hidden_size": 128},
        tokenizer=gemma_tokenizer,
    ),
    "gpt_oss": Sample(
        "gpt_oss",
        WINDOWS | yarn(truncate=False) | {"num_local_experts": 4, "num_experts_per_tok": 2},
        saved={"quantization_config": {"quant_method": "mxfp4"}},
        adjust=on_mxfp4_levels,
        prepare=editing_tensors(pack_in_mxfp4),
        splitting="gpt-4o",
    ),
}

if __name__ == "__main__":
    for each in sys.argv[2:]:
        record(Path(sys.argv[1]), each)
