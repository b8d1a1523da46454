"""Batch inference over Ray Data. It needs the `ray` extra."""

import os
from typing import Any

import torch

from .chat.generate_many import generate_many
from .checkpoints.foreign import stored_quantization
from .generation.runtime import origin_of
from .loading.auto import AutoModelForCausalLM
from .quantize.config import METHOD

__all__ = ["generate_dataset"]


class _Worker:
    def __init__(self, source: str, threads: int, column: str, options: dict[str, Any]) -> None:
        torch.set_num_threads(threads)
        self._model = AutoModelForCausalLM.load_low_bit(source)
        self._column, self._options = column, options

    def __call__(self, rows: Any) -> Any:
        prompts = rows[self._column].to_pylist()
        tokenizer = origin_of(self._model).tokenizer
        results = generate_many(self._model, tokenizer, prompts, progress=False, **self._options)
        for name in ("text", "finish_reason"):
            values = [getattr(result, name) for result in results]
            rows = rows.append_column(f"generated_{name}", [values])
        return rows


def generate_dataset(
    dataset: Any,
    checkpoint: str | os.PathLike[str],
    *,
    column: str = "prompt",
    workers: int = 1,
    cpus_per_worker: int = 1,
    batch_size: int = 64,
    **options: Any,
) -> Any:
    """A lazy dataset with the columns `generated_text` and `generated_finish_reason` added.

    Args:
        dataset: A `ray.data.Dataset`.
        checkpoint: What `save_low_bit` wrote, where every node can read it. Workers on one machine
            share its memory.
        column: Holds the prompts: texts to continue, or lists of messages.
        workers, cpus_per_worker: Each worker runs as many threads as it has CPUs.
        batch_size: Rows that a worker takes at once, and that are done again if it dies.
        **options: As for `generate_many`. With a `seed`, a row's text depends on that row alone.
    """
    from ray.data import ActorPoolStrategy

    source = os.path.abspath(checkpoint) if os.path.exists(checkpoint) else os.fspath(checkpoint)
    if stored_quantization(source).get("quant_method") != METHOD:
        raise ValueError(
            f"{checkpoint} is not a low-bit save. Run `lowbit-llm convert` once first."
        )
    if not isinstance(options.get("seed"), int | None):
        raise TypeError("seed must be one number, which every row starts from.")
    return dataset.map_batches(
        _Worker,
        fn_constructor_args=(source, cpus_per_worker, column, options),
        compute=ActorPoolStrategy(size=workers),
        num_cpus=cpus_per_worker,
        batch_size=batch_size,
        batch_format="pyarrow",
    )
