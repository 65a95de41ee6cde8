"""A program on the GPU: one CUDA graph, in which each side stream is a branch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from rnnlm.backend.program import Array, Launch, Program

if TYPE_CHECKING:
    from rnnlm.backend.cuda.driver import Driver


@dataclass(frozen=True)
class Work:
    enqueue: Callable[[], None]  # on the current stream
    writes: Sequence[Array]
    reads: Sequence[Array]


def waits(launches: Sequence[Launch], address: Callable[[Array], int]) -> list[list[int]]:
    """For each launch, the launches on other branches that must end first because they share memory."""
    spans = []
    for index, launch in enumerate(launches):
        for writing, arrays in ((1, launch.work.writes), (0, launch.work.reads)):
            for array in arrays:
                length = array.itemsize + sum(
                    (n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)
                )
                spans.append((index, launch.branch, writing, address(array), address(array) + length))
    table = np.array(spans, np.int64)
    foreign = {branch: table[table[:, 1] != branch].T for branch in {launch.branch for launch in launches}}
    needed: list[dict[int, int]] = [{} for _ in launches]
    for index, branch, writing, start, end in spans:
        others, branches, written, starts, ends = foreign[branch]
        clashing = (others < index) & (starts < end) & (start < ends) & ((written | writing) > 0)
        for other, other_branch in zip(others[clashing].tolist(), branches[clashing].tolist(), strict=True):
            needed[index][other_branch] = max(other, needed[index].get(other_branch, -1))
    # A branch runs in order, so it need not wait twice for the same point.
    passed: dict[tuple[int, int], int] = {}
    result = []
    for launch, latest in zip(launches, needed, strict=True):
        fresh = {(launch.branch, b): i for b, i in latest.items() if i > passed.get((launch.branch, b), -1)}
        passed |= fresh
        result.append(list(fresh.values()))
    return result


class GraphProgram(Program):
    def __init__(self, driver: "Driver") -> None:
        super().__init__()
        self._driver = driver
        self._graphs: dict[tuple[str, ...], Callable[[], None]] = {}

    def run(self, *options: str) -> None:
        self._driver.activate()
        if options not in self._graphs:
            launches = self.chosen(options)
            if not launches:
                return
            self._graphs[options] = self._driver.capture(launches, waits(launches, self._driver.address))
        self._graphs[options]()


class TimedProgram(Program):
    """Launches one by one and times each, for --profile."""

    def __init__(self, driver: "Driver") -> None:
        super().__init__()
        self._driver = driver

    def run(self, *options: str) -> None:
        self._driver.activate()
        launches = self.chosen(options)
        for launch, seconds in zip(launches, self._driver.time_each(launches), strict=True):
            self._seconds[launch.section, launch.name] += seconds
