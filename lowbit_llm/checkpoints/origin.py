"""Where a model came from, so that its tokenizer or processor can be saved with it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from transformers import AutoProcessor, AutoTokenizer
from transformers.utils import cached_file

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.txt")
_HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those arguments of `from_pretrained` that say where files come from."""
    return {name: options[name] for name in _HUB_OPTIONS if options.get(name) is not None}


def find_file(source: str, name: str, options: dict[str, Any]) -> str | None:
    """The local path of a file in a folder or hub repository, if it has that file."""
    path: str | None = cached_file(
        source, name, _raise_exceptions_for_missing_entries=False, **hub_options(options)
    )
    return path


@dataclass
class Origin:
    name: str
    hub_options: dict[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    given_tokenizer: Any = None

    def has_any(self, names: tuple[str, ...]) -> bool:
        # Asked first because, without files, transformers builds a tokenizer with no vocabulary.
        try:
            return bool(self.name) and any(find_file(self.name, n, self.hub_options) for n in names)
        except OSError:  # no longer, or never, a folder or repository
            return False

    def _load(self, auto_class: Any, names: tuple[str, ...]) -> Any:
        if not self.has_any(names):
            return None
        return auto_class.from_pretrained(
            self.name, trust_remote_code=self.trust_remote_code, **self.hub_options
        )

    @cached_property
    def tokenizer(self) -> Any:
        if self.given_tokenizer is not None:
            return self.given_tokenizer
        return self._load(AutoTokenizer, _TOKENIZER_FILES)

    @cached_property
    def processor(self) -> Any:
        return self._load(AutoProcessor, _PROCESSOR_FILES)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Origin":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle carries no access token."""
        options = {key: value for key, value in self.hub_options.items() if key != "token"}
        return Origin, (self.name, options, self.trust_remote_code, self.given_tokenizer)
