"""Each file has `ARCHITECTURES`: by `general.architecture`, a function that gives the Layout."""

import functools
import importlib
import pkgutil

from ..layout import Architecture


@functools.cache
def architectures() -> dict[str, Architecture]:
    files = (
        importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    )
    return {name: function for file in files for name, function in file.ARCHITECTURES.items()}
