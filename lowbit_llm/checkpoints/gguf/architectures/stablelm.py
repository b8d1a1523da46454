"""StableLM."""

from ..layout import Block, Layout
from ..metadata import Metadata
from ..settings import layer_norms, partial_rope


def _take_norms_by_head(block: Block) -> None:
    """transformers has a module for each head."""
    for x in "qk":
        if (norms := block.pop(f"attn_{x}_norm.weight", None)) is not None:
            for head, norm in enumerate(norms.view(-1, block.metadata.head_size)):
                block.found[f"self_attn.{x}_layernorm.norms.{head}.weight"] = norm


def stablelm(get: Metadata) -> Layout:
    get.ignore("use_parallel_residual")  # the converter sets it for any config that is silent
    settings = layer_norms(get, "layer_norm_eps") | partial_rope(get)
    settings |= {
        "use_qkv_bias": get.has("attn_q.bias") or get.has("attn_qkv.bias"),
        "qk_layernorm": get.has("attn_q_norm.weight"),
        "use_parallel_residual": not get.has("ffn_norm.weight"),
    }
    return Layout("stablelm", settings, [_take_norms_by_head])


ARCHITECTURES = {"stablelm": stablelm}
MODEL_TYPES = ("stablelm",)
