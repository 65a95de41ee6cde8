"""A recorded sequence of operations on fixed buffers, to be run many times."""

import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

Array = Any  # a two-dimensional NumPy or CuPy array
Timings = defaultdict[tuple[str, str], float]  # seconds by (section, operation)


@dataclass(frozen=True)
class Launch:
    """One recorded operation."""

    work: Any  # a callable, or whatever the back end's own Program runs
    name: str
    section: str
    option: str | None  # runs only when `run` is given this word
    branch: int  # 0 is the critical path; the rest may overlap with it


class Program:
    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self._seconds: Timings = defaultdict(float)

    def chosen(self, options: tuple[str, ...]) -> list[Launch]:
        return [launch for launch in self.launches if launch.option is None or launch.option in options]

    def run(self, *options: str) -> None:
        # A diverged run is caught by its loss, not by a warning from every operation.
        with np.errstate(all="ignore"):
            for launch in self.chosen(options):
                started = time.perf_counter()
                launch.work()
                self._seconds[launch.section, launch.name] += time.perf_counter() - started

    def seconds(self) -> Timings:
        """Time spent so far. Empty where operations are not timed."""
        return self._seconds.copy()
