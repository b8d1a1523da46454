"""Gemma 2: four norms that store their weight less one, and soft caps."""

from ..blocks.layers import sandwich_layer
from ..family import Family, capped

FAMILY = Family(
    "Gemma 2",
    sandwich_layer,
    norm_weight_offset=1.0,
    embedding_scale="embed_scale",
    # The config of Gemma 3's multimodal model has no cap, and its head applies none.
    logits=lambda config, logits: capped(logits, getattr(config, "final_logit_softcapping", None)),
    attention_soft_cap="attn_logit_softcapping",
)
