"""The short input that shows which channels of each layer matter."""

import inspect
from typing import Any

import torch
from jinja2 import TemplateError
from torch import nn

_QUESTION = (
    "Why do ships made of steel float? Answer briefly, then show a small program.\n"
    "请用中文再解释一遍。"
)
_ANSWER = """A hull pushes aside water that weighs as much as the whole ship, so its *average* \
density matters, not the metal's. In 1843 a 98-metre iron liner surprised crowds who expected her \
to sink. "It's the air inside," an engineer told them.

```python
def draught(mass_kg: float, area: float, rho=1025.0):
    # depth below the waterline, in metres
    if area <= 0:
        raise ValueError(f"bad area: {area}")
    return mass_kg / (rho * area)
```

1. For 3,600 tonnes on 750 m², that gives 3600000 / (1025 × 750) ≈ 4.7 m.
2. Fresh water is lighter, so she sits 2.5% deeper.

船体排开的水和整条船一样重，所以它能浮起来。"""

_MOST_TOKENS = 384
_RANDOM_TOKENS = 256


def takes_text(model: nn.Module) -> bool:
    parameters = inspect.signature(model.forward).parameters
    # Gemma 4's assistant ignores its ids, and needs another model's keys and values.
    takes_ids = "input_ids" in parameters and "shared_kv_states" not in parameters
    return takes_ids and getattr(model, "main_input_name", None) == "input_ids"


def _text_ids(tokenizer: Any) -> list[int]:
    if getattr(tokenizer, "chat_template", None):
        messages = [
            {"role": "user", "content": _QUESTION},
            {"role": "assistant", "content": _ANSWER},
        ]
        try:
            return list(tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"])
        except TemplateError:
            pass  # A template made for other roles or contents: the bare text serves too.
    return list(tokenizer(text=f"{_QUESTION}\n\n{_ANSWER}")["input_ids"])


def own_window(model: Any, wanted: int) -> int:
    """`wanted` tokens, or as many as the model takes. RoBERTa reserves two positions."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    return min(wanted, positions - 2) if positions > 2 else wanted


def built_in_ids(model: Any, tokenizer: Any) -> torch.Tensor:
    """Without a tokenizer, they are seeded random token ids.

    Those still reveal the channels that are large for every token, and those of the first token.
    """
    if tokenizer is not None:
        return torch.tensor(_text_ids(tokenizer)[: own_window(model, _MOST_TOKENS)])
    generator = torch.Generator().manual_seed(0)
    vocabulary = model.get_input_embeddings().num_embeddings
    ids = torch.randint(vocabulary, (own_window(model, _RANDOM_TOKENS),), generator=generator)
    if isinstance(start := getattr(model.config.get_text_config(), "bos_token_id", None), int):
        ids[0] = start
    return ids


def call_inputs(model: Any, ids: torch.Tensor) -> dict[str, Any]:
    """Arguments for one forward call on ids [windows, tokens]."""
    ids = ids % model.get_input_embeddings().num_embeddings
    inputs: dict[str, Any] = {
        "input_ids": ids[None] if type(model).__name__.endswith("ForMultipleChoice") else ids
    }
    if getattr(model.config, "is_encoder_decoder", False):
        inputs["decoder_input_ids"] = ids
    if "use_cache" in inspect.signature(model.forward).parameters:
        inputs["use_cache"] = False
    return inputs
