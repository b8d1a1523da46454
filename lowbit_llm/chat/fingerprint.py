"""What a cache depends on: weights, adapter and kernels."""

import hashlib
import json
from functools import cache
from typing import Any, NamedTuple

import torch
import transformers

from ..kernels.library import active_isa, library_path
from ..nn.extend import Transient

_BLOCK_WORDS = 128


class Fingerprint(NamedTuple):
    weights: str
    adapter: str
    # Everything that changes the cached numbers without making it another model.
    kernels: str


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str, sort_keys=True).encode()).hexdigest()


def _tensor_digest(tensor: torch.Tensor) -> str:
    """Saved chats store this. Blocks are summed first, which runs at the speed of memory."""
    data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    whole = len(data) - len(data) % (8 * _BLOCK_WORDS)
    sums = data[:whole].view("<u8").reshape(-1, _BLOCK_WORDS).sum(1, dtype="<u8")
    return hashlib.sha256(sums.tobytes() + data[whole:].tobytes()).hexdigest()


@cache
def _library_digest() -> str:
    return hashlib.sha256(library_path().read_bytes()).hexdigest()


def _parameter_digests(model: Any) -> dict[str, str]:
    """Each is kept until its tensor is replaced or written to."""
    known = vars(model).setdefault("_lowbit_digests", Transient())
    previous, current, digests = known.value or {}, {}, {}
    for name, parameter in model.named_parameters():
        key = name, parameter.data_ptr(), 0 if parameter.is_inference() else parameter._version
        digests[name] = current[key] = previous.get(key) or _tensor_digest(parameter)
    known.value = current
    return digests


def fingerprint(model: Any) -> Fingerprint:
    digests = _parameter_digests(model)
    adapters = [
        (name, module.active_adapters, module.disable_adapters, getattr(module, "scaling", None))
        for name, module in model.named_modules()
        if "_disable_adapters" in vars(module)  # PEFT's layers
    ]
    adapter_names = getattr(model, "peft_config", {})
    in_adapter = {name for name in digests if any(f".{each}." in name for each in adapter_names)}
    settings = {
        key: value
        for key, value in model.config.get_text_config(decoder=True).to_dict().items()
        if key not in ("_name_or_path", "architectures", "quantization_config", "dtype")
    }
    software = _library_digest(), torch.__version__, transformers.__version__
    return Fingerprint(
        # Without names, which transformers changes between releases.
        weights=_digest(sorted(digests[name] for name in digests.keys() - in_adapter)),
        adapter=_digest([adapters, sorted(digests[name] for name in in_adapter)]),
        kernels=_digest(
            [
                software,
                active_isa(),
                getattr(model, "_lowbit_cache_format", None),
                sorted(settings.items()),
            ]
        ),
    )
