"""transformers' `pipeline`, with the low-bit arguments of our Auto classes."""

import inspect
import os
from typing import Any

import transformers

from ..checkpoints.foreign import stored_quantization
from ..generation.runtime import origin_of
from ..private_names import preprocessors_of
from . import auto

_SHARED = "device_map", "dtype", "revision", "token", "trust_remote_code"


def pipeline(task: str | None = None, model: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Takes `load_in_4bit` and its like directly, or in `model_kwargs`."""
    kwargs |= dict(
        zip(list(inspect.signature(transformers.pipeline).parameters)[2:], args, strict=False)
    )
    ours = inspect.signature(auto.AutoModel.from_pretrained).parameters.keys() - {"tokenizer"}
    options = dict(kwargs.pop("model_kwargs", None) or {})
    options |= {name: kwargs.pop(name) for name in ours & kwargs.keys()}
    is_named, asked = isinstance(model, str | os.PathLike), sorted(options.keys() & ours)
    if asked and not is_named:
        raise ValueError(f"{asked[0]} needs the name or the folder of a model. Pass model=.")
    shared = {name: kwargs[name] for name in _SHARED if name in kwargs}
    if not asked and not (is_named and stored_quantization(model, **shared | options)):
        return transformers.pipeline(task, model, model_kwargs=options, **kwargs)
    task = task or transformers.pipelines.get_task(os.fspath(model), kwargs.get("token"))
    # As there, the first of the task's classes that knows this kind of model loads it.
    definition = transformers.pipelines.check_task(task)[1]
    *others, last = definition["pt"]
    if others:
        config = transformers.AutoConfig.from_pretrained(
            model, **{name: value for name, value in shared.items() if name != "device_map"}
        )
        last = next((each for each in others if type(config) in each._model_mapping), last)
    loaded = auto.transformers_name(last.__name__).from_pretrained(model, **shared | options)
    kwargs = {name: value for name, value in kwargs.items() if name not in ("device_map", "dtype")}
    if origin_of(loaded).gguf_path:
        kwargs.setdefault("tokenizer", origin_of(loaded).tokenizer)
    # Given a model that is loaded, it no longer knows where to look for these.
    for name in preprocessors_of(kwargs.get("pipeline_class") or definition["impl"]):
        kwargs.setdefault(name, os.fspath(model))
    return transformers.pipeline(task, loaded, **kwargs)
