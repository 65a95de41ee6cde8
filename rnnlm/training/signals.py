"""Requests to stop: a scheduler's signal, Ctrl-C or the time limit.

No handler here raises. An exception would surface inside whichever library was running, as its own error.
"""

import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from rnnlm.errors import Stopped

TIME_LIMIT = "train.max_seconds"


def stop_error(reason: str) -> BaseException:
    if reason == signal.SIGINT.name:
        return KeyboardInterrupt()
    return Stopped(f"stopped by {reason}: run the same command again to continue")


def exit_on_signals() -> None:
    """For a process that only trains: while there is nothing to save, a signal ends it at once."""
    _install(_exit)


def _exit(number: int, frame: FrameType | None) -> None:
    if number == signal.SIGINT:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    # Past the buffers, which the signal may have caught in use.
    try:
        os.write(sys.stderr.fileno(), f"rnnlm: {stop_error(signal.Signals(number).name)}\n".encode())
    finally:
        os._exit(Stopped.exit_status)


def _install(handler: Callable[[int, FrameType | None], None]) -> dict[int, Any]:
    """Returns the former handlers. Python lets only the main thread have any."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    numbers = [signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    return {number: signal.signal(number, handler) for number in numbers}


class StopRequests:
    """Within `with`, notes each signal for the checkpointer to act on."""

    def __init__(self, max_seconds: float | None = None) -> None:
        self.deadline = time.perf_counter() + (max_seconds or math.inf)
        self.signal_name: str | None = None
        # While this is off, `exit_on_signals` holds, and so does Python's own answer to Ctrl-C.
        self.deferring = False

    def __enter__(self) -> "StopRequests":
        self._former_handlers: dict[int, Any] = {}
        self._former_handlers = _install(self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._former_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def reason(self, heed_time_limit: bool) -> str | None:
        overdue = heed_time_limit and time.perf_counter() >= self.deadline
        return self.signal_name or (TIME_LIMIT if overdue else None)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.signal_name = self.signal_name or signal.Signals(number).name
        former = self._former_handlers.get(number)
        if not self.deferring and former in (_exit, signal.default_int_handler):
            former(number, frame)
