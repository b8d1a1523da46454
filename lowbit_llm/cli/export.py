"""`export`: a model for other programs."""

import argparse
import os
from typing import Any

from safetensors import safe_open
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME, CONFIG_NAME

from ..checkpoints.foreign import stored_quantization
from ..checkpoints.origin import Origin
from ..checkpoints.pipelines import optional_file, read_json
from ..exporting.model import check_output, export
from ..loading.auto import auto_class_for
from .loading import given_tokenizer, load_model
from .sources import resolve
from .terminal import write


def _base_of(source: str) -> str | None:
    """Of an adapter that has no model beside it."""
    if os.path.isfile(source) or source.lower().endswith(".gguf"):
        return None
    config = None if optional_file(source, CONFIG_NAME) else read_json(source, ADAPTER_CONFIG_NAME)
    return config and config.get("base_model_name_or_path")  # type: ignore[no-any-return]


def _with_adapter(model: Any, adapter: str) -> Any:
    """One that was trained with new tokens brings an embedding that has rows for them."""
    import peft

    if (file := optional_file(adapter, ADAPTER_SAFE_WEIGHTS_NAME)) is None:
        raise FileNotFoundError(f"{adapter} has no {ADAPTER_SAFE_WEIGHTS_NAME}. Name an adapter.")
    embedding = model.get_input_embeddings()
    own = next(name for name, module in model.named_modules() if module is embedding)
    with safe_open(file, "pt") as tensors:
        wrappers = "", ".base_layer", ".token_adapter.base_layer"
        names = (f"base_model.model.{own}{wrapper}.weight" for wrapper in wrappers)
        for name in set(names) & set(tensors.keys()):
            if (rows := tensors.get_slice(name).get_shape()[0]) != embedding.num_embeddings:
                model.resize_token_embeddings(rows, mean_resizing=False)
    try:
        return peft.PeftModel.from_pretrained(model, adapter)
    except (RuntimeError, IndexError) as error:
        raise ValueError(f"The adapter {adapter} does not fit this model: {error!s:.300}") from None


def run(arguments: argparse.Namespace) -> None:
    check_output(arguments.output.expanduser(), arguments.dtype)
    source, adapter = resolve(arguments.model), arguments.adapter
    trusted = arguments.trust_remote_code
    if adapter is None and (base := _base_of(source)):
        source, adapter = resolve(base), source
    arguments.model, tokenizer = source, given_tokenizer(arguments)
    if adapter or arguments.format or os.path.isfile(source) or stored_quantization(source):
        # An adapter has learnt to work with the rounded weights, so it is merged into those.
        model = load_model(arguments, optimize_model=False)
    else:
        model = auto_class_for(source).from_pretrained(source, trust_remote_code=trusted)
    if adapter:
        model, tokenizer = _with_adapter(model, adapter), tokenizer or Origin(adapter).tokenizer
    options = {"dtype": arguments.dtype, "llama_cpp_folder": arguments.llama_cpp}
    export(model, arguments.output, tokenizer=tokenizer, **options)
    write(f"Wrote {arguments.output}\n")
