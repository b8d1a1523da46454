"""The server's Prometheus metrics, summed over its models."""

from collections.abc import Callable, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ..batching.job import Job
from ..batching.scheduler import Scheduler

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_SUMS: dict[str, tuple[str, Callable[[Scheduler], int]]] = {
    "replies_running": ("Replies that grow in each step", lambda each: each.running),
    "replies_waiting": ("Replies in the queue", lambda each: each.waiting),
    "preemptions": ("Replies put back for want of memory", lambda each: each.preemptions),
    "shared_pass_failures": (
        "Steps whose replies had to run one by one",
        lambda each: each.shared_pass_failures,
    ),
    "cache_bytes": (
        "KV caches in use or kept for their prefixes",
        lambda each: each.used_bytes + each.pool.idle_bytes,
    ),
}


class Metrics:
    def __init__(self, schedulers: Callable[[], Sequence[Scheduler]]) -> None:
        """`schedulers` gives those of the models that are loaded."""
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        ours: dict[str, Any] = {"namespace": "lowbit", "registry": self.registry}

        def add_sum(name: str, meaning: str, read: Callable[[Scheduler], int]) -> None:
            Gauge(name, meaning, **ours).set_function(lambda: sum(map(read, schedulers())))

        for name, (meaning, read) in _SUMS.items():
            add_sum(name, meaning, read)
        self.cache_budget = Gauge("cache_budget_bytes", "For all KV caches", **ours)
        self.model_bytes = Gauge("model_bytes", "Weights, or 0 if not loaded", ["model"], **ours)
        self.model_loads = Counter("model_loads", "Times that it was loaded", ["model"], **ours)
        self.refusals = Counter("refusals", "Requests refused", ["status"], **ours)
        self._replies = Counter("replies", "Replies ended", ["reason"], **ours)
        self._tokens = Counter("tokens", "Tokens of ended replies", ["kind"], **ours)
        self._passes = Counter("speculation_steps", "Passes of replies that draft", **ours)
        self.first_token = Histogram(
            "first_token_seconds", "From arrival to first token", buckets=_SECONDS, **ours
        )

    def count(self, job: Job) -> None:
        done = job.completion
        self._replies.labels(done.finish_reason).inc()
        self._passes.inc(done.speculation.steps)
        for kind, count in {
            "prompt": done.prompt_tokens,
            "cached": done.cached_tokens,
            "generated": len(done.token_ids),
            "drafted": done.speculation.drafted,
            "accepted": done.speculation.accepted,
        }.items():
            self._tokens.labels(kind).inc(count)
