"""transformers' Auto classes, with low-bit loading. Remote code is found by these class names."""

import copy
import os
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ..checkpoints.classes import LANGUAGE_MODELS, auto_class_name, use_known_config
from ..checkpoints.foreign import (
    Foreign,
    Location,
    read_foreign,
    refuse_stray_scales,
    stored_quantization,
)
from ..checkpoints.origin import Origin, find_file, hub_options
from ..generation.runtime import origin_of, runtime_of
from ..quantize.config import METHOD, LowBitConfig, Quality, as_low_bit_config
from ..quantize.request import Placement, Request, requesting
from ..quantize.texts import Texts, read_texts
from ..ranks.tp_plan import join_ranks, split_loaded, telling_of_failure
from .equip import CacheFormat, Optimize, check_options, equip, report_unfused
from .keeping import at_kept_revision, load_kept

# transformers has this class under AutoModelForImageTextToText only.
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.setdefault("mistral4", "Mistral4ForCausalLM")


def _check_against_saved(
    source: Location, asked: LowBitConfig, saved: dict[str, Any], calibration: Texts | None
) -> None:
    stored = LowBitConfig.from_dict(saved)
    if asked.format != stored.format and (asked.format, stored.format) != ("int4", None):
        raise ValueError(
            f"{source} is saved in {stored.format}, not {asked.format}. Load it with "
            f"load_low_bit, or convert the original model to {asked.format}."
        )
    if not set(asked.modules_to_not_convert) <= set(stored.modules_to_not_convert):
        raise ValueError(
            f"{source} was converted with modules_to_not_convert={stored.modules_to_not_convert}. "
            "To change that, convert the original model."
        )
    defaults = LowBitConfig(asked.format)
    for name in ("layer_formats", "memory_budget", "quality"):
        if getattr(asked, name) not in (getattr(defaults, name), getattr(stored, name)):
            raise ValueError(
                f"{source} was converted with {name}={getattr(stored, name)!r}. To change that, "
                "convert the original model."
            )
    if calibration is not None:
        raise ValueError(f"{source} is converted already. Calibrate the original model.")


def _drop_dtype(kwargs: dict[str, Any]) -> None:
    for name in ("dtype", "torch_dtype"):
        dtype = kwargs.pop(name, None)
        if dtype not in (None, "auto", "float32", torch.float32):
            warnings.warn(
                f"A low-bit model computes in float32 on a CPU, so {name}={dtype} is not applied.",
                stacklevel=3,
            )


def _build_empty(auto_class: Any, options: dict[str, Any], config: Any) -> Any:
    with torch.device("meta"):
        return auto_class.from_config(
            copy.deepcopy(config), trust_remote_code=options.get("trust_remote_code")
        )


def _load_foreign(
    foreign: Foreign, auto_class: Any, source: Location, *model_args: Any, **kwargs: Any
) -> Any:
    """What the Auto class would do, with the config and tensors that our reader made."""
    empty, config = _build_empty(auto_class, kwargs, foreign.config), foreign.config
    if type(empty.config) is not type(config):  # the class is the text model of a multimodal one
        config = config.get_text_config()
    config.name_or_path, options = os.fspath(source), hub_options(kwargs)
    is_folder = not kwargs.get("gguf_file") and not os.path.isfile(source)
    for name in ("config", "gguf_file", "trust_remote_code", *options):
        kwargs.pop(name, None)
    for name in [name for name in kwargs if name in vars(config) and name != "quantization_config"]:
        setattr(config, name, kwargs.pop(name))
    if kwargs.get("generation_config") is None:
        kwargs["generation_config"] = foreign.generation_config
    loaded = type(empty).from_pretrained(
        None, *model_args, config=config, state_dict=foreign.state, **kwargs
    )
    model = loaded[0] if kwargs.get("output_loading_info") else loaded
    model.name_or_path = model.config.name_or_path = os.fspath(source)
    if is_folder and find_file(config.name_or_path, "adapter_config.json", options):
        model.load_adapter(config.name_or_path, adapter_kwargs=options)
    return loaded


class _LowBitAuto:
    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: Location,
        *model_args: Any,
        load_in_4bit: bool = False,
        load_in_8bit: bool = False,
        load_in_low_bit: str | None = None,
        optimize_model: Optimize | None = None,
        modules_to_not_convert: Iterable[str] | None = None,
        kv_cache: CacheFormat | None = None,
        tokenizer: Any = None,
        calibration: Texts | None = None,
        quality: Quality = "default",
        layer_formats: Mapping[str, str] | None = None,
        memory_budget: int | str | None = None,
        keep_converted: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Loads a transformers model, in low bits if asked or if it was saved so.

        Args:
            pretrained_model_name_or_path: A hub name, a folder or a GGUF file. A checkpoint that
                another program quantized keeps its values; formats apply to its float weights.
            load_in_4bit: Short for `load_in_low_bit="int4"`.
            load_in_8bit: Short for `load_in_low_bit="int8"`.
            load_in_low_bit: "int2" to "int6", "int8", "sym_int4", "asym_int4", "nf4" or "sym_int8".
                It wins over `load_in_4bit`. With neither, a float model loads in float.
            optimize_model: True, the default for low-bit models, fuses the layers that can be.
                False keeps transformers' forwards. "require" raises if a layer cannot be fused.
            modules_to_not_convert: Modules whose names contain one of these strings stay in float.
            kv_cache: "float16" (the default), "int8" or "int4", which are smaller and faster.
            tokenizer: Used to calibrate, and saved with the model, in place of the checkpoint's.
            calibration: Text like the model's work to come: a text or JSON Lines file, or a list
                of strings and chats.
            quality: "best" takes minutes and 2.5% more bytes, and loses less.
            layer_formats: Formats by part of a weight's name, which may have wildcards.
            memory_budget: The size of all weights, such as "5 GB". Formats are chosen to fill it.
            keep_converted: Keeps the conversion on disk, as the commands do, and loads it from
                there while the source and the settings stay the same.
            **kwargs: As for transformers' `from_pretrained`. `quantization_config` may be a
                LowBitConfig or a BitsAndBytesConfig. `tp_plan="auto"` splits the model over the
                ranks that torchrun has started.
        """
        source = pretrained_model_name_or_path
        where = at_kept_revision(os.fspath(source), kwargs) if keep_converted else kwargs
        stored = stored_quantization(source, **where)
        is_ours = stored.get("quant_method") == METHOD
        if load_in_4bit and load_in_8bit:
            raise ValueError("Pass either load_in_4bit or load_in_8bit, not both.")
        short = "int4" if load_in_4bit else "int8" if load_in_8bit else None
        format = short if load_in_low_bit is None else load_in_low_bit
        if keep_converted and not is_ours:
            if not (format or stored or kwargs.get("quantization_config")) or model_args:
                raise ValueError("keep_converted needs load_in_4bit=True, and arguments by name.")
            options = {
                "load_in_low_bit": format,
                "optimize_model": optimize_model,
                "modules_to_not_convert": LowBitConfig(
                    None, modules_to_not_convert
                ).modules_to_not_convert,
                "kv_cache": kv_cache,
                "tokenizer": tokenizer,
                "calibration": calibration,
                "quality": quality,
                "layer_formats": layer_formats,
                "memory_budget": memory_budget,
            }
            return load_kept(cls.from_pretrained, cls.__name__, os.fspath(source), options | kwargs)
        may_cut_layers = any(key == "config" or key.endswith(("layer", "layers")) for key in kwargs)
        if stored.get("quant_method") != "gguf":
            use_known_config(source, kwargs)
        asked = None
        if format is None and (asked := as_low_bit_config(kwargs.get("quantization_config"))):
            if modules_to_not_convert or layer_formats or memory_budget or quality != "default":
                raise ValueError("With quantization_config, put the other settings into that too.")
            format, kwargs["quantization_config"] = asked.format, None
        if format is None and is_ours:
            format = LowBitConfig.from_dict(stored).format
        load, tensors = super().from_pretrained, None  # type: ignore[misc]
        in_low_bits = bool(format or stored)
        if stored and not is_ours:
            foreign = read_foreign(
                source, stored, kwargs, tokenizer, partial(_build_empty, cls, kwargs)
            )
            load, tensors = partial(_load_foreign, foreign, cls), foreign.state
        optimize = in_low_bits if optimize_model is None else optimize_model
        check_options(optimize, kv_cache)
        low_bit_only = {
            "modules_to_not_convert": modules_to_not_convert or None,
            "kv_cache": kv_cache,
            "tokenizer": tokenizer,
            "calibration": calibration,
            "quality": None if quality == "default" else quality,
            "layer_formats": layer_formats,
            "memory_budget": memory_budget,
        }

        request = world = None
        if in_low_bits:
            if kwargs.get("quantization_config") is not None:
                raise ValueError("Pass either a low-bit format or quantization_config, not both.")
            config = asked or LowBitConfig(
                format, modules_to_not_convert, layer_formats, memory_budget, quality
            )
            if is_ours:
                _check_against_saved(source, config, stored, calibration)
            else:
                kwargs["quantization_config"] = config
            _drop_dtype(kwargs)
            world = join_ranks(kwargs, optimize)
            # Hub kernels would replace the forwards that we patch.
            kwargs.setdefault("use_kernels", False)
            name = os.path.abspath(source) if os.path.exists(source) else str(source)
            trusted = bool(kwargs.get("trust_remote_code"))
            origin = Origin(
                name,
                hub_options(kwargs),
                trusted,
                tokenizer if tensors is None else foreign.tokenizer,
                None if tensors is None else foreign.gguf_path,
            )
            request = Request(
                origin,
                None if calibration is None else read_texts(calibration),
                tensors,
                Placement(None, kwargs.pop("max_memory", None), kwargs.pop("offload_folder", None)),
                may_cut_layers,
                # Ranks on one machine read all of it between them, so the first brings it in.
                reads_a_share=world is not None and (world.rank > 0 or not world.shares_memory),
            )
        elif given := [name for name, value in low_bit_only.items() if value is not None]:
            raise ValueError(
                f"{given[0]} applies to low-bit loads. Add load_in_4bit=True, or remove it."
            )
        elif optimize is True:
            warnings.warn("Only low-bit layers are fused. Add load_in_4bit=True.", stacklevel=2)

        with requesting(request), telling_of_failure(world):
            loaded = load(source, *model_args, **kwargs)
        model = loaded[0] if kwargs.get("output_loading_info") else loaded
        if not in_low_bits:
            refuse_stray_scales(source, kwargs, model)
        equip(model, runtime_of(model).origin, optimize, kv_cache)
        if world is not None:
            split_loaded(model, world)
        report_unfused(model, optimize)
        return loaded

    @classmethod
    def load_low_bit(
        cls,
        pretrained_model_name_or_path: Location,
        *model_args: Any,
        optimize_model: Optimize = True,
        **kwargs: Any,
    ) -> Any:
        """Opens what `save_low_bit` wrote, ours or BigDL's. Takes `from_pretrained`'s arguments."""
        source = pretrained_model_name_or_path
        if not stored_quantization(source, **kwargs):
            raise ValueError(
                f"{source} was not written by save_low_bit: its config.json does not say so. "
                "Load a float model with from_pretrained(..., load_in_4bit=True)."
            )
        return cls.from_pretrained(source, *model_args, optimize_model=optimize_model, **kwargs)

    @classmethod
    def from_gguf(
        cls, fpath: Location, optimize_model: Optimize | None = None, **kwargs: Any
    ) -> tuple[Any, Any]:
        """The model and the tokenizer of a GGUF file. Takes the arguments of `from_pretrained`."""
        if not os.path.isfile(fpath):
            raise FileNotFoundError(f"There is no file {fpath}.")
        model = cls.from_pretrained(
            fpath, gguf_file=os.fspath(fpath), optimize_model=optimize_model, **kwargs
        )
        return model, origin_of(model).tokenizer


class AutoModel(_LowBitAuto, transformers.AutoModel): ...


class AutoModelForCausalLM(_LowBitAuto, transformers.AutoModelForCausalLM):
    _model_mapping = LANGUAGE_MODELS


class AutoModelForImageTextToText(_LowBitAuto, transformers.AutoModelForImageTextToText): ...


class AutoModelForMaskedLM(_LowBitAuto, transformers.AutoModelForMaskedLM): ...


class AutoModelForMultipleChoice(_LowBitAuto, transformers.AutoModelForMultipleChoice): ...


class AutoModelForNextSentencePrediction(
    _LowBitAuto, transformers.AutoModelForNextSentencePrediction
): ...


class AutoModelForQuestionAnswering(_LowBitAuto, transformers.AutoModelForQuestionAnswering): ...


class AutoModelForSeq2SeqLM(_LowBitAuto, transformers.AutoModelForSeq2SeqLM): ...


class AutoModelForSequenceClassification(
    _LowBitAuto, transformers.AutoModelForSequenceClassification
): ...


class AutoModelForSpeechSeq2Seq(_LowBitAuto, transformers.AutoModelForSpeechSeq2Seq): ...


class AutoModelForTokenClassification(
    _LowBitAuto, transformers.AutoModelForTokenClassification
): ...


def transformers_name(name: str) -> Any:
    """What transformers has under this name, if anything. Each Auto class for models is ours."""
    if not name.startswith("AutoModel") or not hasattr(transformers, name):
        return getattr(transformers, name, None)
    if name not in globals():
        bases = _LowBitAuto, getattr(transformers, name)
        globals()[name] = type(name, bases, {"__module__": "lowbit_llm"})
    return globals()[name]


def auto_class_for(source: str, **where: Any) -> Any:
    """The Auto class that builds the checkpoint's own architecture, head included."""
    config, _ = transformers.PreTrainedConfig.get_config_dict(source, **where)
    architectures = set(config.get("architectures") or ())
    if name := auto_class_name(config.get("model_type"), architectures):
        return transformers_name(name)
    is_causal = not architectures or "AutoModelForCausalLM" in config.get("auto_map", {})
    return AutoModelForCausalLM if is_causal else AutoModel
