"""The files of a run.

The checkpoint is written first, and the models and metrics are made from it. So whatever a kill
interrupts, `publish` can finish when the run continues.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import msgspec

from rnnlm.config.parse import CHECKPOINT, RUN_CONFIG, config_to_toml, is_run_config
from rnnlm.config.schema import Config
from rnnlm.corpus.vocab import Vocabulary
from rnnlm.errors import InputError, RnnlmError
from rnnlm.evaluation.perplexity import Perplexity
from rnnlm.files import PARTIAL_SUFFIX, write_atomically
from rnnlm.model.file import BEST_MODEL, SavedModel
from rnnlm.model.graph import Graph
from rnnlm.training.checkpoint import Checkpoint
from rnnlm.training.progress import Progress
from rnnlm.training.schedule import improvements, is_averaging

METRICS, VOCABULARY, TEST_RESULT, LOCK = "metrics.jsonl", "vocab.txt", "test.json", ".lock"
_LOG_SUFFIXES = (".log", ".out", ".err")


class RunDirectory:
    def __init__(self, config: Config) -> None:
        self.config, self.path = config, Path(config.out)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the directory against other jobs. The system lets go of the lock when a process dies."""
        self._require_own()
        lock = filelock.FileLock(self.path / LOCK, blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout as error:
            raise RnnlmError(f"{self.path} is in use by another job") from error
        except OSError as error:
            raise RnnlmError(f"cannot write in {self.path}: {error.strerror or error}") from error
        try:
            self._clear_unfinished_writes()
            yield
        finally:
            lock.release()

    def read_checkpoint(self) -> Checkpoint | None:
        return Checkpoint.read(self.path / CHECKPOINT) if (self.path / CHECKPOINT).exists() else None

    def describe(self, vocabulary: Vocabulary, inputs: Iterable[Path]) -> None:
        for path in inputs:
            if path.resolve() == (self.path / VOCABULARY).resolve():
                raise InputError(f"the run would overwrite its input {path}: set out to a new directory")
        self._update(RUN_CONFIG, config_to_toml(self.config).encode())
        self._update(VOCABULARY, "".join(f"{word}\n" for word in vocabulary.words).encode())

    def models_due(self, progress: Progress) -> list[str]:
        """The model files that a checkpoint taken now stands for."""
        if progress.tokens or not progress.history:
            return []
        best = [BEST_MODEL] if improvements(progress.history)[-1] else []
        return best + (
            [f"epoch-{len(progress.history)}.safetensors"] if self.config.train.keep_epochs else []
        )

    def save(self, checkpoint: Checkpoint, graph: Graph) -> None:
        checkpoint.save(self.path / CHECKPOINT)
        self.publish(checkpoint, graph)

    def publish(self, checkpoint: Checkpoint, graph: Graph) -> None:
        """Write the models and metrics that go with a checkpoint, unless the metrics show it was done."""
        history, data = checkpoint.progress.history, self.config.data
        metrics = msgspec.json.Encoder().encode_lines(history)
        for name in self.models_due(checkpoint.progress):
            if not (self._holds(METRICS, metrics) and (self.path / name).exists()):
                tensors = checkpoint.model_tensors(averaged=is_averaging(self.config.train, history[:-1]))
                model = SavedModel(graph, checkpoint.vocabulary, data.mode, data.blank_lines, tensors)
                if name == BEST_MODEL:
                    (self.path / TEST_RESULT).unlink(missing_ok=True)
                model.save(self.path / name)
        self._update(METRICS, metrics)

    def save_test_result(self, result: Perplexity) -> None:
        self._update(TEST_RESULT, msgspec.json.encode(result) + b"\n")

    def _update(self, name: str, content: bytes) -> None:
        if not self._holds(name, content):
            write_atomically(self.path / name, content)

    def _holds(self, name: str, content: bytes) -> bool:
        return (self.path / name).is_file() and (self.path / name).read_bytes() == content

    def _clear_unfinished_writes(self) -> None:
        leftovers = list(self.path.glob(f".*.{'[0-9a-f]' * 32}{PARTIAL_SUFFIX}"))
        if leftovers:
            # safetensors fills our partial file by way of one of its own.
            for leftover in (*self.path.glob(".tmp??????"), *leftovers):
                leftover.unlink()

    def _require_own(self) -> None:
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise InputError(f"out: {self.path} is not a directory")
        # Listed first, as a job that holds the directory may be adding to it.
        names = {path.name for path in self.path.iterdir() if not _is_log_or_hidden(path)}
        if (self.path / CHECKPOINT).exists():
            return
        if is_run_config(self.path / RUN_CONFIG):
            if results := sorted(name for name in names if name.endswith((".safetensors", METRICS))):
                raise InputError(
                    f"{self.path} has {results[0]} but no {CHECKPOINT}, so its run cannot be continued: "
                    "set out to a new directory, with train.init_from to start from its model"
                )
        elif names:
            raise InputError(
                f"{self.path} holds files that are not a run's, such as {min(names)}: "
                "set out to a new or empty directory"
            )


def _is_log_or_hidden(path: Path) -> bool:
    """A job's output is often sent to its run directory before the job starts."""
    with suppress(OSError):
        if any(os.path.samestat(path.stat(), os.fstat(descriptor)) for descriptor in (1, 2)):
            return True
    return path.name.startswith(".") or path.suffix in _LOG_SUFFIXES
