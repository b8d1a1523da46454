"""Times `generate` on random tokens."""

import time

import torch
from torch import nn

from ..nn.batch_view import BatchView
from ..nn.cache_argument import CACHE_ARGUMENT
from ..nn.stacks import stack_names, stack_shape
from ..state.layout import Layout
from .runtime import LanguageModel


class Clock:
    """A streamer: it is given the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None: ...


def _read_bytes(layout: Layout, tokens: int) -> int:
    pools = layout.pools.items()
    in_pages = sum(shape.token_bytes * min(tokens, kv.window or tokens) for kv, shape in pools)
    return in_pages + 4 * layout.state_floats


def time_generate(model: LanguageModel, prompt_tokens: int, new_tokens: int) -> dict[str, float]:
    """Tokens per second, and the bytes of cache that a decode step reads on average."""
    ids = torch.randint(model.config.get_text_config().vocab_size, (1, prompt_tokens))
    ids, clock, start = ids.to(model.device), Clock(), time.perf_counter()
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
    batches = {
        layer.batch
        for layer in getattr(output.get(CACHE_ARGUMENT), "layers", [])
        if isinstance(layer, BatchView)
    }
    return {
        "prefill": prompt_tokens / (clock.times[1] - start),
        "decode": (len(clock.times) - 2) / (clock.times[-1] - clock.times[1]),
        "cache_bytes": sum(
            _read_bytes(batch.layout, prompt_tokens + new_tokens // 2) for batch in batches
        ),
    }


def streamed_bytes(model: LanguageModel) -> int:
    """The weights that one token reads: no idle experts, and no embedding but a tied one."""
    config, head = model.config.get_text_config(), model.get_output_embeddings()
    tables = [
        each._parameters.get("weight") for each in model.modules() if isinstance(each, nn.Embedding)
    ]
    idle = {id(table) for table in tables} - {id(head and head._parameters["weight"])}
    total = sum(parameter.nbytes for parameter in model.parameters() if id(parameter) not in idle)
    chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", 0)
    for module in model.modules():
        for name in stack_names(module):
            count, stack = stack_shape(module, name)[0], module._parameters[name]
            assert stack is not None
            total -= stack.nbytes * (count - chosen) // count
    return int(total)
