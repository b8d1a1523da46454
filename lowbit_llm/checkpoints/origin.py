"""Where a model came from, so that its tokenizer or processor can be saved with it."""

import os
import re
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoProcessor, AutoTokenizer, PreTrainedConfig
from transformers.utils import CONFIG_NAME, cached_file

from .folder import PROCESSOR_FILES, TOKENIZER_FILES, VOCABULARY_FILES, files_in

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.txt",
    "vocab.json",
)
_CONFIG_AND_CODE = re.compile(r"config\.json|\w+\.py")
_HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
# For some model types transformers ignores a saved tokenizer's class, and with it the way that it
# splits text. This field of a model's config says that the saved class is right.
KEEPS_TOKENIZER = "keeps_saved_tokenizer"


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those arguments of `from_pretrained` that say where files come from."""
    return {name: options[name] for name in _HUB_OPTIONS if options.get(name) is not None}


def find_file(source: str, name: str, options: dict[str, Any]) -> str | None:
    """The local path of a file in a folder or hub repository, if it has that file."""
    path: str | None = cached_file(
        source, name, _raise_exceptions_for_missing_entries=False, **hub_options(options)
    )
    return path


def tokenizer_options(source: str, options: dict[str, Any]) -> dict[str, Any]:
    """What AutoTokenizer needs besides `options`, to honour KEEPS_TOKENIZER."""
    with suppress(OSError):  # AutoTokenizer itself reports a source that it cannot read
        config, _ = PreTrainedConfig.get_config_dict(source, **hub_options(options))
        if config.get(KEEPS_TOKENIZER):
            return {"config": PreTrainedConfig()}
    return {}


def _stamp_of(path: str | Path) -> tuple[int, int]:
    """Changes when the file is written or replaced."""
    return (os.stat(path).st_ino, os.stat(path).st_mtime_ns) if os.path.exists(path) else (0, 0)


@dataclass
class Origin:
    """Tokenizers are slow to build, so one is loaded only when it is needed. A folder may have
    moved by then, or hold another model, so the bytes of its small files are kept from the start.
    """

    name: str
    hub_options: dict[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    given_tokenizer: Any = None
    gguf_path: str | None = None  # if the weights came from such a file

    def __post_init__(self) -> None:
        self._folder: Path | None = None
        self._kept: dict[str, bytes] = {}
        if os.path.isdir(self.name):
            self.name = os.path.abspath(self.name)
            folder = self._folder = Path(self.name, self.hub_options.get("subfolder", ""))
            kinds = TOKENIZER_FILES, VOCABULARY_FILES, PROCESSOR_FILES, _CONFIG_AND_CODE
            self._kept = {name: (folder / name).read_bytes() for name in files_in(folder, *kinds)}
        self._first_stamp = self._stamp()
        self._gguf_stamp = _stamp_of(self.gguf_path) if self.gguf_path else None

    def _stamp(self) -> tuple[int, int] | None:
        """Every save of a model writes its config anew."""
        if self._folder is None or not self._folder.is_dir():
            return None
        return _stamp_of(self._folder / CONFIG_NAME)

    def is_in(self, folder: Path) -> bool:
        return self._folder is not None and self._folder.resolve() == folder.resolve()

    def local_folder(self) -> Path | None:
        """For a hub name, the folder in the cache."""
        options = self.hub_options | {"local_files_only": True}
        with suppress(OSError):
            if self.name and (config := find_file(self.name, CONFIG_NAME, options)):
                return Path(config).parent
        return None

    def has_any(self, names: tuple[str, ...]) -> bool:
        """Whether the source still is this model's, and has one of these files."""
        if not self.name or self._stamp() != self._first_stamp:
            return False
        try:
            return any(find_file(self.name, name, self.hub_options) for name in names)
        except OSError:  # no longer, or never, a folder or repository
            return False

    @property
    def has_copies(self) -> bool:
        return bool(self._kept)

    @property
    def is_lost(self) -> bool:
        """Whether the model had a source, whose checkpoint can no longer be read."""
        if self.gguf_path:
            return (
                not os.path.isfile(self.gguf_path) or _stamp_of(self.gguf_path) != self._gguf_stamp
            )
        return (
            bool(self.name) and not os.path.isfile(self.name) and not self.has_any((CONFIG_NAME,))
        )

    @cached_property
    def _restored(self) -> tempfile.TemporaryDirectory[str]:
        """It lasts as long as the model, since some tokenizers copy their files when saved."""
        scratch = tempfile.TemporaryDirectory()
        for name, content in self._kept.items():
            path = Path(scratch.name, name)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content)
        return scratch

    def _load(self, auto_class: Any, names: tuple[str, ...]) -> Any:
        # Asked first because, without files, transformers builds a tokenizer with no vocabulary.
        if self.has_any(names):
            source, options = self.name, self.hub_options
        elif self._kept.keys() & names:
            source, options = self._restored.name, {}
        else:
            return None
        if auto_class is AutoTokenizer:
            options = options | tokenizer_options(source, options)
        return auto_class.from_pretrained(
            source, trust_remote_code=self.trust_remote_code, **options
        )

    @cached_property
    def tokenizer(self) -> Any:
        if self.given_tokenizer is not None:
            return self.given_tokenizer
        return self._load(AutoTokenizer, _TOKENIZER_FILES)

    def with_tokenizer(self, tokenizer: Any) -> "Origin":
        twin = object.__new__(Origin)
        vars(twin).update(vars(self), given_tokenizer=tokenizer, tokenizer=tokenizer)
        return twin

    @cached_property
    def processor(self) -> Any:
        return self._load(AutoProcessor, _PROCESSOR_FILES)

    def processor_files(self) -> dict[str, bytes]:
        """By name. They can be copied even where the processor cannot be built."""
        folder = self.local_folder() if self._folder is None else None
        if folder is None:
            return {
                name: kept for name, kept in self._kept.items() if PROCESSOR_FILES.fullmatch(name)
            }
        for name in (*_PROCESSOR_FILES, "video_preprocessor_config.json", "chat_template.json"):
            self.has_any((name,))  # downloads it
        return {name: (folder / name).read_bytes() for name in files_in(folder, PROCESSOR_FILES)}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Origin":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle carries no access token."""
        options = {key: value for key, value in self.hub_options.items() if key != "token"}
        return Origin, (
            self.name,
            options,
            self.trust_remote_code,
            self.given_tokenizer,
            self.gguf_path,
        )
