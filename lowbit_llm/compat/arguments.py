"""BigDL's arguments and format names, turned into ours."""

import warnings
from typing import Any

_SAME_BYTES = {
    "woq_int4": "sym_int4",
    "sym_int4_rtn": "sym_int4",
    "asym_int4_rtn": "asym_int4",
    "sym_int8_rtn": "sym_int8",
}
_NEAREST = {
    "int3": "nf3 q2_k gguf_iq2_xxs gguf_iq2_xs gguf_iq1_s gguf_iq1_m",
    "int4": "fp4 mixed_fp4 q4_k gguf_q4k_s gguf_q4k_m",
    "int5": "sym_int5 asym_int5 q5_k",
    "int6": "fp6 fp6_k q6_k",
    "int8": "fp8 fp8_e5m2 fp8_e4m3 mixed_fp8 torch_fp8 torch_fp8_e5m2 torch_fp8_e4m3",
}
NEAREST_FORMATS = {name: ours for ours, names in _NEAREST.items() for name in names.split()}
FLOAT_FORMATS = {"fp16": "float16", "bf16": "bfloat16"}

_NOTICES = {
    "mixed_precision": "the output head always gets 6 bits or more",
    "cpu_embedding": "the embedding is packed, and a device_map can keep it on the CPU",
    "replace_embedding": "the embedding is packed, and moves with the model",
    "disk_embedding": "the embedding is packed, and load_low_bit reads only the rows in use",
    "imatrix": "calibration replaces it; pass your own text as calibration=",
    "lightweight_bmm": "attention has its own kernels",
}
_ADAPTIVE = (
    "min_step_draft",
    "th_stop_draft",
    "auto_th_stop_draft",
    "auto_parameters",
    "hf_adjust",
)


def notice(message: str) -> None:
    warnings.warn(message, stacklevel=4)


def our_format(name: Any) -> Any:
    if name in NEAREST_FORMATS:
        notice(f"{name} becomes {NEAREST_FORMATS[name]}, the nearest format that lowbit_llm has.")
    return (NEAREST_FORMATS | _SAME_BYTES).get(name, name)


def loading_options(options: dict[str, Any]) -> dict[str, Any]:
    """For the arguments that all of BigDL's loaders share."""
    options = dict(options)
    for name, reason in _NOTICES.items():
        if options.pop(name, None):
            notice(f"{name} is not needed: {reason}.")
    if format := options.pop("embedding_qtype", None):
        options["layer_formats"] = {"embed": our_format(format)} | (
            options.get("layer_formats") or {}
        )
    if options.pop("model_hub", "huggingface") != "huggingface":
        raise ValueError(
            "model_hub must be huggingface. Download the model with modelscope's "
            "snapshot_download, and pass its folder."
        )
    if options.pop("pipeline_parallel_stages", 1) != 1:
        raise ValueError(
            "pipeline_parallel_stages needs a process per GPU. Here one process splits the layers: "
            'pass device_map="auto".'
        )
    return options


def generate_options(options: dict[str, Any], draft_model: Any) -> dict[str, Any]:
    options = dict(options)
    if given := [name for name in _ADAPTIVE if options.pop(name, None) is not None]:
        notice(f"{', '.join(given)}: not needed, since draft lengths follow the measured gain.")
    longest = options.pop("max_step_draft", None)
    if longest is not None and options.setdefault("lookahead", longest) != longest:
        notice("max_step_draft is ignored: lookahead sets the longest draft.")
    if draft_model is not None:
        options.setdefault("assistant_model", draft_model)
    return options
