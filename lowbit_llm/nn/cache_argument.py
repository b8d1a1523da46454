"""transformers renamed `past_key_values` to `cache` within the releases that we support."""

import dataclasses
import logging

from transformers.modeling_outputs import BaseModelOutputWithPast

_FIELDS = {field.name for field in dataclasses.fields(BaseModelOutputWithPast)}
CACHE_ARGUMENT = "cache" if "cache" in _FIELDS else "past_key_values"


def _is_not_the_rename_notice(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith("`past_key_values`/`cache_params` are deprecated")


def keep_old_name_quiet() -> None:
    """Programs that this package serves read `past_key_values`, and are not told off for it."""
    logging.getLogger("transformers.utils.generic").addFilter(_is_not_the_rename_notice)
