"""The multi-token-prediction (MTP) layer of checkpoints such as GLM-4.5, DeepSeek-V3 and Qwen3.5.

transformers leaves it out of the model. Here it becomes a decoder of one layer, in low bits.
"""

import copy
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from transformers import MODEL_MAPPING

from ..checkpoints.files import read_tensors
from ..checkpoints.folder import MTP_FOLDER
from ..checkpoints.mtp_tensors import (
    FINAL_NORM,
    JOINT,
    QWEN_TYPES,
    Tensors,
    declares_mtp,
    read_mtp_tensors,
)
from ..checkpoints.origin import Origin, find_file
from ..devices import operations
from ..formats import FORMATS, PackedWeight
from ..formats.rounded import repack
from ..models import find_family
from ..models.decoder import FusedDecoder
from ..models.text_model import fused_text_model
from ..nn.sources import RoundedSource
from ..private_names import has_loaded_adapter
from ..quantize.config import LowBitConfig
from ..quantize.request import Request, requesting
from ..quantize.rounding import choose_input_scale, pack
from .runtime import LanguageModel, origin_of, runtime_of

_JOINT_FILE = f"{MTP_FOLDER}/joint.safetensors"
# Qwen4 has several residual streams, and this module in place of a final norm.
_MIXER = "hyper_connection_mixer"
# Small projections that steer many outputs.
_GATES = "shared_expert_gate", "block_inject_weight", "weights_proj"


@dataclass
class MtpLayer:
    block: Any  # its output is what the model's own head takes
    norms: list[torch.Tensor]  # for the embeddings, and for the hidden states
    epsilon: float
    projection: PackedWeight

    @property
    def hidden_width(self) -> int:
        return len(self.norms[1])

    @property
    def mixer(self) -> Any:
        return getattr(self.block, _MIXER, None)

    def join(self, embeddings: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        """The block's input, from tokens and the model's hidden states at the tokens before.

        The hidden states are those that the head takes, after the final norm. Where there are
        several residual streams, they are all of those, and each is joined by itself.
        """
        size = len(self.norms[0])
        embedded = F.rms_norm(embeddings, (size,), self.norms[0], self.epsilon)
        streams = [
            torch.cat((embedded, F.rms_norm(stream, (size,), norm, self.epsilon)), -1)
            for stream, norm in zip(hidden.split(size, -1), self.norms[1].split(size), strict=True)
        ]
        return operations.linear(self.projection, torch.stack(streams, -2)).flatten(-2)


def _packed(matrix: torch.Tensor) -> PackedWeight:
    """A save holds the projection packed or, if it is an early one, in float."""
    if matrix.dtype == torch.int8:
        return PackedWeight.parse(matrix.clone())
    if isinstance(matrix, RoundedSource):
        return repack([matrix.matrix])
    pieces, format = [[matrix]], FORMATS["int8"]
    return pack(pieces, format, choose_input_scale([pieces], format, None), JOINT[2])


def _assemble(block: Any, joint: dict[str, torch.Tensor], source: str) -> MtpLayer:
    size = block.config.hidden_size
    width = size * (block.config.hc_count if hasattr(block, _MIXER) else 1)
    try:
        *norms, matrix = (joint[name] for name in JOINT)
        projection = _packed(matrix)
        shapes = [*(norm.shape for norm in norms), (projection.rows, projection.columns)]
        if shapes != [(size,), (width,), (size, 2 * size)]:
            raise ValueError(f"its input tensors do not fit a hidden size of {size}")
    except (KeyError, ValueError) as error:
        raise ValueError(
            f"The multi-token-prediction layer of {source} is damaged ({error}). "
            "Download or save the model again."
        ) from None
    epsilon = getattr(block.config, "rms_norm_eps", None) or block.config.layer_norm_epsilon
    return MtpLayer(block, [norm.float().clone() for norm in norms], epsilon, projection)


def _block_config(config: Any, has_experts: bool) -> Any:
    """The model's config, cut to the kind of layer that predicts."""
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    # Nemotron-H counts attention and experts as two layers.
    kinds = (
        getattr(config, "mtp_layers_block_type", None)
        or (
            getattr(config, "mtp_layer_types", None)
            or [
                kind for kind in getattr(config, "layer_types", None) or () if "linear" not in kind
            ][-1:]
            or ["full_attention"]
        )[:1]
    )
    if_present = {
        "layer_types": list(kinds),
        "indexer_types": ["full"],
        "ple_layer_ids": [],
        "mlp_layer_types": ["sparse" if has_experts else "dense"],
        "first_k_dense_replace": int(not has_experts),
        "moe_layer_start_index": int(not has_experts),
        "mlp_only_layers": [] if has_experts else [0],
        "decoder_sparse_step": 1,
    }
    config.update({k: v for k, v in if_present.items() if getattr(config, k, None) is not None})
    config.update({"num_hidden_layers": len(kinds), "vocab_size": 1})
    config.pad_token_id = config.bos_token_id = config.eos_token_id = None
    return config


def _block_state(config: Any, tensors: Tensors) -> tuple[Tensors, str]:
    """And the name of its embedding, which the block needs and never uses."""
    family = find_family(config.model_type)
    embedding, norm = (family.embedding, family.final) if family else ("embed_tokens", "norm")
    # A few checkpoints have a further layer for each further token. The first one serves for all.
    layers = [f"layers.{index}." for index in range(config.num_hidden_layers)]
    state = {name: each for name, each in tensors.items() if name.startswith((*layers, _MIXER))}
    if FINAL_NORM in tensors:
        state[f"{norm}.weight"] = tensors[FINAL_NORM]
    return state | {f"{embedding}.weight": torch.zeros(1, config.hidden_size)}, embedding


def _convert(config: Any, origin: Origin) -> MtpLayer | None:
    if (tensors := read_mtp_tensors(config, origin)) is None:
        return None
    try:
        block = _convert_block(config, tensors)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # an unknown kind of layer can fail anywhere in transformers
        raise ValueError(
            f"The multi-token-prediction layer of {origin.name} is damaged, or is of a kind that "
            f"is not supported ({error})"
        ) from error
    return _assemble(block, tensors, origin.name)


def _convert_block(config: Any, tensors: Tensors) -> Any:
    config = _block_config(config, has_experts=any(".experts." in name for name in tensors))
    state, embedding = _block_state(config, tensors)
    in_float = [gate for gate in _GATES if any(gate in name for name in state)]
    # No format here is a rotated one, which would call for calibration.
    formats = LowBitConfig("nf4", in_float, {embedding: "nf4"})
    with requesting(Request(Origin(""), tensors=state)):
        return MODEL_MAPPING[type(config)].from_pretrained(
            None, config=config, state_dict=state, quantization_config=formats
        )


def _open_saved(config: Any, origin: Origin) -> MtpLayer:
    joint = find_file(origin.name, _JOINT_FILE, origin.hub_options)
    assert joint is not None
    subfolder = Path(origin.hub_options.get("subfolder", ""), MTP_FOLDER).as_posix()
    with requesting(Request(Origin(""))):
        block = MODEL_MAPPING[type(config)].from_pretrained(
            origin.name, **origin.hub_options | {"subfolder": subfolder}
        )
    return _assemble(block, read_tensors([joint], "cpu"), origin.name)


def find_mtp_layer(model: LanguageModel) -> MtpLayer | None:
    config, runtime = model.config.get_text_config(), runtime_of(model)
    origin, kept = runtime.origin, runtime.mtp_layer
    if kept.value is None and origin and (declares_mtp(config) or config.model_type in QWEN_TYPES):
        is_saved = not origin.gguf_path and origin.has_any((_JOINT_FILE,))
        kept.value = (_open_saved if is_saved else _convert)(config, origin)
    return kept.value  # type: ignore[no-any-return]


def mtp_layer_of(model: LanguageModel) -> MtpLayer:
    """Read from the model's checkpoint at first use."""
    if (mtp_layer := find_mtp_layer(model)) is None:
        raise ValueError(
            "use_mtp needs a low-bit model from a checkpoint that has a multi-token-prediction "
            "layer, as GLM-4.5, DeepSeek-V3, Qwen3.5 and their successors do. Use lookahead or a "
            "draft model."
        )
    return mtp_layer


def has_fused_mtp_layer(model: LanguageModel) -> bool:
    """Whether calls draft with it unasked. The checkpoint is searched once."""
    runtime = runtime_of(model)
    if runtime.drafts_by_mtp.value is None and fused_text_model(model):
        try:
            block = layer.block if (layer := find_mtp_layer(model)) else None
        except (OSError, ValueError) as reason:
            block = None
            warnings.warn(f"Drafts come from prompt lookup alone: {reason}", stacklevel=2)
        plan = block.fusion_plan() if isinstance(block, FusedDecoder) else None
        runtime.drafts_by_mtp.value = plan is not None and plan.program is not None
    return bool(runtime.drafts_by_mtp.value)


def _warn_not_saved(reason: str) -> None:
    message = f"The model is saved without its multi-token-prediction layer: {reason}"
    warnings.warn(message, stacklevel=3)


def save_mtp_layer(model: LanguageModel, folder: Path) -> None:
    if has_loaded_adapter(model):
        return
    try:
        mtp_layer = find_mtp_layer(model)
    except ValueError as reason:
        _warn_not_saved(str(reason))
        return
    if mtp_layer is not None:
        mtp_layer.block.save_pretrained(folder / MTP_FOLDER)
        joint = zip(JOINT, (*mtp_layer.norms, mtp_layer.projection.data), strict=True)
        save_file(dict(joint), folder / _JOINT_FILE)
    elif declares_mtp(model.config.get_text_config()) and origin_of(model).is_lost:
        _warn_not_saved(f"{origin_of(model).name} has been moved or replaced since it was loaded.")
