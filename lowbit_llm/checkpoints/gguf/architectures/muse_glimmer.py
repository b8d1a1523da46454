"""Muse Glimmer. transformers has no class for its text model and head alone, and the file has no
vision tower, so the model gets a tower of no layers, which no token refers to."""

import torch
from transformers import AutoModel

from ...leftovers import UnsupportedError
from ..layout import Block, Layout
from ..metadata import Metadata
from ..rope import read_rope
from ..settings import windows
from ..steps import rotary_pairs_to_halves

_DECODER = "language_model"
_NAMES = {
    "attn_gate": "self_attn.gate_proj",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_TOWER_SIZES = (
    "patch_size patch_temporal merge_size pos_emb_height pos_emb_width num_attention_heads"
)
_WRAPPER = {
    "model_type": "muse_glimmer",
    "vision_config": {"num_hidden_layers": 0, "hidden_size": 4}
    | dict.fromkeys(_TOWER_SIZES.split(), 1),
    "out_hidden_size": 4,
    "projector_hidden_size": 1,
    "image_token_id": -1,
    "video_token_id": -1,
}


def _query_factor(get: Metadata) -> float:
    """The model's QK norm has no weights. The file gives it some, which hold the factor."""

    def values(name: str) -> set[float]:
        tensors = (get.file.tensors[f"blk.{index}.{name}.weight"] for index in range(get.layers))
        return {value for tensor in tensors for value in tensor.data[:1024].tolist()}

    factors = values("attn_q_norm")
    if len(factors) != 1 or values("attn_k_norm") != {1}:
        raise UnsupportedError("its attn_q_norm or attn_k_norm has learned weights")
    return factors.pop()


def _add_empty_tower(top: Block) -> None:
    with torch.device("meta"):
        tensors = AutoModel.from_config(top.config).state_dict()
    for name, tensor in tensors.items():
        if not name.startswith(_DECODER):
            top.found[f"model.{name}"] = torch.zeros(tensor.shape)


def muse_glimmer(get: Metadata) -> Layout:
    get.require("embedding_length", get.columns("token_embd.weight"))  # it sizes the empty tower
    settings, theta = windows(get, 4), read_rope(get)["rope_theta"]
    settings |= {
        "layer_rope_theta": [theta * ("sliding" in kind) for kind in settings["layer_types"]],
        "qk_scale_factor": _query_factor(get),
        "output_multiplier": get("logit_scale"),
        "final_logit_softcapping": get("final_logit_softcapping"),
    }
    return Layout(
        "muse_glimmer_text",
        settings,
        [rotary_pairs_to_halves()],
        _NAMES,
        {"model": f"model.{_DECODER}"},
        top_steps=[_add_empty_tower],
        layers=f"model.{_DECODER}.layers",
        offset_norms=r".*layernorm\.weight",
        unused=r"blk\.\d+\.attn_[qk]_norm\.weight",
        wrapper=_WRAPPER | {"tie_word_embeddings": "output.weight" not in get.file.tensors},
    )


ARCHITECTURES = {"muse-glimmer": muse_glimmer}
MODEL_TYPES = ("muse_glimmer_text",)
