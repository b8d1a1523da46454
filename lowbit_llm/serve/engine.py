"""The one thread that computes for all models, and each generating model's queue on it."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from ..batching.background import Result, fulfil
from ..batching.job import Job
from ..batching.scheduler import Scheduler
from ..kernels.threads import thread_count
from .metrics import Metrics
from .protocol import ApiError


class Worker:
    """Gives each busy scheduler a step in turn, and runs one call after each round.

    Every step uses all cores, so a thread for each model would only make them wait for each other.
    """

    def __init__(self) -> None:
        # Replaced and never changed, since other threads read it. The most recently used is first.
        self.engines: tuple[Engine, ...] = ()
        self.metrics = Metrics(lambda: [engine.scheduler for engine in self.engines])
        self._calls: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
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

    def require_running(self) -> None:
        if self._is_stopping or not self._thread.is_alive():
            raise self._stopped()

    def remove(self, engine: "Engine") -> None:
        self.engines = tuple(each for each in self.engines if each is not engine)

    def wake(self, engine: "Engine") -> None:
        """For an engine that has new jobs."""
        self.engines = engine, *(each for each in self.engines if each is not engine)
        self._has_work.set()

    def call(self, function: Callable[[], Result]) -> Future[Result]:
        """Replies stand still while it runs, so it should be short."""
        self.require_running()
        future: Future[Result] = Future()
        self._calls.append((future, function))
        self._has_work.set()
        return future

    def stop(self) -> None:
        """Ends the open replies and calls with an error, after the current step."""
        self._is_stopping = True
        self._has_work.set()
        self._thread.join()

    def _step(self, scheduler: Scheduler) -> None:
        """All share one cache budget, from which the others' finished caches give way first."""
        others = [each.scheduler for each in self.engines if each.scheduler is not scheduler]
        scheduler.others_bytes = sum(other.used_bytes for other in others)
        scheduler.step()
        taken = scheduler.others_bytes + scheduler.used_bytes + scheduler.pool.idle_bytes
        for other in others:
            other.pool.leave_room(taken)
            taken += other.pool.idle_bytes

    def _round(self) -> bool:
        """Says whether there was any work."""
        schedulers = (engine.scheduler for engine in self.engines)
        busy = [each for each in schedulers if each.running or each.waiting]
        for scheduler in busy:
            self._step(scheduler)
        if has_call := bool(self._calls):
            fulfil(*self._calls.popleft())
        return has_call or bool(busy)

    def _run(self, threads: int) -> None:
        torch.set_num_threads(threads)
        try:
            while not self._is_stopping:
                self._has_work.clear()
                if not self._round() and not self._is_stopping:
                    self._has_work.wait()
        finally:
            for job in [job for engine in self.engines for job in list(engine.open_jobs)]:
                job.end("error", self._stopped())
            for future, _ in list(self._calls):
                if future.set_running_or_notify_cancel():
                    future.set_exception(self._stopped())


class Engine:
    def __init__(self, scheduler: Scheduler, max_replies: int, worker: Worker) -> None:
        """`max_replies` may be running or waiting."""
        self.scheduler, self.metrics, self._worker = scheduler, worker.metrics, worker
        self._max_replies, self.open_jobs = max_replies, set[Job]()

    def require_room(self, replies: int, promised: int = 0) -> None:
        """`promised` places are for requests that have not been submitted yet."""
        self._worker.require_running()
        if replies > self._max_replies:
            message = (
                f"The request asks for {replies} replies, and this server holds "
                f"{self._max_replies} at most. Lower n, or send fewer prompts."
            )
            raise ApiError(400, message, "n")
        if len(self.open_jobs) + promised + replies > self._max_replies:
            message = f"The server holds {self._max_replies} replies at most. Try again later."
            raise ApiError(429, message, code="rate_limit_exceeded")

    def submit(self, jobs: Sequence[Job]) -> None:
        """Each job's listener must call `release`."""
        self.require_room(len(jobs))
        self.open_jobs.update(jobs)
        for job in jobs:
            self.scheduler.submit(job)
        self._worker.wake(self)

    def release(self, job: Job) -> None:
        self.open_jobs.discard(job)
        self.metrics.count(job)
