"""MiniCPM3. Its three scales are not in the file, and keep the released model's values."""

from ..layout import OMITTED, Layout
from ..metadata import Metadata
from .deepseek import LATENT_NAMES


def minicpm3(get: Metadata) -> Layout:
    rotary = get("rope.dimension_count")
    settings = {
        "head_dim": OMITTED,
        "q_lora_rank": get("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": get("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotary,
        "qk_nope_head_dim": get.head_size - rotary,
        "v_head_dim": get.columns("attn_output.weight") // get("attention.head_count"),
    }
    return Layout("minicpm3", settings, names=LATENT_NAMES)


ARCHITECTURES = {"minicpm3": minicpm3}
MODEL_TYPES = ("minicpm3",)
