"""BigDL's timer."""

import time
from typing import Any

import psutil
import torch

from lowbit_llm.generation.timing import Clock

__all__ = ["BenchmarkWrapper"]


class _Relay(Clock):
    def __init__(self, streamer: Any) -> None:
        super().__init__()
        self._streamer, self._process = streamer, psutil.Process()
        self.tokens: list[int] = []
        self.peak = 0

    def put(self, value: torch.Tensor) -> None:
        super().put(value)
        self.tokens.append(value.shape[-1] if value.dim() == 2 else 1)
        self.peak = max(self.peak, self._process.memory_info().rss)
        if self._streamer is not None:
            self._streamer.put(value)

    def end(self) -> None:
        if self._streamer is not None:
            self._streamer.end()


class BenchmarkWrapper:
    """Stands for the model. After `generate`, without beams, it has these, in seconds:

    `encoder_time` until decoding starts, `first_cost` from there to the first token, and
    `rest_cost_mean` per later token. `peak_memory` is the process's resident memory, in GiB.
    """

    def __init__(self, model: Any, do_print: bool = False, verbose: bool = False) -> None:
        self.model, self._prints, self._is_verbose = model, do_print, verbose
        self.first_cost = self.rest_cost_mean = self.encoder_time = self.peak_memory = 0.0

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "model"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def generate(self, *args: Any, streamer: Any = None, **kwargs: Any) -> Any:
        clock, start = _Relay(streamer), time.perf_counter()
        output = self.model.generate(*args, streamer=clock, **kwargs)
        begun, first, last = clock.times[0], clock.times[1], clock.times[-1]
        self.encoder_time = begun - start if self.model.config.is_encoder_decoder else 0.0
        self.first_cost = first - start - self.encoder_time
        self.rest_cost_mean = (last - first) / max(1, sum(clock.tokens[2:]))
        self.peak_memory = clock.peak / 2**30
        if self._prints:
            memory = f", peak memory {self.peak_memory:.2f} GiB" if self._is_verbose else ""
            print(
                f"First token in {self.first_cost:.4f} s, "
                f"the rest in {self.rest_cost_mean:.4f} s each{memory}"
            )
        return output
