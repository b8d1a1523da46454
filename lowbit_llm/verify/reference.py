"""Stock float32 models that hold one weight in float at a time, so that large ones fit."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.cache_utils import DynamicCache

from ..checkpoints.classes import LANGUAGE_MODELS, use_known_config
from ..checkpoints.files import read_checkpoint
from ..checkpoints.tables import take_tables
from ..formats import PackedWeight, reference
from ..generation.runtime import runtime_of
from ..kernels import matrix as kernels
from ..kernels.memory import evict, is_file_backed
from ..kernels.pages import CacheFormat
from ..models.patch import unfuse
from ..nn.extend import extend
from ..nn.layers import PACKABLE, LowBitEmbedding
from ..nn.mapped_table import adopt_tables
from ..nn.packed_module import PackedModule
from ..nn.stacks import PackedStacks, has_common_form
from ..state.layout import KV

_SLAB_ELEMENTS, _LARGE_ELEMENTS = 1 << 24, 1 << 19


def _slabs(rows: int, columns: int) -> tuple[torch.Tensor, ...]:
    return torch.arange(rows).split(max(1, _SLAB_ELEMENTS // columns))


class _DecodesToMultiply(nn.Module):
    """For a packed projection: torch's float multiply instead of our kernel."""

    _lowbit_rounds_input = False

    def multiply(self, inputs: torch.Tensor) -> torch.Tensor:
        weight: PackedWeight = self.parsed()  # type: ignore[operator]
        if self._lowbit_rounds_input:
            inputs = reference.as_rounded(weight, inputs)
        slabs = _slabs(weight.rows, weight.columns)
        outputs = [F.linear(inputs, kernels.decode_rows(weight.to_struct(), s)) for s in slabs]
        output, bias = torch.cat(outputs, dim=-1), self._parameters.get("bias")
        return output if bias is None else output + bias


class _DecodesExperts(nn.Module):
    _lowbit_rounds_input = False

    def multiply(self: Any, name: str, expert: int, inputs: torch.Tensor) -> torch.Tensor:
        if self._lowbit_rounds_input:
            inputs = reference.as_rounded(self.packed_weights()[name], inputs)
        return F.linear(inputs, self.expert_values(name, expert))

    def describe(self, per_token: int) -> Any:
        raise ValueError("the reference does not use the native kernel")


def unfused_twin(model: Any) -> Any:
    """Shares the model's weights, and runs transformers' own forwards and cache."""
    twin = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    unfuse(twin)
    runtime_of(twin).cache_format = None
    return twin


def dequantized_twin(model: Any) -> Any:
    """What `dequantize` gives, but sharing the packed weights and decoding them as it goes."""
    twin = unfused_twin(model)
    for name, module in list(twin.named_modules()):
        if isinstance(module, PackedModule) and not isinstance(module, LowBitEmbedding):
            extend(module, _DecodesToMultiply)
        elif isinstance(module, PackedStacks):
            extend(module, _DecodesExperts)
        elif type(module).__name__.endswith("RotaryEmbedding") and hasattr(module, "config"):
            # Built anew, so that a stale or rounded table is not taken for the truth.
            twin.set_submodule(name, type(module)(module.config))
    return twin.eval()


def round_inputs(twin: nn.Module, rounds: bool) -> None:
    """Makes a twin round activations as the kernels do, which shows the noise to expect."""
    for module in twin.modules():
        if isinstance(module, _DecodesToMultiply | _DecodesExperts):
            module._lowbit_rounds_input = rounds


class RoundingCache(DynamicCache):
    """Rounds keys and values as our pages do."""

    format: CacheFormat = "float16"

    def _round(self, states: torch.Tensor, field: int) -> torch.Tensor:
        return KV(1, states.shape[-1], 0).page_shape(1, self.format).as_stored(states, field)

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().update(self._round(keys, 0), self._round(values, 1), *args, **kwargs)


class _WidensWhileRunning(nn.Module):
    """For a module whose large parameters stay in their file, in the checkpoint's dtype."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        stored = {p: p.data for p in self.parameters(recurse=False) if p.is_floating_point()}
        for parameter, data in stored.items():
            parameter.data = data.float()
        try:
            return super().__call__(*args, **kwargs)
        finally:
            for parameter, data in stored.items():
                parameter.data = data
                if is_file_backed(data):
                    evict(data)


class AutoModelForCausalLM(transformers.AutoModelForCausalLM):
    """Remote code is found by this name."""

    _model_mapping = LANGUAGE_MODELS


def _load_with_mapped_tables(source: str, config: Any, options: dict[str, Any]) -> Any:
    """transformers would join their shards in memory."""
    tensors = read_checkpoint(source, options)
    tables = take_tables(tensors, {}, source)
    model = LANGUAGE_MODELS[type(config)].from_pretrained(
        None, config=config.get_text_config(), state_dict=tensors | tables, dtype="auto"
    )
    adopt_tables(model)
    return model


def load_original(source: str, **options: Any) -> Any:
    """A float checkpoint that computes in float32, with its size as `stored_bytes`."""
    use_known_config(source, options)
    config = options.get("config") or transformers.AutoConfig.from_pretrained(source, **options)
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{source} is quantized. The original must be a float checkpoint.")
    if getattr(config.get_text_config(), "ple_layer_ids", None):
        model = _load_with_mapped_tables(source, config, options)
    else:
        model = AutoModelForCausalLM.from_pretrained(source, dtype="auto", **options)
    model.stored_bytes = sum(parameter.nbytes for parameter in model.parameters())
    for module in model.modules():
        # Small ones are widened now: some models cast an input to their dtype.
        is_large = any(each.numel() >= _LARGE_ELEMENTS for each in module.parameters(recurse=False))
        if is_large and (isinstance(module, PACKABLE) or has_common_form(module)):
            extend(module, _WidensWhileRunning)
            continue
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            tensor.data = tensor.data.float() if tensor.is_floating_point() else tensor.data
    model.config.dtype = torch.float32
    return model.requires_grad_(False)
