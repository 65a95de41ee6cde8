"""The processes that share a run: one alone, or MPI ranks that each take some of the batch's sequences."""

import logging
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from rnnlm.backend import device_of_rank
from rnnlm.backend.plain import Backend
from rnnlm.backend.program import Array
from rnnlm.config.schema import TrainSettings
from rnnlm.errors import InputError, RnnlmError, import_extra
from rnnlm.model.layer import Shape
from rnnlm.training.loss import SUMS

# How long a rank that has failed waits to see whether the others fail too.
GRACE_SECONDS = 2.0
_LAUNCHER_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")

logger = logging.getLogger("rnnlm")


class Workers:
    """One process. In a group, every worker must call the same methods in the same order."""

    rank, size = 0, 1

    @property
    def leads(self) -> bool:
        """Whether this is the worker that prints and writes."""
        return self.rank == 0

    def shape(self, train: TrainSettings) -> Shape:
        if train.batch_size < self.size:
            raise InputError(
                f"train.batch_size is shared among the workers, so it must be at least {self.size}"
            )
        fewest, spare = divmod(train.batch_size, self.size)
        sequences = fewest + (self.rank < spare)
        return Shape(
            train.bptt, sequences, self.rank * fewest + min(self.rank, spare), train.batch_size - sequences
        )

    def gather[Item](self, item: Item) -> list[Item]:
        """Every worker's item, by rank."""
        return [item]

    def any(self, flag: bool) -> bool:
        return flag

    def joined(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """A worker's snapshot, with every worker's rows of the state and column of the loss."""
        parts = self.gather(
            {name: x for name, x in arrays.items() if name in SUMS or name.startswith("state/")}
        )
        return arrays | {
            name: np.concatenate([part[name] for part in parts], axis=int(name in SUMS)) for name in parts[0]
        }

    def own_part(self, arrays: dict[str, np.ndarray], shape: Shape) -> dict[str, np.ndarray]:
        """Undoes `joined`, which any number of workers may have done."""
        rows = slice(shape.first_sequence, shape.first_sequence + shape.sequences)
        states = {name: x[rows] for name, x in arrays.items() if name.startswith("state/")}
        return (
            arrays
            | states
            | {name: arrays[name][:, self.rank :: self.size].sum(1, keepdims=True) for name in SUMS}
        )

    def claim_device(self, device: str) -> str:
        """Take this worker's share of the machine, and return its device."""
        return device

    def gradient_sum(self, backend: Backend) -> Callable[[Array], None] | None:
        return None


class MpiWorkers(Workers):
    def __init__(self, mpi: Any) -> None:
        self._mpi, self._world = mpi, mpi.COMM_WORLD
        self.rank, self.size = self._world.rank, self._world.size
        # Apart from the world, in whose calls the other ranks may be waiting.
        self._failures = self._world.Dup()
        self._flag = np.zeros(1, np.bool_)

    def gather[Item](self, item: Item) -> list[Item]:
        return self._world.allgather(item)

    def any(self, flag: bool) -> bool:
        self._flag[0] = flag
        self._world.Allreduce(self._mpi.IN_PLACE, self._flag, self._mpi.LOR)
        return bool(self._flag[0])

    def claim_device(self, device: str) -> str:
        machine = self._world.Split_type(self._mpi.COMM_TYPE_SHARED)
        if hasattr(os, "sched_getaffinity"):
            os.sched_setaffinity(0, share_of_cores(machine.allgather(os.sched_getaffinity(0)), machine.rank))
        return device_of_rank(device, machine.rank)

    def gradient_sum(self, backend: Backend) -> Callable[[Array], None]:
        return backend.sum_over_workers(self._world)

    def fail(self, error: BaseException) -> None:
        """End the job. Returns only on the leader, when all ranks have failed, so that one reports it."""
        interrupted = isinstance(error, KeyboardInterrupt)
        status = 128 + signal.SIGINT if interrupted else getattr(error, "exit_status", 1)
        all_failed, deadline = self._failures.Ibarrier(), time.monotonic() + GRACE_SECONDS
        while not all_failed.Test():
            if time.monotonic() > deadline:
                expected = isinstance(error, RnnlmError | OSError | MemoryError | KeyboardInterrupt)
                logger.error("rnnlm: rank %d: %s", self.rank, error, exc_info=None if expected else error)
                # On an abort the launcher drops the output that it has not yet passed on.
                time.sleep(1.0)
                self._world.Abort(status)
            time.sleep(0.01)
        if interrupted or not self.leads:
            raise SystemExit(status) from error


def share_of_cores(given: list[set[int]], rank: int) -> list[int]:
    """`given` has the cores of each rank on a machine. Ranks that were given the same ones divide them."""
    cores = sorted(given[rank])
    sharers, place = given.count(given[rank]), given[:rank].count(given[rank])
    return np.array_split(cores, sharers)[place].tolist() or [cores[place % len(cores)]]


@contextmanager
def join_workers(count: int) -> Iterator[Workers]:
    if count == 1:
        for name in _LAUNCHER_SIZES:
            if os.environ.get(name, "").isdecimal():
                _require_ranks(count, int(os.environ[name]))
        yield Workers()
        return
    workers, level = MpiWorkers(_import_mpi()), logger.level
    if not workers.leads:
        logger.setLevel(logging.ERROR)
    try:
        _require_ranks(count, workers.size)
        yield workers
    except BaseException as error:
        workers.fail(error)
        raise
    finally:
        logger.setLevel(level)


def _import_mpi() -> Any:
    try:
        return import_extra("mpi4py.MPI", "mpi")
    except RuntimeError as error:
        raise InputError(
            "train.workers needs an MPI library, and mpi4py found none: "
            "load your cluster's MPI module, or run pip install mpich"
        ) from error


def _require_ranks(count: int, ranks: int) -> None:
    if ranks != count:
        raise InputError(
            f"train.workers is {count}, but the number of MPI ranks is {ranks}: "
            "launch with mpiexec -n N and --set train.workers=N"
        )
