"""A stock transformers folder with a model's weights in float."""

import copy
import shutil
import warnings
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from ..checkpoints.folder import VOCABULARY_FILES, files_in
from ..checkpoints.mtp_tensors import declares_mtp, disclaim_mtp
from ..checkpoints.origin import Origin
from ..checkpoints.save import save_preprocessors
from ..checkpoints.spill import Spill
from ..checkpoints.structure import untie_if_apart
from ..nn.extend import stock_class
from ..nn.mapped_table import mapped_tables
from ..nn.packed_module import HoldsPacked

_SHARD_SIZE = "2GB"


def _float_state(model: Any, dtype: torch.dtype, spill: Spill) -> dict[str, torch.Tensor]:
    """Unpacked weights wait on the disk, so that memory holds one of them at a time."""
    state, made = model.state_dict(keep_vars=True), dict[int, torch.Tensor]()
    for name, stored in state.items():
        owner, _, attribute = name.rpartition(".")
        module = model.get_submodule(owner)
        if id(stored) in made:
            continue  # tied weights stay one tensor
        if isinstance(module, HoldsPacked) and attribute in module.packed_weights():
            values = module.unpacked(attribute).to("cpu", dtype).contiguous()
            made[id(stored)] = spill.keep(values.view(torch.int8)).view(dtype)
        else:
            # Norms, biases and decays are small, and some need float32.
            is_matrix = stored.is_floating_point() and stored.dim() > 1
            made[id(stored)] = stored.detach().to("cpu", dtype if is_matrix else stored.dtype)
    tables = {f"{name}.weight": model.get_submodule(name).weight for name in mapped_tables(model)}
    return {name: made[id(stored)] for name, stored in state.items()} | {
        name: table.materialize().to(dtype) for name, table in tables.items()
    }


def write_float_folder(model: Any, origin: Origin, folder: Path, dtype: torch.dtype) -> None:
    """`model` has no adapter. `folder` exists, and is empty."""
    untie_if_apart(model)
    config = copy.deepcopy(model.config)
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    if declares_mtp(config.get_text_config()):
        warnings.warn("The layer that drafts tokens (MTP) is not exported.", stacklevel=3)
        disclaim_mtp(config.get_text_config())
    with torch.device("meta"):
        stock = stock_class(model)(config).to(dtype)
    if model.can_generate():
        stock.generation_config = model.generation_config
    with closing(Spill(folder)) as spill:
        stock.load_state_dict(_float_state(model, dtype, spill), assign=True)
        stock.tie_weights()
        stock.save_pretrained(folder, max_shard_size=_SHARD_SIZE)
    save_preprocessors(origin, folder)
    # transformers no longer writes some that other programs read, such as tokenizer.model.
    if origin.given_tokenizer is None and origin.has_any(("tokenizer.model",)):
        source = origin.local_folder()
        for name in files_in(source, VOCABULARY_FILES) if source else ():
            if source and not (folder / name).exists():
                shutil.copyfile(source / name, folder / name)
