"""Keeps Python's cycle collector out of the start-up."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    """Importing torch and transformers makes half a million objects that never die, and the
    collector would spend a quarter of that time scanning them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled and not gc.get_freeze_count():
            # Moves them to the oldest generation without a scan, unless that would thaw others'.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
