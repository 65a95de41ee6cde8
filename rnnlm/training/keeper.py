"""When to checkpoint, and stopping with nothing lost."""

import copy
import functools
import time
from dataclasses import replace

from rnnlm.config.parse import CHECKPOINT
from rnnlm.training.checkpoint import Checkpoint, gather_arrays
from rnnlm.training.learner import Learner
from rnnlm.training.run_directory import RunDirectory
from rnnlm.training.signals import StopRequests, stop_error
from rnnlm.training.workers import Workers
from rnnlm.training.writer import Writer

LOOK_SECONDS = 1.0


class Keeper:
    """`live` is a checkpoint without arrays, whose progress the loop advances. All workers call alike."""

    def __init__(
        self,
        live: Checkpoint,
        learner: Learner,
        directory: RunDirectory,
        workers: Workers,
        stop: StopRequests,
    ) -> None:
        self._live, self._learner, self._directory = live, learner, directory
        self._workers, self._stop = workers, stop
        self._writer = Writer()
        self._interval = live.config.train.checkpoint_seconds
        self._next_save = time.perf_counter() + self._interval
        self._first_place = self._saved_place = self._place()
        self._next_look = 0.0

    def is_due(self) -> bool:
        """Whether the loop should call `look`."""
        return time.perf_counter() >= self._next_look

    def look(self) -> None:
        """Within an epoch: stop if asked to, and checkpoint if it is time."""
        self.stop_if_asked()
        now = time.perf_counter()
        # Every look asks the writer, so that a failed write ends the run soon.
        if self._workers.any(not self._writer.backlog() and now >= self._next_save and self._workers.leads):
            self._save()
        self._next_look = min(now + min(LOOK_SECONDS, self._interval), self._stop.deadline)

    def end_epoch(self) -> None:
        """A checkpoint that brings no model is not worth queueing behind a busy disk."""
        idle = self._workers.leads and not self._writer.backlog()
        if self._workers.any(idle or bool(self._directory.models_due(self._live.progress))):
            self._save()

    def stop_if_asked(self) -> None:
        # However short the time limit, each job gets something done.
        own_reason = self._stop.reason(heed_time_limit=self._place() != self._first_place)
        if reason := next(filter(None, self._workers.gather(own_reason)), None):
            self.save_and_wait()
            raise stop_error(reason)

    def save_and_wait(self) -> None:
        if self._place() != self._saved_place:
            self._save()
        self.flush()
        self._workers.gather(None)

    def flush(self) -> None:
        self._writer.flush()

    def _place(self) -> tuple[int, int]:
        return self._live.progress.epoch, self._live.progress.tokens

    def _save(self) -> None:
        arrays = gather_arrays(self._learner, self._workers)
        self._saved_place, self._next_save = self._place(), time.perf_counter() + self._interval
        if self._workers.leads:
            progress = copy.copy(self._live.progress)
            progress.history = progress.history.copy()
            checkpoint = replace(self._live, progress=progress, arrays=arrays)
            save = functools.partial(self._directory.save, checkpoint, self._learner.graph)
            self._writer.submit(save, frozenset([CHECKPOINT, *self._directory.models_due(progress)]))
