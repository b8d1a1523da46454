"""The settings of a GGUF file's architecture, and those that can be left unread."""

import math
from typing import Any

from ..leftovers import UnsupportedError, any_of, refuse_settings
from .container import GGUFFile

_REQUIRED = object()
# Under the architecture's name. The tensors show the same, or the key serves a step outside the
# model. llama.cpp applies YaRN's two factors only to architectures that are not read here, and
# sections of rotary dimensions differ only at an image's positions.
_HARMLESS = any_of(r"""
    vocab_size(_unpadded)? tensor_data_layout pooling_type attention\.layer_norm_epsilon
    expert_(shared_)?feed_forward_length rope\.dimension_sections rope\.section_order
    rope\.scaling\.(finetuned|yarn_(attn_factor|ext_factor|beta_fast|beta_slow|truncate))
""")
# Elsewhere: who made the file and how, and advice on sampling. The tokenizer checks its own keys.
_NOTES = any_of(r"""
    (GGUF|general|split|quantize|imatrix|training|tokenizer)\..*
    (?!prism\.).*[._](version|at|date|time|timestamp|count|id)
""")


class Metadata:
    """Call it with a key, less the architecture's name."""

    def __init__(self, file: GGUFFile) -> None:
        self.file = file
        self.architecture: Any = file.metadata.get("general.architecture")

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self.by_layer(key, default)
        if isinstance(value, list) and value is not default:
            if len(set(value)) != 1:
                raise UnsupportedError(f"its {self.architecture}.{key} differs between layers")
            value = value[0]
        return self._checked(key, value)

    def _checked(self, key: str, value: Any) -> Any:
        limit = 2**31 if isinstance(value, int) else math.inf
        least = 1 if key.startswith("rope.freq_base") else 0
        if isinstance(value, int | float) and not least <= value < limit:
            raise ValueError(f"its {self.architecture}.{key} is {value}")
        return value

    def by_layer(self, key: str, default: Any = _REQUIRED) -> Any:
        """For a key that may hold a list."""
        value = self.file.metadata.get(f"{self.architecture}.{key}", default)
        if value is _REQUIRED:
            raise ValueError(f"it has no {self.architecture}.{key}")
        return value

    def of_layer(self, key: str, index: int | None, default: Any = _REQUIRED) -> Any:
        value = self.by_layer(key, default)
        return self._checked(key, value[index or 0] if isinstance(value, list) else value)

    def each_layer(self, key: str, default: Any = _REQUIRED) -> list[Any]:
        """A value for each layer, whether the key holds a list or one for all."""
        return [self.of_layer(key, index, default) for index in range(self.layers)]

    def require(self, key: str, *allowed: Any) -> None:
        """Refuses the key if it has another value."""
        if (value := self(key, allowed[0])) not in allowed:
            refuse_settings({f"{self.architecture}.{key}": value})

    def has(self, tensor: str) -> bool:
        return any(name.endswith(tensor) for name in self.file.tensors)

    def ignore(self, *keys: str) -> None:
        """For keys that the tensors overrule, or that make no difference to this architecture."""
        for key in keys:
            self.by_layer(key, None)

    def layers_with(self, tensor: str) -> list[bool]:
        return [f"blk.{index}.{tensor}" in self.file.tensors for index in range(self.layers)]

    def _size(self, tensor: str, axis: int) -> int:
        found = (each for name, each in self.file.tensors.items() if name.endswith(tensor))
        return next((int(each.shape[axis]) for each in found), 0)

    def rows(self, tensor: str) -> int:
        """Of the first matrix whose name ends so, or 0 without one."""
        return self._size(tensor, 1)

    def columns(self, tensor: str) -> int:
        return self._size(tensor, 0)

    @property
    def layers(self) -> int:
        """Without the blocks that predict further tokens, unless those are all that it has."""
        return int(self("block_count") - self("nextn_predict_layers", 0) or self("block_count"))

    @property
    def head_size(self) -> int:
        return int(
            self("attention.key_length", None)
            or self("embedding_length") // max(self.each_layer("attention.head_count"))
        )

    def refuse_leftovers(self) -> None:
        """Of the keys that nothing has read, those that ask for more than Llama does."""
        size, prefix = self.head_size, f"{self.architecture}."
        plain = {
            "attention.causal": True,
            "attention.rope_pattern": True,
            "attention.scale": size**-0.5,
            "attention.value_length": size,
            "rope.dimension_count": size,
            "rope.freq_base_swa": self.by_layer("rope.freq_base", 10000.0),
            "rope.scaling.attn_factor": 1,
            "embedding_length_out": self("embedding_length"),
            "expert_gating_func": 1,  # softmax
            **dict.fromkeys(("embedding_scale", "residual_scale", "logit_scale"), 1),
            **dict.fromkeys(("expert_group_count", "expert_group_used_count"), 1),
            "expert_weights_scale": 1,
        }

        def is_harmless(name: str, value: Any) -> bool:
            key = name.removeprefix(prefix)
            if key == name:
                return isinstance(value, str) or bool(_NOTES.fullmatch(name))
            if _HARMLESS.fullmatch(key):
                return True
            values = set(value) if isinstance(value, list) else {value}
            if not any(values):  # zero switches a feature off
                return key not in ("attention.causal", "attention.rope_pattern")
            if any(isinstance(each, str) for each in values):
                return False
            if key == "attention.sliding_window":
                return bool(min(values) >= self("context_length"))
            return key in plain and all(math.isclose(v, plain[key], rel_tol=1e-6) for v in values)

        unread = self.file.metadata.leftovers()
        refuse_settings({n: value for n, value in unread.items() if not is_harmless(n, value)})
