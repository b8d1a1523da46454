"""Writes a large checkpoint of random weights, one layer to a file.

usage: python benchmarks/random_model.py SHAPE FOLDER TOKENIZER
"""

import itertools
import json
import re
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

SHAPES = {
    # ChatGLM2-6B's.
    "glm-6b": transformers.GlmConfig(
        vocab_size=65024, num_hidden_layers=28, pad_token_id=0, eos_token_id=2
    ),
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
    # A tenth of the layers and half of the experts. The vocabulary is cut to keep the head's share.
    "qwen3.5-35b-a3b-cut": transformers.Qwen3_5MoeTextConfig(
        vocab_size=49152, num_hidden_layers=4, num_experts=128
    ),
}


def main() -> None:
    config, folder = SHAPES[sys.argv[1]], Path(sys.argv[2])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures, config.dtype = [type(model).__name__], torch.bfloat16
    config.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(sys.argv[3]).save_pretrained(folder)

    # Drawing billions of numbers takes minutes, so each weight is some stretch of one pool.
    pool = (torch.randn(max(p.numel() for p in model.parameters()) + (1 << 20)) / 50).bfloat16()

    def draw(shape: torch.Size) -> torch.Tensor:
        start = int(torch.randint(1 << 20, ()))
        return pool[start : start + shape.numel()].view(shape).clone()

    files = {}
    layers = itertools.groupby(model.state_dict().items(), lambda item: re.findall(r"\d+", item[0]))
    for number, (_, entries) in enumerate(layers):
        tensors = {}
        for name, empty in entries:
            if name == "lm_head.weight" and config.tie_word_embeddings:
                continue
            if ".experts." not in name:
                tensors[name] = draw(empty.shape).add_(name.endswith("norm.weight"))
                continue
            # Checkpoints store each expert's matrices apart.
            owner, _, stack = name.rpartition(".")
            for expert, matrix in enumerate(empty):
                kinds = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
                for kind, part in zip(kinds, matrix.chunk(len(kinds)), strict=True):
                    tensors[f"{owner}.{expert}.{kind}.weight"] = draw(part.shape)
        if tensors:
            save_file(tensors, folder / f"model-{number:05}.safetensors", {"format": "pt"})
        files |= dict.fromkeys(tensors, f"model-{number:05}.safetensors")
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


if __name__ == "__main__":
    main()
