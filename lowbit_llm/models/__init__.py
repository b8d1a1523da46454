"""One file per family in `families/`, named by `model_type`, and the patcher that reads them."""

import copyreg
import importlib
import pkgutil
from dataclasses import replace
from functools import cache

from . import families
from .family import Family


@cache
def family_names() -> tuple[str, ...]:
    return tuple(module.name for module in pkgutil.iter_modules(families.__path__))


@cache
def find_family(model_type: str) -> Family | None:
    if model_type not in family_names():
        return None
    family: Family = importlib.import_module(f"{families.__name__}.{model_type}").FAMILY
    return replace(family, model_type=model_type)


# A family holds functions without names, so a pickle or a copy of a model refers to it by its own.
copyreg.pickle(Family, lambda family: (find_family, (family.model_type,)))  # type: ignore[arg-type, return-value]
