"""Requests to stop: a scheduler's signal, Ctrl-C or the time limit."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from rnnlm.errors import Stopped

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT)
TIME_LIMIT = "train.max_seconds"


def stop_error(reason: str) -> BaseException:
    if reason == signal.SIGINT.name:
        return KeyboardInterrupt()
    return Stopped(f"stopped by {reason}: run the same command again to continue")


def exit_on_signals() -> None:
    StopRequests().__enter__()


class StopRequests:
    """Within `with`, a signal raises at once, except within `deferred`, where there is work to save first."""

    def __init__(self, max_seconds: float | None = None) -> None:
        self.deadline = time.perf_counter() + (max_seconds or math.inf)
        self._signal_name: str | None = None
        self._deferring = False

    def __enter__(self) -> "StopRequests":
        # Python lets only the main thread handle signals.
        numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        self._former_handlers = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._former_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._deferring = True
        yield
        self._deferring = False
        if self._signal_name:
            raise stop_error(self._signal_name)

    def reason(self, heed_time_limit: bool) -> str | None:
        overdue = heed_time_limit and time.perf_counter() >= self.deadline
        return self._signal_name or (TIME_LIMIT if overdue else None)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._signal_name = signal.Signals(number).name
        if not self._deferring:
            raise stop_error(self._signal_name)
