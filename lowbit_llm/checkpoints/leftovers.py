"""Finds what a reader has left of a checkpoint, since that may change what the model computes."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

Value = TypeVar("Value")
_MOST_NAMED = 4


class UnsupportedError(ValueError):
    """The file may well be whole, so downloading it again would not help."""


class Recorded(dict[str, Value]):
    """Settings or tensors by name, which remember the names that were looked up."""

    def __init__(self, entries: Mapping[str, Value]) -> None:
        super().__init__(entries)
        self.used: set[str] = set()

    def __getitem__(self, name: str) -> Value:
        self.used.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def leftovers(self, harmless: re.Pattern[str] | None = None) -> dict[str, Value]:
        """What was not looked up, and whose whole name `harmless` does not match."""
        return {
            name: value
            for name, value in self.items()
            if name not in self.used and not (harmless and harmless.fullmatch(name))
        }


def any_of(patterns: str) -> re.Pattern[str]:
    """From regular expressions with white space between them."""
    return re.compile("|".join(patterns.split()))


def listed(names: Iterable[str]) -> str:
    """The first few, for a message."""
    names = sorted(names)
    rest = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(f"{name:.200}" for name in names[:_MOST_NAMED]) + rest


def refuse_settings(settings: Mapping[str, Any]) -> None:
    """Raises if there are any."""
    if settings:
        raise UnsupportedError(
            f"it sets {listed(f'{name}={value!r:.60}' for name, value in settings.items())}"
        )


def unsupported(source: str, problem: object) -> UnsupportedError:
    return UnsupportedError(
        f"Cannot read {source}: {problem}. lowbit_llm does not support that. Upgrade it, or load "
        "another version of the model, such as the original in float."
    )
