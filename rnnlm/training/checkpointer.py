"""When to checkpoint, saving in the background, and stopping with nothing lost."""

import copy
import functools
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures import wait as wait_for
from dataclasses import replace

from rnnlm.files import CHECKPOINT
from rnnlm.training.checkpoint import Checkpoint
from rnnlm.training.run_directory import RunDirectory
from rnnlm.training.signals import StopRequests, stop_error
from rnnlm.training.state import TrainingState
from rnnlm.training.workers import Workers

POLL_SECONDS = 1.0
# On the CPU a model beyond this is saved from where it lies while training waits, which spares a copy.
MOST_PARAMETERS_COPIED = 2**24


class Checkpointer:
    """Within `with`, a request to stop waits for `poll`. Every worker must make the same calls.

    `current` is a checkpoint without arrays, whose progress the trainer advances.
    """

    def __init__(
        self,
        current: Checkpoint,
        state: TrainingState,
        directory: RunDirectory,
        workers: Workers,
        stop: StopRequests,
    ) -> None:
        self._current, self._state, self._directory = current, state, directory
        self._workers, self._stop = workers, stop
        self._writer = Writer()
        self._interval = current.record.values["train.checkpoint_seconds"]
        self._next_save = time.perf_counter() + self._interval
        self._first_position = self._saved_position = self._position()
        self._next_poll = 0.0

    def __enter__(self) -> None:
        self._was_deferring, self._stop.deferring = self._stop.deferring, True

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        """However the block ends, the saves that were begun are finished."""
        if failure:
            self._writer.flush()
            return
        self._save_and_wait()
        self._stop.deferring = self._was_deferring

    def is_due(self) -> bool:
        """Whether the loop should call `poll`."""
        return bool(self._stop.signal_name) or time.perf_counter() >= self._next_poll

    def poll(self) -> None:
        """Within an epoch: stop if asked to, and checkpoint if it is time."""
        self.stop_if_asked()
        now = time.perf_counter()
        # Every poll asks the writer, so that a failed write ends the run soon.
        if self._workers.any(not self._writer.backlog() and now >= self._next_save and self._workers.leads):
            self._save()
        self._next_poll = min(now + min(POLL_SECONDS, self._interval), self._stop.deadline)

    def end_epoch(self) -> None:
        """A checkpoint that brings no model is not worth queueing behind a busy disk."""
        idle = self._workers.leads and not self._writer.backlog()
        if self._workers.any(idle or bool(self._directory.models_due(self._current))):
            self._save()

    def stop_if_asked(self, heed_time_limit: bool = True) -> None:
        # However short the time limit, each job gets something done.
        own_reason = self._stop.reason(heed_time_limit and self._position() != self._first_position)
        if reason := next(filter(None, self._workers.gather(own_reason)), None):
            self._save_and_wait()
            raise stop_error(reason)

    def _position(self) -> tuple[int, int]:
        return self._current.progress.epoch, self._current.progress.tokens

    def _save_and_wait(self) -> None:
        if self._position() != self._saved_position:
            self._save()
        self._writer.flush()
        self._workers.gather(None)

    def _save(self) -> None:
        graph = self._state.network.graph
        in_place = graph.parameter_count > MOST_PARAMETERS_COPIED and not self._state.backend.asynchronous
        arrays = self._workers.joined(self._state.snapshot(copy=self._workers.leads and not in_place))
        if self._workers.leads:
            progress = copy.copy(self._current.progress)
            progress.history = progress.history.copy()
            checkpoint = replace(self._current, progress=progress, arrays=arrays)
            save = functools.partial(self._directory.save, checkpoint, graph)
            self._writer.submit(save, frozenset([CHECKPOINT, *self._directory.models_due(checkpoint)]))
            if in_place:
                self._writer.flush()
        self._saved_position, self._next_save = self._position(), time.perf_counter() + self._interval


class Writer:
    """Runs saves one at a time, in order. After one fails it runs no more, and every method raises."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="rnnlm-writer")
        self._saves: list[tuple[Future[None], frozenset[str]]] = []
        self._failure: Exception | None = None

    def submit(self, save: Callable[[], None], files: frozenset[str]) -> None:
        """`save` writes `files`, and so supersedes the waiting saves that would write no others."""
        for future, older_files in self._saves:
            if older_files <= files:
                future.cancel()
        self._saves.append((self._thread.submit(self._run, save), files))
        # Each save holds a copy of the weights, so they must not pile up.
        while self.backlog() > 3:
            wait_for([self._saves[0][0]])

    def backlog(self) -> int:
        """The saves that are running or waiting."""
        self._saves = [(future, files) for future, files in self._saves if not future.done()]
        if self._failure:
            raise self._failure
        return len(self._saves)

    def flush(self) -> None:
        while self.backlog():
            wait_for([self._saves[0][0]])

    def _run(self, save: Callable[[], None]) -> None:
        try:
            if not self._failure:
                save()
        except Exception as error:
            self._failure = error
