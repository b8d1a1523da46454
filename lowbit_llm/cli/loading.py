"""Loads a model as a command's arguments say."""

import argparse
import os
from pathlib import Path
from typing import Any

from ..checkpoints.foreign import stored_quantization
from ..devices.probe import present_devices
from ..generation.runtime import origin_of
from ..loading import auto
from ..loading.keeping import at_kept_revision
from ..loading.memory_plan import indexed
from ..loading.tokenizer import AutoTokenizer
from ..models.vision_wrappers import sees_images
from ..quantize.config import size_in_bytes
from .sources import resolve
from .terminal import note


def _device_options(arguments: argparse.Namespace) -> dict[str, Any]:
    device, memory = arguments.device, dict[Any, Any]()
    if size := size_in_bytes(arguments.gpu_memory, "--gpu-memory"):
        gpus = present_devices() if device in (None, "auto") else [indexed(device)]
        device, memory = "auto", {each: size for each in gpus if each.type != "cpu"}
        if not memory:
            raise ValueError("--gpu-memory needs a GPU. `lowbit-llm info` lists the devices.")
    if device != "auto":
        return {} if device in (None, "cpu") else {"device_map": indexed(device)}
    if size := size_in_bytes(vars(arguments).get("cache_budget"), "--cache-budget"):
        memory["kv_cache"] = size
    return {"device_map": "auto", "max_memory": memory or None}


def drafting_options(arguments: argparse.Namespace, tokenizer: Any) -> dict[str, Any]:
    """For `generate`."""
    options = {"lookahead": arguments.lookahead, "use_mtp": arguments.mtp}
    if arguments.lookahead == 0 and (arguments.draft or arguments.mtp):
        note("--lookahead 0 turns drafts off, so --draft and --mtp have no effect")
    if arguments.draft is not None:
        trusted = arguments.trust_remote_code
        small = argparse.Namespace(model=arguments.draft, format=None, trust_remote_code=trusted)
        small.no_cache = vars(arguments).get("no_cache", True)
        options["assistant_model"], its_tokenizer = load_generator(small)
        if its_tokenizer.get_vocab() != tokenizer.get_vocab():
            raise ValueError(
                f"{arguments.draft} has another tokenizer. Pick a model of one family."
            )
    return {name: value for name, value in options.items() if value is not None}


def given_tokenizer(arguments: argparse.Namespace) -> Any:
    if (name := vars(arguments).get("tokenizer")) is None:
        return None
    return AutoTokenizer.from_pretrained(name, trust_remote_code=arguments.trust_remote_code)


def load_model(arguments: argparse.Namespace, **options: Any) -> Any:
    source, keeps = resolve(arguments.model), not vars(arguments).get("no_cache", True)
    where, is_file = at_kept_revision(source, {}) if keeps else {}, Path(source).is_file()
    stored = {"quant_method": "gguf"} if is_file else stored_quantization(source, **where)
    is_gguf = stored.get("quant_method") == "gguf"
    if (
        is_gguf
        and not is_file
        and source.count("/") >= 2
        and not source.startswith(("/", ".", "~"))
        and not os.path.isdir(os.path.dirname(source))
    ):
        owner, repository, options["gguf_file"] = source.split("/", 2)
        source = f"{owner}/{repository}"
    elif is_gguf:
        options["gguf_file"] = source if is_file else None
    if "kv_cache" in arguments:
        options |= {"kv_cache": arguments.kv_cache, "optimize_model": not arguments.no_optimize}
    if vars(arguments).get("ranks", 1) > 1:
        options["tp_plan"] = "auto"
    if "device" in arguments:
        options |= _device_options(arguments)
    if "quality" in arguments:
        options |= {
            name: vars(arguments)[name] for name in ("calibration", "quality", "memory_budget")
        }
        # The last match wins, so a pattern that is repeated moves to the end.
        formats = options["layer_formats"] = {}
        for pattern, format in arguments.layer_format or ():
            formats.pop(pattern, None)
            formats[pattern] = format
        options["modules_to_not_convert"] = arguments.keep_float
    auto_class = auto.AutoModelForCausalLM if is_gguf else auto.auto_class_for(source, **where)
    return auto_class.from_pretrained(
        source,
        load_in_low_bit=arguments.format or (None if stored else "int4"),
        trust_remote_code=arguments.trust_remote_code,
        tokenizer=given_tokenizer(arguments),
        keep_converted=keeps,
        **options,
    )


def load_generator(arguments: argparse.Namespace) -> tuple[Any, Any]:
    """A model that writes text, and its tokenizer."""
    model = load_model(arguments)
    tokenizer = origin_of(model).tokenizer
    if not model.can_generate() or model.main_input_name != "input_ids":
        raise ValueError(f"{arguments.model} is a {type(model).__name__}, not a text generator.")
    if tokenizer is None:
        raise ValueError(f"{arguments.model} has no tokenizer files. Name one with --tokenizer.")
    return model, tokenizer


def processor_of(model: Any) -> Any:
    """For images. A ValueError says why there is none."""
    origin = origin_of(model)
    if not sees_images(model):
        raise ValueError(f"a chat with {origin.name} takes only text. Use a vision model")
    try:
        processor = origin.processor
    except (OSError, ValueError, ImportError) as error:
        raise ValueError(f"the model's processor did not load: {str(error).strip()}") from None
    if not hasattr(processor, "image_processor"):
        raise ValueError(f"{origin.name} has no processor files. Save the processor there")
    return processor
