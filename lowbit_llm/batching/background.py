"""Work beside the thread that computes."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


def fulfil(future: Future[Result], function: Callable[[], Result]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)


def in_background(function: Callable[[], Result]) -> Future[Result]:
    """On a new thread. A lasting one would keep OpenMP threads of its own, and once there are more
    of those than cores, all of them sleep at each barrier instead of spinning."""
    future: Future[Result] = Future()
    threading.Thread(target=fulfil, args=(future, function), daemon=True).start()
    return future
