"""transformers renamed `past_key_values` to `cache` within the releases that we support."""

import dataclasses
import inspect
import logging
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn
from transformers.modeling_outputs import BaseModelOutputWithPast

_FIELDS = {field.name for field in dataclasses.fields(BaseModelOutputWithPast)}
CACHE_ARGUMENT = "cache" if "cache" in _FIELDS else "past_key_values"


def _is_not_the_rename_notice(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith("`past_key_values`/`cache_params` are deprecated")


def keep_old_name_quiet() -> None:
    """Programs that this package serves read `past_key_values`, and are not told off for it."""
    logging.getLogger("transformers.utils.generic").addFilter(_is_not_the_rename_notice)
    warnings.filterwarnings("ignore", "`past_key_values` is deprecated", FutureWarning)


def with_new_name(kwargs: dict[str, Any]) -> dict[str, Any]:
    if "past_key_values" in kwargs and kwargs.get(CACHE_ARGUMENT) is None:
        kwargs[CACHE_ARGUMENT] = kwargs.pop("past_key_values")
    return kwargs


@cache
def cache_argument_of(forward: Callable[..., Any]) -> str:
    """A checkpoint's own code may know only an old name. Mamba's was `cache_params`."""
    known = inspect.signature(forward).parameters
    old_names = (name for name in ("past_key_values", "cache_params") if name in known)
    return next(old_names, CACHE_ARGUMENT)


class TakesOldCacheName(nn.Module):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if cache_argument_of(type(self).forward) == CACHE_ARGUMENT:
            kwargs = with_new_name(kwargs)
        return super().__call__(*args, **kwargs)
