"""What a cache depends on: weights, adapter, kernels, and how the modules are put together."""

import hashlib
import inspect
import json
import uuid
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
import xxhash
from torch import nn

from ..formats.packed import HEADER_BYTES
from ..generation.runtime import LanguageModel, runtime_of
from ..kernels.library import active_isa, library_path
from ..models.vision_wrappers import encoder_modules
from ..nn.extend import stock_class
from ..private_names import global_forward_hooks

_BLOCK_WORDS = 128
# Their code depends only on the modules' attributes. transformers_modules is a checkpoint's own.
_KNOWN_PACKAGES = (
    "torch",
    "transformers",
    "transformers_modules",
    "kernels",
    "accelerate",
    "peft",
    "lowbit_llm",
)
_BOOKKEEPING = (vars(nn.Module()).keys() - {"training"}) | {"_is_hf_initialized"}
# Dynamic RoPE and LongRoPE rewrite these in a forward, from an `original_inv_freq` that stays.
_ROTARY_STATE = ("inv_freq", "max_seq_len_cached")
_PLAIN = int, float, str, type(None), torch.dtype


class Fingerprint(NamedTuple):
    weights: str
    adapter: str
    # Everything that changes the cached numbers without making it another model.
    kernels: str
    # What a user's hook or forward does can change unseen, so with one this is never the same.
    hooks: str = ""


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str, sort_keys=True).encode()).hexdigest()


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def _checksum(data: np.ndarray) -> str:
    return xxhash.xxh3_128_hexdigest(data.data)


def _checked_bytes(tensor: torch.Tensor) -> np.ndarray:
    """Copying from an accelerator is slow, so only the sums of rows and columns come back."""
    data = _bytes_of(tensor)
    if data.is_cpu:
        return data.numpy()
    whole = len(data) - len(data) % (8 * _BLOCK_WORDS)
    blocks = data[:whole].clone().view(torch.int64).view(-1, _BLOCK_WORDS)
    return torch.cat((blocks.sum(1), blocks.sum(0), data[whole:].long())).cpu().numpy()


def checksums(tensors: Iterable[torch.Tensor]) -> list[str]:
    """Of every byte, at the speed of memory: a model takes about as long as decoding one token."""
    arrays, threads = list(map(_checked_bytes, tensors)), torch.get_num_threads()
    found = [""] * len(arrays)

    def check_share(thread: int) -> None:
        found[thread::threads] = map(_checksum, arrays[thread::threads])

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(check_share, range(threads)))
    return found


def _portable_digest(tensor: torch.Tensor) -> str:
    """The same on every device and in every release, since saved chats know their model by it."""
    data = _bytes_of(tensor.cpu()).numpy()
    whole = len(data) - len(data) % (8 * _BLOCK_WORDS)
    sums = data[:whole].view("<u8").reshape(-1, _BLOCK_WORDS).sum(1, dtype="<u8")
    return hashlib.sha256(sums.tobytes() + data[whole:].tobytes()).hexdigest()


@cache
def library_digest() -> str:
    return hashlib.sha256(library_path().read_bytes()).hexdigest()


def _origin(function: Any) -> tuple[str, str]:
    """The module and name of the code that runs, which `functools.wraps` does not disguise."""
    while isinstance(function, partial):
        function = function.func
    if hasattr(function, "__globals__"):
        return function.__globals__.get("__name__", ""), function.__code__.co_name
    named = function if hasattr(function, "__name__") else type(function)
    return getattr(named, "__module__", None) or "torch", named.__name__


def _is_users(function: Any) -> bool:
    """Either the function or, under decorators such as `torch.no_grad`, what it wraps."""
    packages = {_origin(each)[0].partition(".")[0] for each in (function, inspect.unwrap(function))}
    return not packages.issubset(_KNOWN_PACKAGES)


class _Survey:
    """One walk over a model's modules: their places, classes, settings, tensors and hooks."""

    def __init__(self, model: nn.Module) -> None:
        self.tensors: dict[int, torch.Tensor] = {}  # by id
        self.has_users_code = False
        self._places: dict[int, int] = {}  # of those tensors, in the order in which they were met
        self._configs: dict[int, str] = {}
        self._classes: dict[type, object] = {}
        self._note_code(*global_forward_hooks())
        encoders = encoder_modules(model)
        self.structure = [
            (name, self._module(module, module in encoders))
            for name, module in model.named_modules(remove_duplicate=False)
        ]

    def _note_code(self, *functions: Any) -> None:
        self.has_users_code |= any(map(_is_users, functions))

    def _module(self, module: nn.Module, is_encoder: bool) -> list[Any]:
        members = vars(module)
        names = [n for n in members.keys() - _BOOKKEEPING if not n.startswith("_lowbit_")]
        if isinstance(module, transformers.PreTrainedModel):
            # Its other attributes record how it was loaded, or what its last call saw.
            settings = {"config", "forward", "training"}
            names = [n for n in names if n in settings or type(members[n]) in (int, float)]
        state = {name: members[name] for name in names} | module._parameters | module._buffers
        if any(kind in str(state.get("rope_type")) for kind in ("dynamic", "longrope")):
            names = [n for n in state if "original" in n or not n.endswith(_ROTARY_STATE)]
            state = {name: state[name] for name in names}
        if is_encoder:  # what it gave for an image is kept, whatever its code does later
            state = {name: value for name, value in state.items() if not callable(value)}
            return [stock_class(module).__qualname__, self._value(state)]
        self._note_code(*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        return [self._class_of(module), self._value(state)]

    def _class_of(self, module: nn.Module) -> object:
        if (kind := type(module)) not in self._classes:
            stock: Any = stock_class(module)
            self._note_code(stock.forward)
            self._classes[kind] = stock.__qualname__, _origin(kind.forward)
        return self._classes[kind]

    def _value(self, value: Any) -> Any:
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, torch.Tensor):
            self.tensors[id(value)] = value
            place = self._places.setdefault(id(value), len(self._places))
            return place, str(value.dtype), value.shape, value.is_cpu
        if isinstance(value, list | tuple):
            return list(map(self._value, value))
        if isinstance(value, dict):
            return [(str(key), self._value(value[key])) for key in sorted(value, key=str)]
        if isinstance(value, transformers.PreTrainedConfig):
            return self._config(value)
        if callable(value) and not isinstance(value, nn.Module | type):
            self._note_code(value)
            return _origin(value)
        return type(value).__name__

    def _config(self, config: Any) -> str:
        if id(config) not in self._configs:
            text = config.get_text_config(decoder=True)
            settings = text.to_dict() | {"attention": text._attn_implementation}
            settings["experts"] = getattr(text, "_experts_implementation", None)
            for key in ("_name_or_path", "architectures", "quantization_config", "dtype"):
                settings.pop(key, None)
            self._configs[id(config)] = digest(self._value(settings))
        return self._configs[id(config)]


def _header_if_packed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().view(-1)[:HEADER_BYTES] if tensor.dtype == torch.int8 else tensor


def _parameter_digests(
    model: LanguageModel, tensors: dict[int, torch.Tensor], checksum_by_id: dict[int, str]
) -> dict[str, str]:
    """Each is kept for as long as the tensor's checksum stays."""
    known = runtime_of(model).weight_digests
    previous, current, digests = known.value or {}, {}, {}
    for name, parameter in model.named_parameters():
        key = checksum_by_id[id(parameter)]
        digests[name] = current[key] = previous.get(key) or _portable_digest(tensors[id(parameter)])
    known.value = current
    return digests


def fingerprint(model: LanguageModel, is_for_a_file: bool = False) -> Fingerprint:
    """Reads every tensor, because a write through `.data` or numpy leaves no other trace.

    A rank must leave the others' weights unread. Except for a file, which any process may open, it
    goes by the checksums in their headers.
    """
    survey, ranks = _Survey(model), runtime_of(model).ranks
    tensors = survey.tensors
    if ranks and not is_for_a_file:
        tensors = {key: _header_if_packed(tensor) for key, tensor in tensors.items()}
    contents = checksums(tensors.values())
    digests = _parameter_digests(model, tensors, dict(zip(tensors, contents, strict=True)))
    adapters = [
        (name, module.active_adapters, module.disable_adapters, getattr(module, "scaling", None))
        for name, module in model.named_modules()
        if "_disable_adapters" in vars(module)  # PEFT's layers
    ]
    adapter_names = getattr(model, "peft_config", {})
    in_adapter = {name for name in digests if any(f".{each}." in name for each in adapter_names)}
    software = library_digest(), torch.__version__, transformers.__version__, active_isa()
    modes = runtime_of(model).cache_format, torch.is_autocast_enabled("cpu"), ranks and ranks.size
    return Fingerprint(
        # Without names, which transformers changes between releases.
        weights=digest(sorted(digests[name] for name in digests.keys() - in_adapter)),
        adapter=digest([adapters, sorted(digests[name] for name in in_adapter)]),
        kernels=digest([software, modes, survey.structure, contents]),
        hooks=uuid.uuid4().hex if survey.has_users_code else "",
    )
