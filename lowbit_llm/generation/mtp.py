"""The multi-token-prediction layer of GLM-4.5, DeepSeek-V3, Qwen3.5 and Qwen3-Next.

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
from ..checkpoints.mtp_tensors import FINAL_NORM, JOINT, QWEN_TYPES, read_mtp_tensors
from ..checkpoints.origin import Origin, find_file
from ..devices import operations
from ..formats import FORMATS, PackedWeight
from ..formats.rounded import repack
from ..nn.sources import RoundedSource
from ..private_names import has_loaded_adapter
from ..quantize.config import LowBitConfig
from ..quantize.request import Request, requesting
from ..quantize.rounding import choose_input_scale, pack
from .runtime import LanguageModel, origin_of, runtime_of

_JOINT_FILE = f"{MTP_FOLDER}/joint.safetensors"


@dataclass
class MtpLayer:
    block: Any  # its final norm gives what the model's own head takes
    norms: list[torch.Tensor]  # for the embeddings, and for the hidden states
    projection: PackedWeight

    def join(self, embeddings: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        """The block's input, from tokens and the model's hidden states at the tokens before.

        The hidden states are those that the head takes, after the final norm.
        """
        normalized = [
            F.rms_norm(rows, norm.shape, norm, self.block.config.rms_norm_eps)
            for rows, norm in zip((embeddings, hidden), self.norms, strict=True)
        ]
        return operations.linear(self.projection, torch.cat(normalized, -1))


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
    try:
        *norms, matrix = (joint[name] for name in JOINT)
        projection = _packed(matrix)
        shapes = [*(norm.shape for norm in norms), (projection.rows, projection.columns)]
        if shapes != [(size,), (size,), (size, 2 * size)]:
            raise ValueError(f"its input tensors do not fit a hidden size of {size}")
    except (KeyError, ValueError) as error:
        raise ValueError(
            f"The multi-token-prediction layer of {source} is damaged ({error}). "
            "Download or save the model again."
        ) from None
    return MtpLayer(block, [norm.float().clone() for norm in norms], projection)


def _block_config(config: Any) -> Any:
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    config.update({"num_hidden_layers": 1, "vocab_size": 1})
    config.pad_token_id = config.bos_token_id = config.eos_token_id = None
    for name in ("layer_types", "mlp_layer_types"):
        if getattr(config, name, None):
            setattr(config, name, getattr(config, name)[-1:])
    if config.model_type in QWEN_TYPES:
        config.layer_types = ["full_attention"]
    # The layer has experts, even if the model's first layers have none.
    sparse = {"first_k_dense_replace": 0, "mlp_only_layers": [], "decoder_sparse_step": 1}
    config.update({name: value for name, value in sparse.items() if hasattr(config, name)})
    return config


def _convert(config: Any, origin: Origin) -> MtpLayer | None:
    if (tensors := read_mtp_tensors(config, origin)) is None:
        return None
    joint = {name: tensors.pop(name) for name in JOINT}
    state = {
        "norm.weight": tensors.pop(FINAL_NORM),
        "embed_tokens.weight": torch.zeros(1, config.hidden_size),
    } | {f"layers.0.{name}": tensor for name, tensor in tensors.items()}
    in_float = ["shared_expert_gate"] if "mlp.shared_expert_gate.weight" in tensors else None
    # No format here is a rotated one, which would call for calibration.
    formats = LowBitConfig("nf4", in_float, {"embed_tokens": "nf4"})
    with requesting(Request(Origin(""), tensors=state)):
        block = MODEL_MAPPING[type(config)].from_pretrained(
            None, config=_block_config(config), state_dict=state, quantization_config=formats
        )
    return _assemble(block, joint, origin.name)


def _open_saved(config: Any, origin: Origin) -> MtpLayer:
    joint = find_file(origin.name, _JOINT_FILE, origin.hub_options)
    assert joint is not None
    subfolder = Path(origin.hub_options.get("subfolder", ""), MTP_FOLDER).as_posix()
    with requesting(Request(Origin(""))):
        block = MODEL_MAPPING[type(config)].from_pretrained(
            origin.name, **origin.hub_options | {"subfolder": subfolder}
        )
    return _assemble(block, read_tensors([joint], "cpu"), origin.name)


def _is_declared(config: Any) -> bool:
    names = "num_nextn_predict_layers", "mtp_num_hidden_layers"
    return any(getattr(config, name, None) for name in names)


def _find(model: LanguageModel) -> MtpLayer | None:
    config, runtime = model.config.get_text_config(), runtime_of(model)
    origin, kept = runtime.origin, runtime.mtp_layer
    if kept.value is None and origin and (_is_declared(config) or config.model_type in QWEN_TYPES):
        is_saved = not origin.gguf_path and origin.has_any((_JOINT_FILE,))
        kept.value = (_open_saved if is_saved else _convert)(config, origin)
    return kept.value  # type: ignore[no-any-return]


def mtp_layer_of(model: LanguageModel) -> MtpLayer:
    """Read from the model's checkpoint at first use."""
    if (mtp_layer := _find(model)) is None:
        raise ValueError(
            "use_mtp needs a low-bit model from a checkpoint that has a multi-token-prediction "
            "layer: safetensors of GLM-4.5, DeepSeek-V3, Qwen3.5 or Qwen3-Next, or a GGUF file of "
            "the last two. Use lookahead or a draft model."
        )
    return mtp_layer


def save_mtp_layer(model: LanguageModel, folder: Path) -> None:
    if has_loaded_adapter(model):
        return
    if (mtp_layer := _find(model)) is not None:
        mtp_layer.block.save_pretrained(folder / MTP_FOLDER)
        joint = zip(JOINT, (*mtp_layer.norms, mtp_layer.projection.data), strict=True)
        save_file(dict(joint), folder / _JOINT_FILE)
    elif _is_declared(model.config.get_text_config()) and origin_of(model).is_lost:
        warnings.warn(
            "The model is saved without its multi-token-prediction layer: "
            f"{origin_of(model).name} has been moved or replaced since it was loaded.",
            stacklevel=2,
        )
