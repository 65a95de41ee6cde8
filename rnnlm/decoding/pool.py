"""A pool of recurrent states on the device, under everything that scores, searches or samples.

A slot holds what the network knows after some units: each layer's state, and the vector that the output
layer reads. `advance` fills slots from slots. `logprobs` and `distribution` ask them about the next unit.
"""

import bisect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnlm.backend.feed import Fields
from rnnlm.backend.formula import same
from rnnlm.backend.program import Array, Program
from rnnlm.model.file import SavedModel
from rnnlm.model.layer import Phase, Shape
from rnnlm.model.network import Network
from rnnlm.model.outputs.softmax import target_logits
from rnnlm.model.parameters import Weights

ZERO = 0  # the slot of the state before any input
SPARE = 1  # the slot that padding writes to
FIRST_CAPACITY = 4096
# Each shape has a program with buffers of its own, so there are only a few.
SEQUENCES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
STEPS = (1, 4, 16, 64)

_HIDDEN = "the output's input"

Ids = Sequence[int] | np.ndarray


class _Recorded(NamedTuple):
    """A program for one shape, the host arrays that feed it, and a function that reads its result."""

    program: Program
    send: Callable[[], None]
    sources: np.ndarray  # [B]
    units: np.ndarray  # [B], or [T, B] to advance
    into: np.ndarray  # [T, B]
    read: Callable[[], Any]


class StatePool:
    """It grows as needed. `lock` guards the back end, so any thread may call it."""

    def __init__(self, saved: SavedModel, weights: Weights, lock: "threading.RLock") -> None:
        self.vocabulary, self.lock = saved.vocabulary, lock
        self._graph, self._weights, self._backend = saved.graph, weights, weights.backend
        self._tables: dict[str, Array] = {}  # a row for each slot
        self._normalisers = np.full(FIRST_CAPACITY, np.nan)  # by slot; NaN until it is needed
        self._free = [*range(FIRST_CAPACITY - 1, SPARE, -1)]
        self._recorded: dict[tuple[str, int, int], _Recorded] = {}
        self._units_read, self._precomputing = 0, False
        self.start = int(self.advance([ZERO], [[saved.vocabulary.eos]])[0, 0])  # before a sentence

    def allocate(self, count: int) -> list[int]:
        with self.lock:
            while len(self._free) < count:
                self._grow()
            # One at a time, since a finaliser may free a slot at any moment.
            return [self._free.pop() for _ in range(count)]

    def free(self, slots: Sequence[int]) -> None:
        self._free.extend(slots)

    def advance(self, sources: Ids, units: Any, into: np.ndarray | None = None) -> np.ndarray:
        """Feed units [T, B] to the states in sources [B]. Returns a slot for each unit, new unless given.

        Any of those can be asked about its next unit. Only the last step's can be advanced further.
        """
        units = np.asarray(units)
        with self.lock:
            if into is None:
                into = np.array(self.allocate(units.size), np.int64).reshape(units.shape)
            self._count(units.size)
            first = 0
            while first < len(units):
                steps = _largest(STEPS, len(units) - first)
                window = slice(first, first + steps)
                for part, used, recorded in self._parts("advance", len(sources), steps):
                    recorded.units[:, :used] = units[window, part]
                    recorded.into[:, :used], recorded.into[:, used:] = into[window, part], SPARE
                    self._run(recorded, sources[part])
                first += steps
                sources = into[first - 1]
            self._normalisers[into] = np.nan
        return into

    def logprobs(self, slots: Ids, targets: Ids) -> np.ndarray:
        """ln P of each target after its slot. Where the output allows, a slot is normalised only once."""
        with self.lock:
            if self._graph.output.logit_tensors is None:
                return self._each("predict", slots, targets)
            normalisers = self._normalisers[slots]
            if len(fresh := np.asarray(slots)[np.isnan(normalisers)]):
                fresh = np.unique(fresh) if len(fresh) > 1 else fresh
                self._normalisers[fresh] = self._each("normalise", fresh, None)
                normalisers = self._normalisers[slots]
            with np.errstate(invalid="ignore"):
                return np.minimum(self._each("logit", slots, targets) - normalisers, 0)

    def distribution(self, slots: Ids) -> np.ndarray:
        """ln P of every unit after each slot, [slots, V]."""
        parts = []
        with self.lock:
            for part, used, recorded in self._parts("distribution", len(slots)):
                self._run(recorded, slots[part])
                parts.append(recorded.read()[:used])
        if len(parts) == 1:
            return parts[0]
        return np.concatenate([np.empty((0, len(self.vocabulary)), self._backend.real), *parts])

    def _each(self, job: str, slots: Ids, targets: Ids | None) -> np.ndarray:
        results = np.empty(len(slots))
        for part, used, recorded in self._parts(job, len(slots)):
            if targets is not None:
                recorded.units[:used] = targets[part]
            self._run(recorded, slots[part])
            results[part] = recorded.read()[:used, 0]
        return results

    def _parts(self, job: str, count: int, steps: int = 1) -> Iterator[tuple[slice, int, _Recorded]]:
        """Cut a job into parts that fit the programs: each part's rows, their number, and its program."""
        most = SEQUENCES[-1]
        for first in range(0, count, most):
            used = min(most, count - first)
            key = job, steps, _smallest(SEQUENCES, used)
            if key not in self._recorded:
                self._recorded[key] = self._record(job, Shape(*key[1:]))
            yield slice(first, first + used), used, self._recorded[key]

    def _run(self, recorded: _Recorded, sources: Ids) -> None:
        # The padding keeps whatever it was last given, which does no harm.
        recorded.sources[: len(sources)] = sources
        recorded.send()
        recorded.program.run()

    def _record(self, job: str, shape: Shape) -> _Recorded:
        fields: Fields = {"sources": ((shape.sequences, 1), np.uint32), "into": ((shape.rows, 1), np.uint32)}
        network = Network(
            self._graph,
            self._weights,
            Phase.TEST,
            shape,
            extra_fields=fields,
            precompute_inputs=self._precomputing,
        )
        network.batch.keep.fill(1)
        # `normalise` leaves these targets as they are: any unit would do whose logit is of ordinary size.
        network.batch.targets.fill(self.vocabulary.eos)
        if job == "advance":
            units, (program, read) = network.batch.inputs, self._record_advance(network)
        else:
            units, (program, read) = network.batch.targets[0], self._record_output(job, network)
        sources, into = network.feed.host["sources"][:, 0], network.feed.host["into"].reshape(shape.steps, -1)
        return _Recorded(program, network.feed.send, sources, units, into, read)

    def _record_advance(self, network: Network) -> tuple[Program, Callable[[], Any]]:
        backend, context = self._backend, network.context
        sources, into = context.fed["sources"], context.fed["into"]
        with backend.record() as stepping:
            hidden = network.record_body()
            if hidden.dtype != backend.real:
                hidden, rounded = context.zeros(hidden.shape[1]), hidden
                backend.map(same, hidden, rounded)
            backend.scatter(self._table(_HIDDEN, hidden), into, hidden)
            for name, state in context.state.items():
                backend.scatter(self._table(name, state), into[-len(sources) :], state)
        # Fetching comes first, but the states' buffers exist only once the layers have been recorded.
        with backend.record() as program:
            for name, state in context.state.items():
                backend.gather(state, self._tables[name], sources)
        program.launches += stepping.launches
        return program, lambda: None

    def _record_output(self, job: str, network: Network) -> tuple[Program, Callable[[], np.ndarray]]:
        backend, context, output = self._backend, network.context, self._graph.output
        with backend.record() as program:
            x = backend.operand(backend.take(self._tables[_HIDDEN], context.fed["sources"]))
            if job == "distribution":
                return program, output.distribution(context, x)
            result = context.logprob
            if job != "logit":
                output.predict(context, x, None)
            if job != "predict":
                assert output.logit_tensors is not None
                result = target_logits(context, x, output.logit_tensors)
            if job == "normalise":
                backend.map(_difference, result, result, context.logprob)
        return program, lambda: backend.download(result)

    def _table(self, name: str, like: Array) -> Array:
        if name not in self._tables:
            self._tables[name] = self._backend.zeros(len(self._normalisers), like.shape[1])
        return self._tables[name]

    def _grow(self) -> None:
        size = len(self._normalisers)
        for name, table in self._tables.items():
            self._tables[name] = self._backend.zeros(2 * size, table.shape[1])
            self._tables[name][:size] = table
        self._normalisers = np.append(self._normalisers, np.full(size, np.nan))
        self._free[:0] = range(2 * size - 1, size - 1, -1)
        self._recorded.clear()  # the programs hold the old tables

    def _count(self, units: int) -> None:
        self._units_read += units
        if not self._precomputing and self._graph.repays_precomputing(self._units_read):
            self._precomputing = True
            self._recorded = {key: kept for key, kept in self._recorded.items() if key[0] != "advance"}


class Slot:
    """A slot that goes back to its pool when the last reference to it is dropped."""

    __slots__ = ("number", "pool")

    def __init__(self, pool: StatePool, number: int) -> None:
        self.pool, self.number = pool, number

    def __del__(self) -> None:
        if self.number != self.pool.start:
            self.pool.free((self.number,))

    def __deepcopy__(self, memo: object) -> "Slot":
        return self


def _difference(a: Any, b: Any) -> Any:
    return a - b


def _smallest(sizes: Sequence[int], needed: int) -> int:
    return sizes[bisect.bisect_left(sizes, needed)]


def _largest(sizes: Sequence[int], room: int) -> int:
    return sizes[bisect.bisect_right(sizes, room) - 1]
