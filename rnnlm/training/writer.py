"""Saving in the background, so that a slow disk does not hold training up."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures import wait as wait_for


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
