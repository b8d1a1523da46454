"""The multi-token-prediction layer that GLM-4.5 and DeepSeek-V3 store after their last layer.

transformers leaves it out of the model. Here it becomes a decoder of one layer, in low bits.
"""

import copy
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from transformers import MODEL_MAPPING

from .checkpoints.files import read_checkpoint, read_tensors
from .checkpoints.foreign import stored_quantization
from .checkpoints.origin import Origin, find_file
from .checkpoints.quantized.layers import read_quantized
from .nn.extend import Transient
from .quantize.config import METHOD, LowBitConfig
from .quantize.request import Request, requesting

_FOLDER, _JOINT_FILE = "mtp", "joint.safetensors"
_JOINT = ("enorm.weight", "hnorm.weight", "eh_proj.weight")
_SHARED_WITH_THE_MODEL = re.compile(r"embed_tokens\.|shared_head\.head\.")


@dataclass
class Predictor:
    block: Any  # its final norm gives what the model's own head takes
    joint: dict[str, torch.Tensor]

    def join(self, embeddings: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        """The block's input, from tokens and the model's hidden states at the tokens before."""
        *norms, projection = (self.joint[name] for name in _JOINT)
        normalized = [
            F.rms_norm(rows, norm.shape, norm, self.block.config.rms_norm_eps)
            for rows, norm in zip((embeddings, hidden), norms, strict=True)
        ]
        return F.linear(torch.cat(normalized, -1), projection)


def _convert(config: Any, origin: Origin) -> Predictor | None:
    stored = stored_quantization(origin.name, **origin.hub_options)
    if stored.get("quant_method") in (METHOD, "gguf", "bigdl"):
        return None
    prefix = f"model.layers.{config.num_hidden_layers}."
    tensors = {
        name.removeprefix(prefix): tensor
        for name, tensor in read_checkpoint(origin.name, origin.hub_options).items()
        if name.startswith(prefix) and not _SHARED_WITH_THE_MODEL.match(name, len(prefix))
    }
    tensors = read_quantized(tensors, stored, origin.name) if stored and tensors else tensors
    if not tensors.keys() >= {*_JOINT, "shared_head.norm.weight"}:
        return None
    joint = {name: tensors.pop(name).float().clone() for name in _JOINT}
    state = {
        "norm.weight": tensors.pop("shared_head.norm.weight"),
        "embed_tokens.weight": torch.zeros(1, config.hidden_size),
    } | {f"layers.0.{name}": tensor for name, tensor in tensors.items()}
    config = copy.deepcopy(config)
    del config.quantization_config
    config.update({"num_hidden_layers": 1, "first_k_dense_replace": 0, "vocab_size": 1})
    config.pad_token_id = config.bos_token_id = config.eos_token_id = None
    for name in ("layer_types", "mlp_layer_types"):
        if getattr(config, name, None):
            setattr(config, name, getattr(config, name)[-1:])
    with requesting(Request(Origin(""), tensors=state)):
        block = MODEL_MAPPING[type(config)].from_pretrained(
            None, config=config, state_dict=state, quantization_config=LowBitConfig("nf4")
        )
    return Predictor(block, joint)


def _find(model: Any) -> Predictor | None:
    config, origin = model.config, getattr(model, "_lowbit_origin", None)
    kept = vars(model).setdefault("_lowbit_predictor", Transient())
    declared = getattr(config, "num_nextn_predict_layers", None)
    if kept.value is not None or not declared or not origin or not origin.has_any(("config.json",)):
        return kept.value  # type: ignore[no-any-return]
    if joint := find_file(origin.name, f"{_FOLDER}/{_JOINT_FILE}", origin.hub_options):
        subfolder = Path(origin.hub_options.get("subfolder", ""), _FOLDER).as_posix()
        with requesting(Request(Origin(""))):
            block = MODEL_MAPPING[type(config)].from_pretrained(
                origin.name, **origin.hub_options | {"subfolder": subfolder}
            )
        kept.value = Predictor(block, read_tensors([joint], "cpu"))
    else:
        kept.value = _convert(config, origin)
    return kept.value  # type: ignore[no-any-return]


def predictor_of(model: Any) -> Predictor:
    """Read from the model's checkpoint at first use."""
    if (predictor := _find(model)) is None:
        raise ValueError(
            "use_mtp needs a low-bit model from a safetensors checkpoint that has a multi-token-"
            "prediction layer, as GLM-4.5 and DeepSeek-V3 do. Use lookahead or a draft model."
        )
    return predictor


def save_predictor(model: Any, folder: Path) -> None:
    is_adapter = getattr(model, "_hf_peft_config_loaded", False)
    declared = getattr(model.config, "num_nextn_predict_layers", None)
    if not is_adapter and (predictor := _find(model)) is not None:
        predictor.block.save_pretrained(folder / _FOLDER)
        save_file(predictor.joint, folder / _FOLDER / _JOINT_FILE)
    elif not is_adapter and declared and model._lowbit_origin.is_lost:
        warnings.warn(
            "The model is saved without its multi-token-prediction layer: "
            f"{model._lowbit_origin.name} has been moved or replaced since it was loaded.",
            stacklevel=2,
        )
