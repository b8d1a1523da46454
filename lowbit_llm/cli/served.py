"""The models that `serve` is given: their names, tasks and sizes, and how each is loaded."""

import argparse
import glob
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES as MASKED
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES as BARE
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from ..checkpoints.files import read_checkpoint
from ..checkpoints.folder import check_source
from ..checkpoints.foreign import stored_quantization
from ..checkpoints.origin import Origin, find_file
from ..checkpoints.pipelines import module_folders, optional_file, pipeline_class, read_json
from ..formats import FORMATS
from ..kernels.structs import GROUP_SIZE, PANEL_ROWS
from ..loading.adapted import with_adapter
from ..models.vision_wrappers import sees_images
from ..nn.mapped_table import TABLE_NAME
from ..serve.retriever import Retriever, load_pipeline
from ..serve.settings import Generator, Source, Task
from . import loading, ranks
from .sources import resolve
from .terminal import note

# Vectors are kept and compared with others for long, and these models are small.
RETRIEVAL_FORMAT = "int8"
_TASKS: dict[str, Task] = {"SentenceTransformer": "embedding", "CrossEncoder": "reranking"}


def name_and_path(given: str) -> tuple[str, str]:
    if not os.path.exists(given) and (named := re.fullmatch(r"([^=]+)=(.+)", given)):
        return named[1], resolve(os.path.expanduser(named[2]))
    return Path(os.path.abspath(given)).name if os.path.exists(given) else given, resolve(given)


def _is_gguf(path: str) -> bool:
    return os.path.isfile(path) or (path.lower().endswith(".gguf") and not os.path.isdir(path))


def task_of(path: str) -> Task:
    if _is_gguf(path):
        if path.startswith(("/", ".")) or path.count("/") < 2 or os.path.isdir(Path(path).parent):
            os.stat(path)
        return "generation"
    check_source(path)
    if module_folders(path) is not None:
        if (kind := pipeline_class(path)) not in _TASKS:
            raise ValueError(f"{path} is a {kind}. Use a SentenceTransformer or a CrossEncoder.")
        return _TASKS[kind]
    config = read_json(path, CONFIG_NAME) or {}
    architectures, family = config.get("architectures") or (), config.get("model_type", "")
    if any(each.endswith("ForSequenceClassification") for each in architectures):
        return "reranking"
    if BARE.get(family) in architectures or MASKED.get(family) in architectures:
        note(f"{path} has no modules.json, so its vectors are the plain mean of its tokens")
        return "embedding"
    return "generation"


def _base_named_by(path: str) -> str | None:
    """For an adapter without a model beside it, what it was trained on. Otherwise None."""
    if _is_gguf(path) or optional_file(path, CONFIG_NAME):
        return None
    config = read_json(path, ADAPTER_CONFIG_NAME)
    return None if config is None else str(config.get("base_model_name_or_path"))


def _is_quantized(path: str, task: Task) -> bool:
    subfolder = "" if task == "generation" else (module_folders(path) or [""])[0]
    has_config = _is_gguf(path) or optional_file(path, Path(subfolder, CONFIG_NAME).as_posix())
    return bool(has_config and stored_quantization(path, subfolder=subfolder or None))


def _estimated_bytes(path: str, task: Task, format: str | None) -> int:
    """Of the weights once they are loaded. What goes wrong here, the load itself will report."""
    with suppress(OSError, ValueError):
        if _is_gguf(path):
            if not os.path.isfile(path):
                owner, repository, name = path.split("/", 2)
                path = find_file(f"{owner}/{repository}", name, {}) or path
            file = Path(path)
            shards = re.sub(r"-\d{5}(?=-of-\d{5}\.gguf$)", "-*", glob.escape(file.name))
            return sum(each.stat().st_size for each in file.parent.glob(shards))
        if _base_named_by(path) is not None:
            return os.path.getsize(find_file(path, "adapter_model.safetensors", {}) or "")
        tensors = [t for name, t in read_checkpoint(path, {}).items() if TABLE_NAME not in name]
        if _is_quantized(path, task):
            return sum(tensor.nbytes for tensor in tensors)
        blocks = sum(tensor.numel() for tensor in tensors) // (PANEL_ROWS * GROUP_SIZE)
        return blocks * FORMATS[format or "int4"].block_bytes
    return 0


def generator_of(model: Any, tokenizer: Any, arguments: argparse.Namespace) -> Generator:
    return Generator(model, tokenizer, loading.drafting_options(arguments, tokenizer))


def _load(name: str, task: Task, arguments: argparse.Namespace) -> Generator | Retriever:
    if task == "generation":
        return generator_of(*loading.load_generator(arguments), arguments)
    pipeline = load_pipeline(arguments.model, task, arguments.format, arguments.trust_remote_code)
    return Retriever(name, pipeline, task, arguments.max_length)


def _load_adapter(path: str, is_trusted: bool, base: Generator) -> Generator:
    """An adapter may bring a tokenizer, for the sake of its chat template."""
    own = None if sees_images(base.model) else Origin(path, {}, is_trusted).tokenizer
    return Generator(with_adapter(base.model, path), own or base.tokenizer, base.drafting)


def _arguments_for(path: str, task: Task, arguments: argparse.Namespace) -> argparse.Namespace:
    """As if the command line named this model alone. --format is for the float checkpoints."""
    own = argparse.Namespace(**vars(arguments) | {"model": path})
    if own.tokenizer and (arguments.more or task != "generation"):
        raise ValueError("--tokenizer needs a single model, and one that generates text.")
    if not _is_quantized(path, task):
        own.format = own.format or (None if task == "generation" else RETRIEVAL_FORMAT)
    elif arguments.more:
        own.format = None
    elif own.format and task != "generation":
        raise ValueError(f"{path} is quantized already. Leave out --format.")
    return own


def first_arguments(arguments: argparse.Namespace) -> argparse.Namespace:
    """Of the model that --ranks splits."""
    return _arguments_for(name_and_path(arguments.model)[1], "generation", arguments)


def _attach_adapters(sources: list[Source], is_trusted: bool) -> None:
    """An adapter for which no base is served stays a model of its own."""
    generating = [each for each in sources if each.task == "generation"]
    trained_on = {each: base for each in generating if (base := _base_named_by(str(each.alias)))}
    bases = [each for each in generating if each not in trained_on]
    for adapter, base in trained_on.items():
        named = [s for s in bases if os.path.realpath(str(s.alias)) == os.path.realpath(base)]
        # The nearest before it may be a converted copy of the one that it names.
        before = [each for each in bases if sources.index(each) < sources.index(adapter)]
        for found in named[:1] or before[-1:]:
            note(f"{adapter.name} adapts {found.name}")
            adapter.base = found
            adapter.load = partial(_load_adapter, str(adapter.alias), is_trusted)


def _described(arguments: argparse.Namespace) -> list[Source]:
    """Reads configs only. With several models or a budget, it also sizes their files."""
    found, owns = list[Source](), list[argparse.Namespace]()
    for name, path in map(name_and_path, [arguments.model, *arguments.more]):
        if any(source.name == name for source in found):
            raise ValueError(f"Two models are called {name}. Give one as OTHER_NAME={path}.")
        owns.append(own := _arguments_for(path, task := task_of(path), arguments))
        found.append(source := Source(name, task, partial(_load, name, task, own), alias=path))
        if arguments.more or arguments.memory_budget:
            source.nbytes = _estimated_bytes(path, task, own.format)
    _attach_adapters(found, arguments.trust_remote_code)
    drafted = next((s for s in found if s.task == "generation" and s.base is None), None)
    if drafted is None and (arguments.draft or arguments.mtp):
        raise ValueError("--draft and --mtp need a model that generates text. Leave them out.")
    for source, own in zip(found, owns, strict=True):
        own.ranks = 1
        if source is not drafted:
            own.draft, own.mtp = None, False if own.mtp is False else None
    return found


@contextmanager
def sources(arguments: argparse.Namespace) -> Iterator[list[Source]]:
    """With --ranks, the first model is loaded and split. The ranks end with the block."""
    first, *others = found = _described(arguments)
    if arguments.ranks == 1:
        yield found
        return
    if first.task != "generation":
        raise ValueError("--ranks splits the first model. Put one that generates text first.")
    if first.base or any(each.base is first for each in others):
        raise ValueError(
            "With --ranks, an adapter cannot share the split model's weights. Serve the adapter "
            "without naming its base, or leave out --ranks."
        )
    with ranks.generator(own := first_arguments(arguments)) as loaded:
        generator = generator_of(*loaded, own)
        first.load, first.is_resident = lambda: generator, True
        yield found
