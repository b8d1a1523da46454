"""The `quantization_config` of a low-bit model."""

from collections.abc import Iterable
from typing import Any

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..formats import find_format
from ..formats.packed import VERSION

METHOD = "lowbit_llm"


@register_quantization_config(METHOD)
class LowBitConfig(QuantizationConfigMixin):
    """What was asked for. Each packed weight names its own format."""

    def __init__(
        self,
        format: str = "int4",
        modules_to_not_convert: Iterable[str] | None = None,
        version: int = VERSION,
        quant_method: str = METHOD,
    ) -> None:
        names = modules_to_not_convert or []
        names = [names] if isinstance(names, str) else list(names)
        if not all(isinstance(name, str) and name for name in names):
            raise ValueError(f"modules_to_not_convert must list parts of module names: {names!r}")
        self.quant_method = quant_method
        self.version = version
        self.format = find_format(format).name
        self.modules_to_not_convert = names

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
