"""transformers' AutoTokenizer, after the checks that a model's folder gets."""

import os
from pathlib import Path
from typing import Any

import transformers

from ..checkpoints.atomic import finish_interrupted_save
from ..checkpoints.folder import check_source
from ..checkpoints.origin import tokenizer_options


class AutoTokenizer(transformers.AutoTokenizer):
    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str], *inputs: Any, **kwargs: Any
    ) -> Any:
        source, subfolder = pretrained_model_name_or_path, kwargs.get("subfolder")
        finish_interrupted_save(Path(source, subfolder or ""))
        check_source(source, subfolder)
        kwargs = tokenizer_options(os.fspath(source), kwargs) | kwargs
        return super().from_pretrained(source, *inputs, **kwargs)
