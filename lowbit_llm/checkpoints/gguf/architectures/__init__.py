"""Each file has `ARCHITECTURES`: by `general.architecture`, a function that gives the Layout.

Its `MODEL_TYPES` name the text models of transformers that the converter writes as those.
"""

import functools
import importlib
import pkgutil
from types import ModuleType

from ..layout import Architecture


def _files() -> list[ModuleType]:
    return [importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)]


@functools.cache
def architectures() -> dict[str, Architecture]:
    return {name: function for file in _files() for name, function in file.ARCHITECTURES.items()}


def model_types() -> set[str]:
    """Those whose GGUF files load, some as another type that computes the same."""
    return {name for file in _files() for name in file.MODEL_TYPES}
