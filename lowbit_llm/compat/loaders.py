"""BigDL's loaders, over ours."""

import functools
import importlib
from typing import Any

import torch

from ..checkpoints.foreign import stored_quantization
from ..checkpoints.origin import hub_options
from ..formats import FORMATS
from ..loading import in_memory
from ..loading.tokenizer import AutoTokenizer
from ..nn.extend import extend
from .arguments import FLOAT_FORMATS, generate_options, loading_options, notice, our_format


class _TakesDraftArguments:
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        options = generate_options(kwargs, vars(self).get("draft_model"))
        return super().generate(*args, **options)  # type: ignore[misc]


def _in_float(options: dict[str, Any], format: str) -> dict[str, Any]:
    options, dtype = dict(options), FLOAT_FORMATS[format]
    options.pop("load_in_4bit", None)
    if (
        options.get("optimize_model") is True
    ):  # BigDL's default, and a float model has no use for it
        del options["optimize_model"]
    for name in ("dtype", "torch_dtype"):
        if (given := options.pop(name, None)) not in (None, "auto", dtype, getattr(torch, dtype)):
            notice(f"{name}={given} is ignored: load_in_low_bit asks for {dtype}.")
    return options | {"dtype": dtype}


class BigDLAuto:
    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Takes the arguments of BigDL's `from_pretrained` and of ours."""
        load = functools.partial(super().from_pretrained, pretrained_model_name_or_path, *args)  # type: ignore[misc]
        options = loading_options(kwargs)
        speculative, format = (
            options.pop("speculative", False),
            options.pop("load_in_low_bit", None),
        )
        if format in FLOAT_FORMATS:
            options = _in_float(options, format)
        else:
            format = options["load_in_low_bit"] = our_format(format)
        model = load(**options)
        if hasattr(model, "generate"):
            extend(model, _TakesDraftArguments)
        is_narrow = FORMATS[format].bits < 8 if format in FORMATS else options.get("load_in_4bit")
        if speculative and is_narrow:
            notice("speculative: a 4-bit draft is no faster than this model. Prompt lookup drafts.")
        elif speculative:
            options |= {"load_in_low_bit": "int4", "dtype": None, "torch_dtype": None}
            vars(model)["draft_model"] = load(**options)  # not a submodule, which would be saved
        return model

    @classmethod
    def from_gguf(
        cls,
        fpath: Any,
        optimize_model: Any = True,
        cpu_embedding: bool = False,
        low_bit: str = "int4",
        **kwargs: Any,
    ) -> Any:
        """`low_bit` applies to the file's float weights. Rounded ones keep their values."""
        kwargs |= {"cpu_embedding": cpu_embedding, "load_in_low_bit": low_bit}
        return super().from_gguf(fpath, optimize_model, **kwargs)  # type: ignore[misc]


@functools.wraps(in_memory.optimize_model)
def optimize_model(
    model: Any,
    low_bit: str | None = "int4",
    optimize_llm: Any = True,
    modules_to_not_convert: Any = None,
    cpu_embedding: bool = False,
    **kwargs: Any,
) -> Any:
    options = loading_options(kwargs | {"cpu_embedding": cpu_embedding})
    if low_bit in FLOAT_FORMATS:
        raise ValueError(f"{low_bit} is no low-bit format. Cast the model with model.to(dtype).")
    format = our_format(low_bit)
    return in_memory.optimize_model(model, format, optimize_llm, modules_to_not_convert, **options)


def load_with_tokenizer(
    name: str,
    tokenizer_name: str | None,
    device_map: Any,
    options: dict[str, Any] | None,
    auto_class: str = "AutoModelForCausalLM",
) -> tuple[Any, Any]:
    """For the wrappers of other frameworks: a saved model as it is, a float one in 4 bits."""
    options = {"device_map": device_map} | (options or {})
    if not (stored := stored_quantization(name, **options)):
        options.setdefault("load_in_4bit", True)
    auto = getattr(importlib.import_module("lowbit_llm.transformers"), auto_class)
    where = hub_options(options)
    if tokenizer_name not in (None, name):  # these two belong to the model's repository
        where = {key: value for key, value in where.items() if key not in ("revision", "subfolder")}
    tokenizer = AutoTokenizer.from_pretrained(
        tokenizer_name or name, trust_remote_code=options.get("trust_remote_code"), **where
    )
    format = options.get("load_in_low_bit")
    if format not in FLOAT_FORMATS and (stored or format or options.get("load_in_4bit")):
        options.setdefault("tokenizer", tokenizer)
    return auto.from_pretrained(name, **options), tokenizer
