"""Times `generate` on random tokens."""

import time
from typing import Any

import torch

from ..nn.cache import PagedLayer
from ..nn.cache_argument import CACHE_ARGUMENT
from ..nn.stacks import stack_names, stack_shape


class Clock:
    """A streamer: it is given the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None: ...


def time_generate(model: Any, prompt_tokens: int, new_tokens: int) -> dict[str, float]:
    """Tokens per second, and the bytes of cache that a decode step reads on average."""
    ids = torch.randint(model.config.get_text_config().vocab_size, (1, prompt_tokens))
    clock, start = Clock(), time.perf_counter()
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=new_tokens,
        do_sample=False,
        eos_token_id=None,
        lookahead=0,
        streamer=clock,
        return_dict_in_generate=True,
    )
    layers = getattr(output.get(CACHE_ARGUMENT), "layers", [])
    shapes = [
        each.store.shape for each in layers if isinstance(each, PagedLayer) and each.index == 0
    ]
    return {
        "prefill": prompt_tokens / (clock.times[1] - start),
        "decode": (len(clock.times) - 2) / (clock.times[-1] - clock.times[1]),
        "cache_bytes": sum(shape.token_bytes for shape in shapes)
        * (prompt_tokens + new_tokens / 2),
    }


def streamed_bytes(model: Any) -> int:
    """The weights that one token reads: no idle experts, and no embedding but a tied one."""
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    stored = table._parameters["weight"]
    is_tied = head is not None and head._parameters["weight"] is stored
    chosen = getattr(model.config.get_text_config(), "num_experts_per_tok", 0)
    total = sum(parameter.nbytes for parameter in model.parameters()) - (
        0 if is_tied else stored.nbytes
    )
    for module in model.modules():
        for name in stack_names(module):
            count = stack_shape(module, name)[0]
            total -= module._parameters[name].nbytes * (count - chosen) // count
    return int(total)
