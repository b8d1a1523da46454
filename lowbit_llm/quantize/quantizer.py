"""Our part in transformers' `from_pretrained`."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import closing, nullcontext
from functools import cache
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.quantizers import HfQuantizer

from ..checkpoints.files import read_tensors
from ..checkpoints.spill import Spill
from ..checkpoints.tables import TABLE_FILE_MARK, is_table_tensor, take_tables
from ..kernels.memory import cache_in_huge_pages, mark_paged
from ..nn.experts import install_packed_stack
from ..nn.layers import PACKABLE, install_packed
from ..nn.mapped_table import install_table, mapped_tables, table_modules
from ..nn.sources import Source
from ..nn.stacks import stack_names, stack_shape
from ..private_names import forget_weight_conversions, on_loading_report
from .completeness import absent_tensors, unused_error, unused_tensors
from .conversion import convert_model
from .lazy_experts import keep_experts_apart
from .memory_check import (
    plan_conversion,
    require_memory,
    stays_in_memory,
    stored_expert_bytes,
    warn_of_paging,
)
from .request import current_request
from .rounding import require_finite
from .selection import select_weights
from .texts import Document


def _was_loaded(parameter: torch.Tensor) -> bool:
    return getattr(parameter, "_is_hf_initialized", False)


def _from_layer_on(name: str) -> str:
    """What comes before may differ in a checkpoint, as when that is a multimodal model's."""
    return name[name.rindex("layers.") :]


class LowBitQuantizer(HfQuantizer):
    """Lets transformers map the checkpoint, float or packed, and does the rest afterwards.

    Its per-tensor hook is of no use here: that runs before the model can be calibrated.
    """

    is_trainable = True
    source_dtype = torch.float32
    converted_here = False
    device_map: Any = None
    pages_experts = False
    spill: Spill | None = None

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def update_device_map(self, device_map: Any) -> None:
        """Everything is loaded on the CPU, and placed when it is packed."""
        self.device_map = device_map

    def update_dtype(self, dtype: torch.dtype | None) -> torch.dtype:
        self.source_dtype = dtype or torch.float32
        return torch.float32

    def param_needs_quantization(self, model: nn.Module, param_name: str, **kwargs: Any) -> bool:
        """In a packed checkpoint this only waives transformers' shape check, for ours."""
        owner, _, attribute = param_name.rpartition(".")
        module = model.get_submodule(owner)
        packable = attribute in (
            ("weight",) if isinstance(module, PACKABLE) else stack_names(module)
        )
        return bool(self.pre_quantized) and packable

    def update_weight_conversions(self, conversions: list[Any], *args: Any, **kwargs: Any) -> Any:
        if not self.pre_quantized:
            return list(map(keep_experts_apart, conversions))
        # One that keeps a tensor's name, such as a transposition, was applied before the save.
        return [each for each in conversions if each.source_patterns != each.target_patterns]

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **kwargs: Any
    ) -> None:
        files = checkpoint_files or []
        request = current_request.get()
        ours = None if request is None else request.tensors
        self.source_name = os.path.dirname(files[0]) if files else model.name_or_path
        self.source_name = self.source_name if request is None or files else request.origin.name
        # A state dict is its caller's, unless one of our readers made it.
        self.owns_sources = bool(files or ours)
        # With a device map, what does not fit may stay in its file.
        may_stay_on_disk = self.device_map not in (None, {"": torch.device("cpu")})
        may_stay_on_disk |= request is not None and request.reads_a_share
        stored_by_name = ours or read_tensors(files, "meta")
        values = cache(lambda: ours or read_tensors(files, "cpu"))
        if self.owns_sources and table_modules(model):
            self._map_tables(model, values())
            stored_by_name = {n: t for n, t in stored_by_name.items() if not is_table_tensor(n, t)}
        stored = stored_by_name.values()
        if self.owns_sources or self.pre_quantized:
            self._check_report(model, values, request is None or request.may_cut_layers)
        if self.pre_quantized:
            self._check_shapes(model, stored_by_name)
            self._plan_reading(model, stored_by_name, files, may_stay_on_disk)
            self.packed_names = {n for n, t in stored_by_name.items() if t.dtype == torch.int8}
            self._keep_initializers_away(model)
            self.stack_shapes = {
                (module, name): stack_shape(module, name)
                for module in model.modules()
                for name in stack_names(module)
            }
            self.shapes = {
                name: p.shape for name, p in model.named_parameters(remove_duplicate=False)
            }
            return
        weights = select_weights(model, self.quantization_config)
        folder = None if request is None else request.placement.offload_folder
        self.spill = plan_conversion(
            self.source_name, model, weights, stored, folder, self.device_map is not None
        )
        self._check_shapes(model, stored_by_name)
        # A parameter that already has its checkpoint's dtype is loaded as a view of the file.
        sizes: Counter[torch.dtype] = Counter()
        for tensor in stored:
            sizes[tensor.dtype] += tensor.numel() * (
                tensor.is_floating_point() and not isinstance(tensor, Source)
            )
        dtype = sizes.most_common(1)[0][0] if sizes.total() else self.source_dtype
        for weight in weights:
            for module in weight.modules:
                parameter: Any = module._parameters[weight.attribute]
                parameter.data = parameter.data.to(dtype)

    def finish_loading(
        self, model: Any, tokenizer: Any, documents: dict[str, Document] | None
    ) -> None:
        # A saved checkpoint has the model's own tensor names, whatever layout it came from.
        forget_weight_conversions(model)
        fresh = {name for name, parameter in model.named_parameters() if not _was_loaded(parameter)}
        if self.pre_quantized:
            self._install_packed(model)
            require_finite(model)
        else:
            config, self.converted_here = self.quantization_config, True
            spill, self.spill = self.spill, None
            with nullcontext() if spill is None else closing(spill):
                convert_model(
                    model, config, tokenizer, documents, self.owns_sources, frozenset(fresh), spill
                )
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in fresh and parameter.is_floating_point())

    def _plan_reading(
        self, model: Any, stored: dict[str, torch.Tensor], files: list[str], may_stay_on_disk: bool
    ) -> None:
        """A save is read into memory now, unless it is a mixture that does not fit."""
        size = sum(tensor.nbytes for tensor in stored.values())
        experts = stored_expert_bytes(model, stored) if files else 0
        self.pages_experts = experts > 0 and not stays_in_memory(size)
        if may_stay_on_disk:
            return
        require_memory(self.source_name, size - experts if self.pages_experts else size)
        if self.pages_experts:
            warn_of_paging(self.source_name, size)
            return
        for file in files:
            if TABLE_FILE_MARK not in os.path.basename(file):
                cache_in_huge_pages(file, is_cached=False)

    def _map_tables(self, model: Any, stored: dict[str, torch.Tensor]) -> None:
        """transformers then finds no parameter for their shards, and leaves them unread."""
        rest = dict(stored)
        tables = take_tables(rest, {}, self.source_name)
        for name, module in table_modules(model).items():
            ending = f"{_from_layer_on(name)}.weight"
            table: Any = next((t for n, t in tables.items() if n.endswith(ending)), None)
            try:
                if table is not None:
                    install_table(module, table.details[0])
                elif not any(key.endswith(ending) for key in rest):
                    raise ValueError("it is missing")
            except ValueError as error:
                raise self._mismatch(name, str(error)) from None

    def _keep_initializers_away(self, model: Any) -> None:
        """Some models clear a row of a loaded embedding, which here would clear packed bytes."""
        body = set(model.base_model.modules())
        for name, module in model.named_modules():
            is_stored = f"{name}.weight" in self.packed_names or (
                module in body and "pooler" not in name
            )
            # But only the initializer fills a buffer that is not saved, such as Gemma's scale.
            if isinstance(module, PACKABLE) and is_stored and not list(module.buffers()):
                module._is_hf_initialized = True  # type: ignore[assignment]

    def _check_shapes(self, model: Any, stored: dict[str, torch.Tensor]) -> None:
        """Of the body's float tensors: a head may differ, with `ignore_mismatched_sizes`."""
        prefix = "" if model.base_model is model else model.base_model_prefix
        # Qwen3-VL's experts were released transposed, and transformers turns them as it loads.
        conversions = get_checkpoint_conversion_mapping(model.config.model_type) or ()
        steps = (step for each in conversions for step in getattr(each, "operations", ()))
        turns_stacks = any(getattr(step, "check_dims", False) for step in steps)
        for name, parameter in model.base_model.named_parameters(prefix):
            if (tensor := stored.get(name)) is None or not tensor.is_floating_point():
                continue
            is_turned = turns_stacks and parameter.dim() == 3 and tensor.shape == parameter.mT.shape
            if tensor.shape != parameter.shape and not is_turned:
                raise self._wrong_shape(name, tensor.shape, parameter.shape)

    def _check_report(
        self, model: Any, stored: Callable[[], dict[str, torch.Tensor]], may_cut_layers: bool
    ) -> None:
        def check(report: Any) -> None:
            if mapped := [f"{_from_layer_on(name)}." for name in mapped_tables(model)]:
                keys = report.unexpected_keys
                keys -= {key for key in keys if any(part in key for part in mapped)}
            if unused := unused_tensors(model, report.unexpected_keys, stored, may_cut_layers):
                raise unused_error(unused, model, self.source_name)
            if absent := absent_tensors(model, report.missing_keys):
                raise self._mismatch(min(absent), "it is missing")

        on_loading_report(model, check)

    def _install_packed(self, model: nn.Module) -> None:
        for name, parameter in list(model.named_parameters(remove_duplicate=False)):
            if parameter.dtype == torch.int8 and self.param_needs_quantization(model, name):
                owner, _, attribute = name.rpartition(".")
                module = model.get_submodule(owner)
                try:
                    if shape := self.stack_shapes.get((module, attribute)):
                        if self.pages_experts:
                            mark_paged(parameter)
                        install_packed_stack(module, attribute, parameter, shape)
                    else:
                        install_packed(module, parameter)
                except ValueError as error:
                    raise self._mismatch(name, str(error)) from None
            elif parameter.shape != self.shapes[name]:
                raise self._wrong_shape(name, parameter.shape, self.shapes[name])
            elif parameter.data_ptr() % 64:
                # torch's float multiplies round otherwise on memory that is not aligned.
                parameter.data = parameter.data.clone()
        del self.shapes, self.stack_shapes

    def _wrong_shape(self, name: str, found: torch.Size, needed: torch.Size) -> ValueError:
        return self._mismatch(name, f"it has shape {tuple(found)} where {tuple(needed)} is needed")

    def _mismatch(self, name: str, problem: str) -> ValueError:
        return ValueError(
            f"Cannot load {name} from {self.source_name}: {problem}. If the files are damaged or "
            "belong to different models, download the original model or convert it again."
        )
