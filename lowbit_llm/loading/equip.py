"""What a transformers model gains, as an instance, when it is loaded or converted here."""

import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.quantizers import register_quantizer

from ..chat.methods import ChatMethods
from ..checkpoints.folder import misread_files
from ..checkpoints.origin import Origin
from ..checkpoints.plain_module import save_module
from ..devices.probe import backend_of
from ..generation.generate import FastGeneration
from ..generation.runtime import CacheFormat, runtime_of
from ..models.patch import find_decoders, fuse, is_assistant, keep_soft_caps, unfuse
from ..nn.cache_argument import TakesOldCacheName
from ..nn.extend import extend
from ..nn.packed_module import HoldsPacked, PackedModule, is_low_bit
from ..private_names import warn_of_renamed_methods
from ..quantize.config import METHOD
from ..quantize.dequantize import unpack_in_place
from ..quantize.quantizer import LowBitQuantizer
from ..quantize.request import Request, current_request
from ..ranks.model import split_model
from ..ranks.program import Ranks
from .explain import explain_layers
from .placement import check_devices, place, prepare_move
from .pretrained import SavesLowBit

Optimize = bool | Literal["require"]


def probe_devices(model: nn.Module) -> None:
    """Finds each weight's back end now, so that no request is the first to try it."""
    for module in model.modules():
        if isinstance(module, HoldsPacked) and not next(module.parameters()).is_meta:
            for weight in module.packed_weights().values():
                backend_of(weight, require=runtime_of(model).requires_backend)


class LowBitModel(nn.Module):
    """For any module with packed weights."""

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        def keeping_dtype(tensor: torch.Tensor) -> torch.Tensor:
            result = fn(tensor)
            if result.dtype == tensor.dtype:
                return result
            warnings.warn(
                f"A low-bit model computes in float32 on a CPU, so it is not cast to "
                f"{result.dtype}. Keep its inputs in float32 too.",
                stacklevel=1,
            )
            return tensor.to(result.device)

        if recurse:
            prepare_move(self, fn)
        super()._apply(keeping_dtype, recurse)
        probe_devices(self)
        return self

    def save_low_bit(self, save_directory: str | os.PathLike[str]) -> None:
        """`lowbit_llm.optimize.load_low_bit` puts it back into a module of the same structure."""
        save_module(self, Path(save_directory))

    # transformers refuses these two on quantized models.
    half = nn.Module.half
    float = nn.Module.float


def put_floats_first(module: nn.Module) -> bool:
    """Libraries such as sentence-transformers take a model's dtype from its first parameter."""
    tables: list[dict[str, Any]] = [module._parameters, module._modules]
    for table in tables:
        for name, member in list(table.items()):
            if isinstance(member, nn.Parameter):
                found = member.is_floating_point()
            else:
                found = member is not None and put_floats_first(member)
            if found and not isinstance(module, nn.Sequential | nn.ModuleList):
                table.update({key: table.pop(key) for key in list(table) if key != name})
            if found:
                return True
    return False


def check_options(optimize: Optimize, kv_cache: CacheFormat | None) -> None:
    if not isinstance(optimize, bool) and optimize != "require":
        raise ValueError(f'optimize_model must be True, False or "require", not {optimize!r}.')
    if kv_cache not in (None, *get_args(CacheFormat)):
        raise ValueError(f'kv_cache must be "float16", "int8" or "int4", not {kv_cache!r}.')
    if kv_cache is not None and not optimize:
        raise ValueError("kv_cache needs a low-bit model with optimize_model=True.")


def equip(
    model: Any, origin: Origin | None, optimize: Optimize, kv_cache: CacheFormat | None
) -> None:
    """Finishes a model. `origin` is None if its weights are in float."""
    runtime = runtime_of(model)
    unfuse(model)
    warn_of_renamed_methods()
    if origin is not None:
        extend(model, LowBitModel)
        keep_soft_caps(model)
        if isinstance(model, PreTrainedModel):
            extend(model, SavesLowBit)
            if isinstance(head := model.get_output_embeddings(), PackedModule):
                vars(head)["_lowbit_is_head"] = True
            if not isinstance(model, GenerationMixin):
                put_floats_first(model)
    model._lowbit_runtime = replace(
        runtime,
        origin=origin,
        cache_format=(kv_cache or "float16") if optimize and origin else None,
        requires_backend=optimize == "require",
    )
    if isinstance(model, PreTrainedModel):
        extend(model, TakesOldCacheName)
    if isinstance(model, GenerationMixin):
        extend(model, FastGeneration)
        extend(model, ChatMethods, override=False)
    if optimize and origin is not None:
        fuse(model, kv_cache or "float16", strict=optimize == "require")
    if isinstance(runtime.ranks, Ranks):
        split_model(model, runtime.ranks)
    probe_devices(model)


def report_unfused(model: Any, optimize: Optimize) -> None:
    """Once, when a load ends."""
    if not optimize or is_assistant(model) or any(each.is_meta for each in model.parameters()):
        return
    layers = explain_layers(model)
    unfused = [layer for layer in layers if not layer.fused]
    if unfused and optimize == "require":
        raise ValueError(
            f'optimize_model="require", but {unfused[0].name} cannot be fused: '
            f"{unfused[0].reason}. With optimize_model=True it runs its own forward."
        )
    if unfused and isinstance(model, GenerationMixin) and is_low_bit(model):
        warnings.warn(
            f"{len(unfused)} of {len(layers)} layers are not fused ({unfused[0].name}: "
            f"{unfused[0].reason}), so this model decodes more slowly, does not batch or draft by "
            "default, and its results can depend on how a prompt is cut into chunks.",
            stacklevel=3,
        )
        for _, decoder, _ in find_decoders(model):
            decoder._lowbit_fusion.known_reasons = frozenset(layer.reason for layer in unfused)


@register_quantizer(METHOD)
class Quantizer(LowBitQuantizer):
    def update_device_map(self, device_map: Any) -> None:
        super().update_device_map(device_map)
        if (request := current_request.get()) is not None:
            check_devices(replace(request.placement, device_map=device_map))

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        request = current_request.get() or Request(Origin(model.name_or_path))
        origin, documents = request.origin, request.calibration
        # Our Auto classes refuse such a folder. This is for hub names, and for transformers' own.
        folder = origin.local_folder()
        for problem in misread_files(folder) if folder else ():
            warnings.warn(problem, stacklevel=2)
        tokenizer = (
            None
            if self.pre_quantized or not self.quantization_config.format
            else find_tokenizer(origin)
        )
        self.finish_loading(model, tokenizer, documents)
        place(model, replace(request.placement, device_map=self.device_map))
        equip(model, origin, optimize=True, kv_cache=None)

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        unpack_in_place(model)
        return model.to(dtype)


def find_tokenizer(origin: Origin) -> Any:
    try:
        return origin.tokenizer
    except (OSError, ValueError, ImportError) as error:
        warnings.warn(f"The tokenizer of {origin.name} did not load: {error}", stacklevel=2)
        return None
