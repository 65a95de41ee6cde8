"""The files of a run.

The checkpoint is written first, and the models and metrics are made from it. So whatever a kill
interrupts, `publish` can finish when the run continues.
"""

import fcntl
import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import filelock
import msgspec

from rnnlm.config.record import Record
from rnnlm.errors import InputError, RnnlmError
from rnnlm.files import (
    BEST_MODEL,
    CHECKPOINT,
    LOCK,
    METRICS,
    PARTIAL_SUFFIX,
    RUN_CONFIG,
    TEST_RESULT,
    VOCABULARY,
    write_atomically,
)
from rnnlm.model.file import NewerFormatError, SavedModel
from rnnlm.model.graph import Graph
from rnnlm.training.checkpoint import Checkpoint
from rnnlm.training.schedule import EpochResult, Progress, improvements

# Where there is no flock, the holder keeps touching a file, and one left alone for this long is free.
LEASE, LEASE_SECONDS = ".lease", 30.0
_LOG_SUFFIXES = (".log", ".out", ".err")

logger = logging.getLogger("rnnlm")


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None
        self._lease: filelock.SoftFileLease | None = None

    @property
    def path(self) -> Path:
        """Where the directory is now. Once it has been moved, its old name may be another job's."""
        if self._descriptor is None:
            return self._path
        for path in (self._path, Path(f"/proc/self/fd/{self._descriptor}").resolve()):
            with suppress(OSError):
                if os.path.samestat(path.stat(), os.fstat(self._descriptor)):
                    self._path = path
                    return path
        raise RnnlmError(f"{self._path} was moved or deleted while the job was running")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the directory against other jobs, until this process ends, however it does."""
        self._require_own()
        with ExitStack() as held:
            try:
                self._path.mkdir(parents=True, exist_ok=True)
                self._lock(held)
                self._descriptor = os.open(self._path, os.O_RDONLY)
                held.callback(os.close, self._descriptor)
            except (BlockingIOError, filelock.Timeout) as error:
                raise RnnlmError(f"{self._path} is in use by another job") from error
            except OSError as error:
                raise RnnlmError(f"cannot write in {self._path}: {error.strerror or error}") from error
            self._clear_unfinished_writes()
            yield

    def read_checkpoint(self) -> Checkpoint | None:
        """If the checkpoint has been deleted, one without arrays, from the run's other files."""
        path = self.path
        if (path / CHECKPOINT).exists():
            try:
                return Checkpoint.read(path / CHECKPOINT)
            except NewerFormatError:
                raise
            except InputError as error:
                raise InputError(f"{error}. {self._way_on()}") from error
        if not (self._results() and (record := Record.read(path / RUN_CONFIG))):
            return None
        try:
            history = msgspec.json.Decoder(EpochResult).decode_lines((path / METRICS).read_bytes())
            return Checkpoint(record, Progress(history), SavedModel.read(path).vocabulary, arrays={})
        except (OSError, msgspec.DecodeError, InputError) as error:
            raise self.no_checkpoint() from error

    def no_checkpoint(self) -> InputError:
        return InputError(f"{self.path} has {min(self._results())} but no {CHECKPOINT}. {self._way_on()}")

    def describe(self, checkpoint: Checkpoint, inputs: Iterable[Path]) -> None:
        """Write config.toml and vocab.txt."""
        listing, target = (
            "".join(f"{word}\n" for word in checkpoint.vocabulary.words).encode(),
            self.path / VOCABULARY,
        )
        if any(path.resolve() == target.resolve() for path in inputs):
            raise InputError(f"the run would overwrite its input {target}: set out to a new directory")
        if target.exists() and not self._results() and not self._holds(VOCABULARY, listing):
            # A copied config.toml makes any folder look like a run that has saved nothing yet.
            before = Record.read(self.path / RUN_CONFIG)
            if not before or before.digests.get(VOCABULARY) != [_sha256(target.read_bytes())]:
                raise InputError(f"the run would overwrite {target}: set out to a new directory")
        record = replace(
            checkpoint.record, digests=checkpoint.record.digests | {VOCABULARY: [_sha256(listing)]}
        )
        self._update(RUN_CONFIG, record.to_toml().encode())
        self._update(VOCABULARY, listing)

    def models_due(self, checkpoint: Checkpoint) -> list[str]:
        """The models that hold the checkpoint's weights. In the first epoch, the latest count as best."""
        progress = checkpoint.progress
        if not progress.history:
            return [BEST_MODEL]
        if progress.tokens:
            return []
        kept = (
            [f"epoch-{len(progress.history)}.safetensors"]
            if checkpoint.record.values["train.keep_epochs"]
            else []
        )
        return [BEST_MODEL, *kept] if improvements(progress.history)[-1] else kept

    def save(self, checkpoint: Checkpoint, graph: Graph) -> None:
        self._write(CHECKPOINT, checkpoint.save)
        self.publish(checkpoint, graph, again=False)

    def publish(self, checkpoint: Checkpoint, graph: Graph, again: bool) -> None:
        """Write a checkpoint's models and metrics. `again` spares those that are there, and whole."""
        data = checkpoint.record.config().data
        metrics = msgspec.json.Encoder().encode_lines(checkpoint.progress.history)
        done = again and bool(metrics) and self._holds(METRICS, metrics)
        for name in self.models_due(checkpoint):
            if not (done and self._is_whole(name)):
                if name == BEST_MODEL:
                    (self.path / TEST_RESULT).unlink(missing_ok=True)
                model = SavedModel(
                    graph, checkpoint.vocabulary, data.mode, data.blank_lines, checkpoint.model_tensors()
                )
                self._write(name, model.save)
        self._update(METRICS, metrics)
        if again and BEST_MODEL not in self.models_due(checkpoint) and not self._is_whole(BEST_MODEL):
            logger.warning(
                f"warning: {self.path / BEST_MODEL} is missing or damaged, and cannot be made again"
            )

    def save_test_result(self, fields: dict[str, object]) -> None:
        self._update(TEST_RESULT, msgspec.json.encode(fields) + b"\n")

    def _lock(self, held: ExitStack) -> None:
        file = held.enter_context((self._path / LOCK).open("ab"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:
            if (self._path / LEASE).exists():
                logger.info(
                    f"{self._path} has no flock: waiting up to {LEASE_SECONDS:g} s to see if its job is alive"
                )
            lease = filelock.SoftFileLease(
                self._path / LEASE, lease_duration=LEASE_SECONDS, thread_local=False
            )
            self._lease = lease
            held.enter_context(lease.acquire(timeout=1.2 * LEASE_SECONDS))

    def _write(self, name: str, write: Callable[[Path], None]) -> None:
        if self._lease and self._lease.compromise:
            raise RnnlmError(f"{self._path} was moved, or taken by another job while this one was suspended")
        # Through the descriptor where the system allows, so that a move in mid-write changes nothing.
        held = Path(f"/proc/self/fd/{self._descriptor}")
        try:
            write((held if held.is_dir() else self.path) / name)
        except RnnlmError as error:
            raise RnnlmError(str(error).replace(str(held), str(self.path))) from error

    def _update(self, name: str, content: bytes) -> None:
        if not self._holds(name, content):
            self._write(name, lambda path: write_atomically(path, content))

    def _holds(self, name: str, content: bytes) -> bool:
        return (self.path / name).is_file() and (self.path / name).read_bytes() == content

    def _is_whole(self, name: str) -> bool:
        try:
            SavedModel.read(self.path / name)
        except InputError:
            return False
        return True

    def _results(self) -> list[str]:
        return [
            path.name
            for path in self.path.iterdir()
            if path.name.endswith((".safetensors", METRICS, TEST_RESULT))
        ]

    def _way_on(self) -> str:
        return (
            f"The run cannot be continued: set out to a new directory, with train.init_from = "
            f"{str(self.path)!r} to start from its {BEST_MODEL}"
        )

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
        if names and not (self.path / CHECKPOINT).exists() and not Record.read(self.path / RUN_CONFIG):
            raise InputError(
                f"{self.path} holds files that are not a run's, such as {min(names)}: "
                "set out to a new or empty directory"
            )


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _is_log_or_hidden(path: Path) -> bool:
    """A job's output is often sent to its run directory before the job starts."""
    with suppress(OSError):
        if any(os.path.samestat(path.stat(), os.fstat(descriptor)) for descriptor in (1, 2)):
            return True
    return path.name.startswith(".") or path.suffix in _LOG_SUFFIXES
