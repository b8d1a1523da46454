"""The arguments that commands share, and loading a model by them."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from ..checkpoints.foreign import stored_quantization
from ..devices.probe import present_devices
from ..formats import FORMATS
from ..generation.runtime import origin_of
from ..loading import auto
from ..loading.memory_plan import indexed
from ..models.vision_wrappers import sees_images
from ..quantize.config import size_in_bytes
from .terminal import note


def at_least(lowest: float, kind: type = int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not lowest <= kind(text) < 2**63:
            raise argparse.ArgumentTypeError(f"must be {lowest} or more")
        return kind(text)

    return number


def _probability(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError("must be from 0 to 1")
    return float(text)


def add_model_arguments(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    parser.add_argument(
        "model",
        nargs="?" if optional else None,
        help="a hub name, a folder, a GGUF file, or OWNER/REPOSITORY/FILE.gguf",
    )
    parser.add_argument("--format", choices=FORMATS, help="for a float checkpoint (default: int4)")
    parser.add_argument("--threads", type=at_least(1), help="default: the usable cores")
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the checkpoint's own code"
    )


def _pattern_and_format(text: str) -> tuple[str, str]:
    pattern, _, format = text.rpartition("=")
    if not pattern or format not in FORMATS:
        raise argparse.ArgumentTypeError(
            f"must be PATTERN=FORMAT, with one of {', '.join(FORMATS)}"
        )
    return pattern, format


def add_conversion_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--calibration", metavar="FILE", type=Path, help="text, or JSON Lines of chats")
    add("--quality", choices=("default", "best"), default="default", help="best takes minutes")
    add("--memory-budget", metavar="SIZE", help='choose formats to fit a size such as "5 GB"')
    add(
        "--layer-format",
        action="append",
        type=_pattern_and_format,
        metavar="PATTERN=FORMAT",
        help="for the weights whose names match; may be repeated",
    )
    add(
        "--keep-float",
        action="append",
        metavar="NAME",
        help="leave modules whose names contain this in float; may be repeated",
    )


def add_fusion_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--kv-cache", choices=("float16", "int8", "int4"), help="default: float16")
    parser.add_argument("--no-optimize", action="store_true", help="keep transformers' forwards")


def add_running_arguments(parser: argparse.ArgumentParser) -> None:
    add_fusion_arguments(parser)
    parser.add_argument(
        "--device", help="such as cuda or cuda:1; auto puts on the GPUs what fits (default: cpu)"
    )
    parser.add_argument(
        "--gpu-memory", metavar="SIZE", help="the most to use of a GPU; the rest stays on the CPU"
    )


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


def add_drafting_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--lookahead", type=at_least(0), help="the longest draft; 0: no drafts")
    drafter = parser.add_mutually_exclusive_group()
    drafter.add_argument("--draft", metavar="MODEL", help="a small model with the same tokenizer")
    drafter.add_argument(
        "--mtp",
        action=argparse.BooleanOptionalAction,
        help="draft with the model's MTP layer alone, or never; by default it shares the work",
    )


def drafting_options(arguments: argparse.Namespace, tokenizer: Any) -> dict[str, Any]:
    """For `generate`."""
    options = {"lookahead": arguments.lookahead, "use_mtp": arguments.mtp}
    if arguments.lookahead == 0 and (arguments.draft or arguments.mtp):
        note("--lookahead 0 turns drafts off, so --draft and --mtp have no effect")
    if arguments.draft is not None:
        trusted = arguments.trust_remote_code
        small = argparse.Namespace(model=arguments.draft, format=None, trust_remote_code=trusted)
        options["assistant_model"], its_tokenizer = load_generator(small)
        if its_tokenizer.get_vocab() != tokenizer.get_vocab():
            raise ValueError(
                f"{arguments.draft} has another tokenizer. Pick a model of one family."
            )
    return {name: value for name, value in options.items() if value is not None}


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    add_drafting_arguments(parser)
    parser.add_argument("--system", help="a system message")
    parser.add_argument("--max-new-tokens", type=at_least(1), help="per reply")
    parser.add_argument(
        "--temperature", type=at_least(0, float), help="0 is greedy (default: the model's setting)"
    )
    parser.add_argument("--top-p", type=_probability, help="turns sampling on")
    parser.add_argument("--seed", type=at_least(0), help="makes sampling repeatable")


def sampling_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """For `generate`. Also seeds it."""
    if arguments.seed is not None:
        transformers.set_seed(arguments.seed % 2**32)
    options = {name: vars(arguments)[name] for name in ("max_new_tokens", "temperature", "top_p")}
    if arguments.temperature == 0:
        if arguments.top_p is not None:
            raise ValueError("--top-p needs sampling, which --temperature 0 turns off.")
        options |= {"do_sample": False, "temperature": None}
    elif arguments.temperature is not None or arguments.top_p is not None:
        options["do_sample"] = True
    return {name: value for name, value in options.items() if value is not None}


def _auto_class(source: str) -> Any:
    """The Auto class that builds the checkpoint's own architecture, head included."""
    config, _ = transformers.PreTrainedConfig.get_config_dict(source)
    architectures = set(config.get("architectures") or ())
    for task, name in (
        ("IMAGE_TEXT_TO_TEXT", "ImageTextToText"),
        ("SPEECH_SEQ_2_SEQ", "SpeechSeq2Seq"),
        ("SEQ_TO_SEQ_CAUSAL_LM", "Seq2SeqLM"),
        ("CAUSAL_LM", "CausalLM"),
        ("MASKED_LM", "MaskedLM"),
        ("SEQUENCE_CLASSIFICATION", "SequenceClassification"),
        ("TOKEN_CLASSIFICATION", "TokenClassification"),
        ("QUESTION_ANSWERING", "QuestionAnswering"),
        ("MULTIPLE_CHOICE", "MultipleChoice"),
        ("NEXT_SENTENCE_PREDICTION", "NextSentencePrediction"),
    ):
        classes = getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")
        if classes.get(config.get("model_type")) in architectures:
            return getattr(auto, f"AutoModelFor{name}")
    is_causal = not architectures or "AutoModelForCausalLM" in config.get("auto_map", {})
    return auto.AutoModelForCausalLM if is_causal else auto.AutoModel


def load_model(arguments: argparse.Namespace, **options: Any) -> Any:
    source = arguments.model
    stored = stored_quantization(source) if not Path(source).is_file() else {"quant_method": "gguf"}
    is_gguf = stored.get("quant_method") == "gguf"
    if (
        is_gguf
        and not Path(source).is_file()
        and source.count("/") >= 2
        and not source.startswith(("/", ".", "~"))
        and not os.path.isdir(os.path.dirname(source))
    ):
        owner, repository, options["gguf_file"] = source.split("/", 2)
        source = f"{owner}/{repository}"
    elif is_gguf:
        options["gguf_file"] = source if Path(source).is_file() else None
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
    auto_class = auto.AutoModelForCausalLM if is_gguf else _auto_class(source)
    return auto_class.from_pretrained(
        source,
        load_in_low_bit=arguments.format or (None if stored else "int4"),
        trust_remote_code=arguments.trust_remote_code,
        **options,
    )


def load_generator(arguments: argparse.Namespace) -> tuple[Any, Any]:
    """A model that writes text, and its tokenizer."""
    model = load_model(arguments)
    tokenizer = origin_of(model).tokenizer
    if not model.can_generate() or model.main_input_name != "input_ids":
        raise ValueError(f"{arguments.model} is a {type(model).__name__}, not a text generator.")
    if tokenizer is None:
        raise ValueError(f"{arguments.model} has no tokenizer files. Save the tokenizer there.")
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
