"""Which settings of a `quantization_config` can be followed, and which make no difference."""

import re
from typing import Any

from ..leftovers import UnsupportedError, any_of, refuse_settings, unsupported

Settings = dict[str, Any]  # the checkpoint's quantization_config

_METHODS = any_of("gptq awq auto-round compressed-tensors modelopt mxfp4 bitsandbytes fp8")
_COMPRESSED_LAYOUTS = r"""
    dense mixed-precision (int|float|naive|pack|mxfp8)-quantized (nv|mx)fp4-pack-quantized
"""
_LAYOUTS = any_of(rf"""
    gptq gptq_v2 gemm auto_round(:((auto_)?(gptq|awq)|gptqmodel|fp8\w*))? fp8 e4m3 e5m2
    {_COMPRESSED_LAYOUTS}
""")
# Settings of which only some values can be read.
_CHOICES = {
    **dict.fromkeys(("format", "checkpoint_format", "packing_format"), _LAYOUTS),
    "quant_algo": any_of(r"\w*(fp8|fp4)(?!\w*(awq|svd))\w* mixed_precision int8 w8a16"),
    "backend": re.compile("(?!llm-awq).*"),
    "expert_dtype": any_of("fp8"),
    "type": any_of("int float"),
    "strategy": any_of("tensor channel group block tensor_group"),
}
_USED = r"""
    quant_method group_size q_group_size weight_block_size block_structure num_bits symmetric
    desc_act static_groups actorder config_groups weights quantization_status version
    transform_config sparsity_config model_file_base_name
"""
_SHOWN_BY_THE_TENSORS = r"""
    bits w_bit sym zero_point has_zero_point pack_dtype (scale|zp)_dtype data_type fmt scale_fmt
    weight_per_tensor store_dtype quant_type is_checkpoint_\w+ _?load_in_4bit bnb_4bit_\w+
    llm_int8_\w+ dynamic extra_config quantized_layers targets lm_head\w* (ignore|exclude|skip)\w*
    (modules|block_name|module_name)_\w+ to_quant_block_names quant_block_list regex_config
    supported_types scheme qformat_weight
"""
# Activations and the cache are rounded in our own way.
_FOR_OTHER_KERNELS = r"""
    (act|activation|kv_cache|kv|static_kv|static_attention)_\w+ \w*put_activations qscheme_act
    \w*exllama\w* use_cuda_fp16 max_input_length do_fuse fuse_max_seq_len dequantize run_compressed
"""
_HOW_IT_WAS_MADE = r"""
    meta method producer provider quantizer \w+_version \w*name_or_path global_compression_ratio
    dataset tokenizer pad_token_id (model_)?seqlen n_?samples batch_size train_bs seed device
    damp_\w+ true_sequential cache_block_outputs mse observer(_kwargs)? pack_impl parallel_packing
    iters (minmax_)?lr amp gradient_accumulate_steps low_[gc]pu_mem_usage use_quant_input
    enable_(quanted_input|\w+_tuning|alg_ext|torch_compile|full_range) super_(bits|group_size)
    offload_to_disk\w* hyb_act v2(_\w+)? gptaq(_\w+)? disable_opt_rtn calib\w*
"""
_KNOWN = any_of(_USED + _SHOWN_BY_THE_TENSORS + _FOR_OTHER_KERNELS + _HOW_IT_WAS_MADE)


def _groups(settings: Settings) -> list[Settings]:
    """compressed-tensors and ModelOpt describe groups of layers. A list names a preset's layers."""
    return [g for g in (settings.get("config_groups") or {}).values() if isinstance(g, dict)]


def schemes(settings: Settings) -> list[Settings]:
    """Each way in which some of the checkpoint's weights are rounded."""
    return [group["weights"] for group in _groups(settings) if group.get("weights")] or [settings]


def stated(settings: Settings, *names: str) -> list[Any]:
    """The values under these names, for the whole checkpoint or for some of its layers."""
    by_layer = map(settings.get, ("dynamic", "extra_config", "regex_config", "quantized_layers"))
    tables = [settings, *schemes(settings)]
    tables += [each for table in by_layer if isinstance(table, dict) for each in table.values()]
    return [t[name] for t in tables if isinstance(t, dict) for name in names if t.get(name)]


def _is_known(name: str, value: Any) -> bool:
    if name in _CHOICES:
        return bool(_CHOICES[name].fullmatch(str(value).lower()))
    return bool(_KNOWN.fullmatch(name))


def _check(settings: Settings) -> None:
    method = settings.get("quant_method")
    if not _METHODS.fullmatch(str(method)):
        raise UnsupportedError(
            f"it is quantized with {method!s:.40}"
            if method
            else "its quantization_config names no quant_method, like those that MLX writes"
        )
    rotations = (settings.get("transform_config") or {}).get("config_groups") or {}
    # Those of a weight's inputs or outputs have been multiplied into it.
    places = [
        [step.get("location") for step in each.get("apply", ())] for each in rotations.values()
    ]
    if not all(each and set(each) <= {"weight_input", "weight_output"} for each in places):
        raise UnsupportedError("it has rotations of activations in its transform_config")
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise UnsupportedError("it is stored sparse, as its sparsity_config says")
    if settings.get("load_in_8bit") or settings.get("_load_in_8bit"):
        raise UnsupportedError("it is in bitsandbytes' 8-bit format")
    if method == "awq" and str(settings.get("version") or "gemm").lower() != "gemm":
        refuse_settings({"version": settings["version"]})
    for table in (settings, *_groups(settings), *schemes(settings)):
        # What is empty or false is switched off.
        refuse_settings(
            {n: value for n, value in table.items() if value and not _is_known(n, value)}
        )


def check_settings(settings: Settings, source: str) -> None:
    try:
        _check(settings)
    except UnsupportedError as error:
        raise unsupported(source, error) from None
    except (AttributeError, TypeError) as error:
        raise ValueError(
            f"The quantization_config of {source} is malformed ({error}). Download the model again."
        ) from None
