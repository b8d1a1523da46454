"""The `quantization_config` of a low-bit model."""

import copy
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from accelerate.utils import convert_file_size_to_int
from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import BitsAndBytesConfig, QuantizationConfigMixin

from ..formats import find_format
from ..formats.packed import VERSION

METHOD = "lowbit_llm"
Quality = Literal["default", "best"]


def size_in_bytes(budget: int | float | str | None, name: str) -> int | None:
    try:
        size = convert_file_size_to_int(budget.strip()) if isinstance(budget, str) else budget
        if size is None or (not isinstance(size, bool) and size >= 1):
            return None if size is None else int(size)
    except (ValueError, TypeError, OverflowError):
        pass
    raise ValueError(f'{name} must be bytes or a size such as "5 GB", not {budget!r}.')


@register_quantization_config(METHOD)
class LowBitConfig(QuantizationConfigMixin):
    """What was asked for. Each packed weight names its own format.

    `format` is None if the checkpoint's own rounding was kept and nothing else was rounded.
    `calibration` gives the source, length and digest of the text, but never the text itself.
    After a `memory_budget`, its "kl" is the divergence from the float model on another text.
    """

    def __init__(
        self,
        format: str | None = "int4",
        modules_to_not_convert: Iterable[str] | None = None,
        layer_formats: Mapping[str, str] | None = None,
        memory_budget: int | str | None = None,
        quality: Quality = "default",
        calibration: dict[str, Any] | None = None,
        version: int = VERSION,
        quant_method: str = METHOD,
    ) -> None:
        names = modules_to_not_convert or []
        names = [names] if isinstance(names, str) else list(names)
        if not all(isinstance(name, str) and name for name in names):
            raise ValueError(f"modules_to_not_convert must list parts of module names: {names!r}")
        patterns = layer_formats or {}
        if not isinstance(patterns, Mapping) or not all(isinstance(p, str) and p for p in patterns):
            raise ValueError('layer_formats must map name patterns to formats: {"v_proj": "int6"}.')
        if quality not in ("default", "best"):
            raise ValueError(f'quality must be "default" or "best", not {quality!r}.')
        self.quant_method = quant_method
        self.version = version
        self.format = None if format is None else find_format(format).name
        self.modules_to_not_convert = names
        self.layer_formats = {pattern: find_format(name).name for pattern, name in patterns.items()}
        self.memory_budget = size_in_bytes(memory_budget, "memory_budget")
        self.quality = quality
        self.calibration = calibration
        if quality == "best" or self.memory_budget:
            self.require_calibrated_format('quality="best" and memory_budget need')

    def require_calibrated_format(self, needers: str) -> None:
        if self.format is None or not find_format(self.format).rotated:
            raise ValueError(f"{needers} int2, int3, int4, int5 or int6, not {self.format}.")

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        # Checked first: a newer version may have fields and formats that this one lacks.
        if config_dict.get("version") != VERSION:
            raise ValueError(
                f"This checkpoint's config.json gives low-bit format version "
                f"{config_dict.get('version')!r}, and this lowbit_llm reads version {VERSION}. "
                "Upgrade lowbit_llm."
            )
        return super().from_dict(config_dict, *args, **kwargs)


def as_low_bit_config(config: Any) -> LowBitConfig | None:
    """A config of our own for one of ours, or for bitsandbytes'."""
    if isinstance(config, LowBitConfig):
        return copy.deepcopy(config)
    if not isinstance(config, BitsAndBytesConfig):
        return None
    is_nf4 = config.load_in_4bit and config.bnb_4bit_quant_type == "nf4"
    format = "nf4" if is_nf4 else "int4" if config.load_in_4bit else "int8"
    if not (config.load_in_4bit or config.load_in_8bit):
        raise ValueError("This BitsAndBytesConfig asks for nothing. Set its load_in_4bit.")
    warnings.warn(
        f"The BitsAndBytesConfig selects {format}, and its modules to skip. Its other settings "
        "belong to bitsandbytes' kernels, which are not used.",
        stacklevel=3,
    )
    # bitsandbytes leaves the head in float unless it is given a list.
    return LowBitConfig(format, config.llm_int8_skip_modules or ["lm_head"])
