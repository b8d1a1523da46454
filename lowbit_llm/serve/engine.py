"""The thread that steps the scheduler, and its Prometheus metrics."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ..batching.job import Job
from ..batching.scheduler import Scheduler
from ..kernels.threads import thread_count
from .protocol import ApiError

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self, scheduler: Scheduler) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        ours: dict[str, Any] = {"namespace": "lowbit", "registry": self.registry}
        pool = scheduler.pool
        for name, meaning, read in (
            ("replies_running", "Replies that grow in each step", lambda: scheduler.running),
            ("replies_waiting", "Replies in the queue", lambda: scheduler.waiting),
            ("preemptions", "Replies put back for want of memory", lambda: scheduler.preemptions),
            (
                "shared_pass_failures",
                "Steps whose replies had to run one by one",
                lambda: scheduler.shared_pass_failures,
            ),
            ("cache_budget_bytes", "For all KV caches", lambda: pool.budget),
            (
                "cache_bytes",
                "KV caches in use or kept for their prefixes",
                lambda: scheduler.used_bytes + pool.idle_bytes,
            ),
        ):
            Gauge(name, meaning, **ours).set_function(read)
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


class Engine:
    def __init__(self, scheduler: Scheduler, max_replies: int) -> None:
        """`max_replies` may be running or waiting."""
        self.scheduler, self.metrics = scheduler, Metrics(scheduler)
        self._max_replies, self._open = max_replies, set[Job]()
        self._has_work = threading.Event()
        self._is_stopping = False
        self._thread = threading.Thread(
            target=self._run, args=[thread_count()], name="scheduler", daemon=True
        )
        self._thread.start()

    def _stopped(self) -> ApiError:
        if self._is_stopping:
            return ApiError(503, "The server is shutting down. Send the request again later.")
        return ApiError(503, "The scheduler has stopped. Restart the server.")

    def require_room(self, replies: int, promised: int = 0) -> None:
        """`promised` places are for requests that have not been submitted yet."""
        if self._is_stopping or not self._thread.is_alive():
            raise self._stopped()
        if replies > self._max_replies:
            message = (
                f"The request asks for {replies} replies, and this server holds "
                f"{self._max_replies} at most. Lower n, or send fewer prompts."
            )
            raise ApiError(400, message, "n")
        if len(self._open) + promised + replies > self._max_replies:
            message = f"The server holds {self._max_replies} replies at most. Try again later."
            raise ApiError(429, message, code="rate_limit_exceeded")

    def submit(self, jobs: Sequence[Job]) -> None:
        """Each job's listener must call `release`."""
        self.require_room(len(jobs))
        self._open.update(jobs)
        for job in jobs:
            self.scheduler.submit(job)
        self._has_work.set()

    def release(self, job: Job) -> None:
        self._open.discard(job)
        self.metrics.count(job)

    def stop(self) -> None:
        """Ends the open replies with an error, after the current step."""
        self._is_stopping = True
        self._has_work.set()
        self._thread.join()

    def _run(self, threads: int) -> None:
        torch.set_num_threads(threads)
        try:
            while not self._is_stopping:
                self._has_work.clear()
                if self.scheduler.running or self.scheduler.waiting:
                    self.scheduler.step()
                elif not self._is_stopping:
                    self._has_work.wait()
        finally:
            for job in list(self._open):
                job.end("error", self._stopped())
