"""GGUF tensors under transformers' names, with llama.cpp's rearrangements undone."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from gguf import GGMLQuantizationType, ReaderTensor

from ...nn.sources import (
    ComputedSource,
    ExpertsSource,
    Source,
    interleave_halves,
    rows_of,
    stacked_rows,
)
from ..leftovers import UnsupportedError
from ..mtp_tensors import JOINT, QWEN_TYPES
from .blocks import matrix_of
from .container import GGUFFile
from .delta_net import take_delta_net
from .metadata import Metadata
from .rope import TABLES

_TOP = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q", "k", "v", "qkv", "q_a", "q_b", "kv_b")},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    **{f"attn_{x}_a_norm": f"self_attn.{x}_a_layernorm" for x in ("q", "kv")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_output": "self_attn.o_proj",
    "attn_sinks.weight": "self_attn.sinks",
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
    **{f"ffn_{x}_shexp": f"mlp.shared_experts.{x}_proj" for x in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
}
_GEMMA = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_MERGED_MLP = {"ffn_up": "mlp.gate_up_proj"}
_QWEN = {
    **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "nextn.shared_head_norm": "shared_head.norm",
}
_LAYER_BY_MODEL_TYPE = {
    **dict.fromkeys(QWEN_TYPES, _QWEN),
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "phi3": _MERGED_MLP,
    "glm": _MERGED_MLP,
    "glm4": _MERGED_MLP
    | {"post_attention_norm": "post_self_attn_layernorm", "post_ffw_norm": "post_mlp_layernorm"},
    "gpt_oss": {"ffn_gate_inp": "mlp.router"},
}
# Rotary frequencies that the config gives, and scales for rounding activations.
_HARMLESS = ("attn_rot_embd", "attn_rot_embd.weight", ".input_scale")
_SHARED_WITH_THE_MODEL = ("nextn.embed_tokens.weight", "nextn.shared_head_head.weight")

Tensors = dict[str, Any]  # a stack of experts is a list of matrices


def _load(tensor: ReaderTensor) -> Any:
    data = torch.from_numpy(tensor.data)
    if tensor.tensor_type == GGMLQuantizationType.BF16:
        data = data.view(torch.bfloat16)
    if data.dtype not in (torch.uint8, torch.float32, torch.float16, torch.bfloat16):
        raise UnsupportedError(f"its tensor {tensor.name} has GGUF type {tensor.tensor_type.name}")
    if data.dim() > 3:
        raise UnsupportedError(f"its tensor {tensor.name} has {data.dim()} dimensions")
    if data.dim() == 1:
        is_float = data.is_floating_point()
        return data if is_float else matrix_of(data[None], tensor.tensor_type, tensor.name)[0]
    matrices = [
        each if each.is_floating_point() else matrix_of(each, tensor.tensor_type, tensor.name)
        for each in (data if data.dim() == 3 else [data])
    ]
    return matrices if data.dim() == 3 else matrices[0]


def _latent_up_projection(keys: list[torch.Tensor], values: list[torch.Tensor]) -> torch.Tensor:
    """The file has it split by head, with the keys' half transposed."""

    def join() -> torch.Tensor:
        return torch.cat(
            [part.float() for k, v in zip(keys, values, strict=True) for part in (k.T, v)]
        )

    if not isinstance(keys[0], Source) and not isinstance(values[0], Source):
        return join()
    shape = len(keys) * (keys[0].shape[1] + len(values[0])), values[0].shape[1]
    return ComputedSource.of(shape, join, "transposed blocks", "sym_int8")


def _head_order(get: Metadata, config: Any) -> torch.Tensor | None:
    """The file's row for each row of a query or key head, if the converter has moved them."""
    rows = torch.arange(config.head_dim)
    if get.architecture in ("llama", "smollm3"):
        return rows.view(-1, 2).T.flatten()  # it has put the rotary pairs next to each other
    sections = get.by_layer("rope.dimension_sections", [0])
    if get.architecture == "glm4" and min(sections[:2]) > 0:
        # For GLM's vision models it has done the opposite.
        rotary = get("rope.dimension_count")
        return torch.cat((rows[:rotary].view(2, -1).T.flatten(), rows[rotary:]))
    return None


def _regroup_layer(
    own: Tensors, config: Any, head_order: torch.Tensor | None
) -> dict[str, torch.Tensor]:
    """Takes from `own` the tensors that transformers groups differently, under their new names."""
    found: dict[str, torch.Tensor] = {}
    if "ffn_gate_up_exps.weight" in own and "ffn_up_exps.weight" not in own:
        merged = own.pop("ffn_gate_up_exps.weight")
        for x, rows in zip(("gate", "up"), torch.arange(len(merged[0])).chunk(2), strict=True):
            own[f"ffn_{x}_exps.weight"] = [rows_of(each, rows) for each in merged]
    if "ffn_down_exps.weight" in own:
        oss = config.model_type == "gpt_oss"
        gate, up, down = (own.pop(f"ffn_{x}_exps.weight") for x in ("gate", "up", "down"))
        found["mlp.experts.gate_up_proj"] = ExpertsSource.of(
            list(zip(gate, up, strict=True)), oss, oss
        )
        found["mlp.experts.down_proj"] = ExpertsSource.of([[each] for each in down], oss)
        if oss:
            gate, up, down = (own.pop(f"ffn_{x}_exps.bias") for x in ("gate", "up", "down"))
            found["mlp.experts.gate_up_proj_bias"] = interleave_halves(torch.cat((gate, up), 1), 1)
            found["mlp.experts.down_proj_bias"] = down
    if "attn_k_b.weight" in own:
        own["attn_kv_b.weight"] = _latent_up_projection(
            own.pop("attn_k_b.weight"), own.pop("attn_v_b.weight")
        )
    if "ffn_gate.weight" in own and "ffn_up" in _LAYER_BY_MODEL_TYPE.get(config.model_type, ()):
        own["ffn_up.weight"] = stacked_rows([own.pop("ffn_gate.weight"), own["ffn_up.weight"]])
    for kind in ("weight", "bias"):
        if f"attn_qkv.{kind}" in own and config.model_type != "phi3":
            if twice := own.keys() & {f"attn_{x}.{kind}" for x in "qkv"}:
                raise UnsupportedError(f"it has both attn_qkv.{kind} and {min(twice)}")
            merged, size = own.pop(f"attn_qkv.{kind}"), config.num_key_value_heads * config.head_dim
            parts = torch.arange(len(merged)).split([len(merged) - 2 * size, size, size])
            own |= {
                f"attn_{x}.{kind}": rows_of(merged, rows)
                for x, rows in zip("qkv", parts, strict=True)
            }
        for name in (f"attn_q.{kind}", f"attn_k.{kind}"):
            if name in own and head_order is not None:
                rows = torch.arange(len(own[name])).view(-1, config.head_dim)
                own[name] = rows_of(own[name], rows[:, head_order].flatten())
    return found


def _renamed(tensors: Tensors, table: dict[str, str], prefix: str = "") -> Tensors:
    """`prefix` is what the file has before these names."""
    old_names: dict[str, str] = {}
    for name in tensors:
        module, _, kind = name.rpartition(".")
        if name not in table and (module not in table or kind not in ("weight", "bias")):
            raise UnsupportedError(f"its tensor {prefix}{name:.200} has no known place")
        other = old_names.setdefault(table.get(name) or f"{table[module]}.{kind}", name)
        if other != name:
            raise UnsupportedError(f"it has both {prefix}{other} and {prefix}{name}")
    return {new: tensors[old] for new, old in old_names.items()}


def _without_ones(tensors: Tensors, config: Any) -> Tensors:
    """Where a norm multiplies by 1 + weight, the file holds that sum."""
    if not config.model_type.startswith("gemma") and config.model_type not in QWEN_TYPES:
        return tensors
    return tensors | {
        name: tensor.float() - 1
        for name, tensor in tensors.items()
        if name.endswith("norm.weight") and name != "linear_attn.norm.weight"
    }


def _read_layer(own: Tensors, index: int, get: Metadata, config: Any) -> Tensors:
    """From the names of a block's tensors to those in a decoder layer."""
    found = Tensors()
    if config.model_type in QWEN_TYPES:
        if config.layer_types[index : index + 1] == ["linear_attention"]:
            found = take_delta_net(own, config, is_tiled=get.architecture != "qwen3next")
        if (gate := own.get("ffn_gate_inp_shexp.weight")) is not None and len(gate.shape) == 1:
            own["ffn_gate_inp_shexp.weight"] = gate[None]
    found |= _regroup_layer(own, config, _head_order(get, config))
    table = _LAYER | _LAYER_BY_MODEL_TYPE.get(config.model_type, {})
    return _without_ones(found | _renamed(own, table, f"blk.{index}."), config)


def _refuse_stacks(state: Tensors) -> Tensors:
    if stacks := [name for name, tensor in state.items() if isinstance(tensor, list)]:
        raise ValueError(f"{stacks[0]} has three dimensions")
    return state


@contextmanager
def _blaming(file: GGUFFile) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise file.damaged(f"a layer lacks {error}") from None
    except (ValueError, RuntimeError, IndexError, TypeError, AttributeError) as error:
        raise file.error(error) from None


def read_weights(file: GGUFFile, config: Any) -> dict[str, torch.Tensor]:
    get, top = Metadata(file), Tensors()
    layers = [Tensors() for _ in range(config.num_hidden_layers)]
    indexers = dict(enumerate(getattr(config, "indexer_types", ())))
    with _blaming(file):
        for name, tensor in file.tensors.items():
            if name in TABLES or name.endswith(_HARMLESS):
                continue
            if not (match := re.fullmatch(r"blk\.(\d+)\.(.*)", name)):
                top[name] = _load(tensor)
            elif (index := int(match[1])) >= get("block_count"):
                raise ValueError(f"its tensor {name} lies past its {len(layers)} layers")
            # Later blocks predict further tokens, and a shared indexer is an earlier layer's.
            elif index < len(layers) and not (
                match[2].startswith("indexer.") and indexers.get(index) == "shared"
            ):
                layers[index][match[2]] = _load(tensor)
        state = _without_ones(_renamed(top, _TOP), config)
        for index, own in enumerate(layers):
            found = _read_layer(own, index, get, config)
            state |= {f"model.layers.{index}.{name}": tensor for name, tensor in found.items()}
        return _refuse_stacks(state)


def read_prediction_block(file: GGUFFile, config: Any) -> dict[str, torch.Tensor]:
    """The block after the last layer, as `read_mtp_tensors` gives it. Empty without one."""
    index = config.num_hidden_layers
    prefix = f"blk.{index}."
    with _blaming(file):
        own = {
            name.removeprefix(prefix): _load(tensor)
            for name, tensor in file.tensors.items()
            if name.startswith(prefix) and not name.endswith(_HARMLESS + _SHARED_WITH_THE_MODEL)
        }
        if f"nextn.{JOINT[2]}" not in own:
            return {}
        joint = {name: own.pop(f"nextn.{name}") for name in JOINT}
        own.setdefault("nextn.shared_head_norm.weight", _load(file.tensors["output_norm.weight"]))
        return _refuse_stacks(joint | _read_layer(own, index, Metadata(file), config))
