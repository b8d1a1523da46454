"""Writes a large checkpoint of random weights, one layer to a file.

usage: python benchmarks/random_model.py SHAPE FOLDER TOKENIZER
"""

import functools
import json
import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

WINDOW, FULL = "sliding_attention", "full_attention"
_STRETCH = 1 << 22

# A cut shape keeps the released widths, heads, windows and experts per token. Its vocabulary is cut
# as much as its depth, which keeps the head's share of the bytes that a token reads.
SHAPES = {
    # ChatGLM2-6B's.
    "glm-6b": transformers.GlmConfig(
        vocab_size=65024, num_hidden_layers=28, pad_token_id=0, eos_token_id=2
    ),
    # Llama 3.1 8B's.
    "llama-8b": transformers.LlamaConfig(
        vocab_size=128256,
        intermediate_size=14336,
        num_key_value_heads=8,
        max_position_embeddings=131072,
    ),
    # 6 of Llama 3.2 1B's 16 layers.
    "llama-1b-cut": transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=6,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        tie_word_embeddings=True,
    ),
    "qwen3.5-9b": transformers.Qwen3_5TextConfig(),
    "qwen3.5-35b-a3b": transformers.Qwen3_5MoeTextConfig(),
    "qwen3-moe-3b": transformers.Qwen3MoeConfig(
        vocab_size=49152,
        num_hidden_layers=9,
        num_attention_heads=16,
        head_dim=128,
        num_experts=64,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
    ),
    "qwen3.5-2b": transformers.Qwen3_5TextConfig(
        vocab_size=248320,
        hidden_size=2048,
        intermediate_size=6144,
        num_hidden_layers=24,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
    ),
    # A tenth of the layers and half of the experts.
    "qwen3.5-35b-a3b-cut": transformers.Qwen3_5MoeTextConfig(
        vocab_size=49152, num_hidden_layers=4, num_experts=128
    ),
    # 2 of 47 layers, without the one dense layer.
    "glm-4.7-flash-cut": transformers.Glm4MoeLiteConfig(
        vocab_size=6656,
        num_hidden_layers=2,
        mlp_layer_types=["sparse"] * 2,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
    ),
    # 6 of 35 layers. The last layer and one that it shares from must be global, so a third of them
    # are, for a fifth.
    "gemma-4-e2b-cut": transformers.Gemma4TextConfig(
        vocab_size=45056,
        vocab_size_per_layer_input=45056,
        hidden_size=1536,
        intermediate_size=6144,
        num_hidden_layers=6,
        layer_types=[WINDOW, WINDOW, FULL] * 2,
        num_key_value_heads=1,
        num_kv_shared_layers=3,
        use_double_wide_mlp=True,
        final_logit_softcapping=30.0,
    ),
    # 3 of 30 layers, so a third are global, for a sixth. 56 of 128 experts.
    "gemma-4-26b-a4b-cut": transformers.Gemma4TextConfig(
        vocab_size=26112,
        hidden_size=2816,
        hidden_size_per_layer_input=0,
        intermediate_size=2112,
        num_hidden_layers=3,
        layer_types=[WINDOW, WINDOW, FULL],
        num_attention_heads=16,
        num_key_value_heads=8,
        num_global_key_value_heads=2,
        attention_k_eq_v=True,
        sliding_window=1024,
        enable_moe_block=True,
        num_experts=56,
        top_k_experts=8,
        moe_intermediate_size=704,
        final_logit_softcapping=30.0,
    ),
    # 2 of 24 layers.
    "gpt-oss-20b-cut": transformers.GptOssConfig(
        vocab_size=16768, num_hidden_layers=2, num_local_experts=32
    ),
    # 3 of 10 convolutions, and 2 of 6 attention layers.
    "lfm2-1.2b-cut": transformers.Lfm2Config(
        vocab_size=20480, hidden_size=2048, num_hidden_layers=5, full_attn_idxs=[2, 4]
    ),
    # 2 of 23 Mamba blocks, 2 of 23 mixtures, 1 of 6 attention blocks, and 48 of 128 experts.
    "nemotron-nano-30b-a3b-cut": transformers.NemotronHConfig(
        vocab_size=12544,
        hidden_size=2688,
        hybrid_override_pattern="MEM*E",
        num_key_value_heads=2,
        mamba_num_heads=64,
        intermediate_size=1856,
        moe_intermediate_size=1856,
        moe_shared_expert_intermediate_size=3712,
        n_routed_experts=48,
        num_experts_per_tok=6,
        routed_scaling_factor=2.5,
        max_position_embeddings=262144,
    ),
}
if hasattr(transformers, "Qwen4MoeTextConfig"):  # which transformers 5.17 lacks
    # 4 of 40 layers, 64 of 256 experts, and 1/200 of the n-gram table. The indexer and the table's
    # layer are as in Qwen3.8-Flash-Next.
    SHAPES["qwen4-35b-a3b-cut"] = transformers.Qwen4MoeTextConfig(
        vocab_size=24832,
        num_hidden_layers=4,
        num_experts=64,
        num_experts_per_tok=8,
        indexer_head_dim=128,
        ple_layer_ids=[2],
        ngram_vocab_size_base=50_000,
        split_ngram_parts=8,
        eos_token_id=2,
        max_position_embeddings=262144,
        rope_parameters={
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    )


def save_tokenizer(name: str, vocab_size: int, folder: Path) -> None:
    """Saves a BPE tokenizer without the tokens that the model has no row for."""
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    path = folder / "tokenizer.json"
    tokenizer = json.loads(path.read_bytes())
    bpe = tokenizer["model"]
    kept = bpe["vocab"] = {token: i for token, i in bpe["vocab"].items() if i < vocab_size}
    bpe["merges"] = [(a, b) for a, b in bpe["merges"] if {a, b, a + b} <= kept.keys()]
    path.write_text(json.dumps(tokenizer))


def random_entries(model: transformers.PreTrainedModel) -> dict[str, torch.Tensor]:
    """The tensors of a model on the meta device.

    Norms, decays and hash constants get their initial values. Matrices and biases stay empty.
    """
    for module in model.modules():
        own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        if own and all(tensor.ndim < 2 for tensor in own):
            module.to_empty(device="cpu", recurse=False)
    model.initialize_weights()
    entries = model.state_dict()
    if model.config.tie_word_embeddings:
        del entries["lm_head.weight"]
    return entries


@functools.cache
def _pool(device: str) -> torch.Tensor:
    return (torch.randn(2 * _STRETCH) / 50).bfloat16().to(device)


def filled(config: Any, name: str, entry: torch.Tensor, device: str = "cpu") -> torch.Tensor:
    """Drawing billions of numbers takes minutes, so a matrix is made of stretches of one pool."""
    if not entry.is_meta:
        return entry.to(device)
    tensor = torch.empty(entry.shape, dtype=entry.dtype, device=device)
    for stretch in tensor.view(-1).split(_STRETCH):
        start = int(torch.randint(_STRETCH, ()))
        stretch.copy_(_pool(device)[start : start + len(stretch)])
    # Routers spread their choices if a token outweighs what the layers add to all tokens alike.
    if re.search(r"(embed_tokens|embeddings)\.weight", name) and not config.tie_word_embeddings:
        tensor *= 100
    return tensor


def empty_model(config: Any) -> transformers.PreTrainedModel:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    config.architectures = [type(model).__name__]
    return model


def model_in_memory(config: Any, device: str = "cpu") -> transformers.PreTrainedModel:
    model = empty_model(config)
    entries = {name: filled(config, name, t, device) for name, t in random_entries(model).items()}
    model.load_state_dict(entries, strict=False, assign=True)
    model.tie_weights()
    return model.to(device).eval()


def main() -> None:
    config, folder = SHAPES[sys.argv[1]], Path(sys.argv[2])
    model = empty_model(config)
    config.save_pretrained(folder)
    save_tokenizer(sys.argv[3], config.vocab_size, folder)
    entries = revert_weight_conversion(model, random_entries(model))
    layers = defaultdict(list)
    for name in entries:
        layers[tuple(re.findall(r"layers\.\d+", name))].append(name)
    files = {}
    for number, names in enumerate(layers.values()):
        file = f"model-{number:05}.safetensors"
        tensors = {name: filled(config, name, entries[name]) for name in names}
        save_file(tensors, folder / file, {"format": "pt"})
        files |= dict.fromkeys(names, file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


if __name__ == "__main__":
    main()
