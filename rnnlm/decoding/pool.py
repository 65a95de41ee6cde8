"""A pool of recurrent states on the device, under everything that scores, searches or samples.

A slot holds what the network knows after some units: each layer's state, and the vector that the output
layer reads. `advance` fills slots from slots. `logprobs` and `ask` tell about the unit that comes next.
"""

import bisect
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rnnlm.backend.feed import Fields
from rnnlm.backend.formula import same
from rnnlm.backend.plain import Rows
from rnnlm.backend.program import Array, Program
from rnnlm.model.file import SavedModel
from rnnlm.model.input_table import FEWEST_TOKENS
from rnnlm.model.layer import Context, Phase, Shape
from rnnlm.model.network import Network
from rnnlm.model.outputs.base import Output
from rnnlm.model.outputs.softmax import target_logits
from rnnlm.model.parameters import Weights

ZERO = 0  # the slot of the state before any input
SPARE = 1  # the slot that padding writes to
FIRST_CAPACITY = 4096
# Each shape has a program with buffers of its own, so there are only a few.
SEQUENCES: tuple[int, ...] = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
LARGE_BATCHES = (1024, 4096)  # never padded
STEPS = (1, 4, 16, 64)

_HIDDEN = "the output's input"

Ids = Sequence[int] | np.ndarray


# What a program records from the output layer, given what that reads. The result reads it after a run.
Question = Callable[[Context, Array], Callable[[], Any]]


class _Recorded(NamedTuple):
    """A program for one shape, the host arrays that feed it, and a function that reads its answer."""

    program: Program
    send: Callable[[], None]
    sources: np.ndarray  # [B]
    units: np.ndarray  # [T, B]
    into: np.ndarray  # [T, B]
    targets: np.ndarray  # [B]
    read: Callable[[], Any] | None


class StatePool:
    """It grows as needed. `lock` guards the back end, so any thread may call it."""

    def __init__(self, saved: SavedModel, weights: Weights, lock: "threading.RLock") -> None:
        self.vocabulary, self.output, self.lock = saved.vocabulary, saved.graph.output, lock
        self._graph, self._weights, self._backend = saved.graph, weights, weights.backend
        self._tables: dict[str, Array] = {}  # a row for each slot
        self._normalisers = np.full(FIRST_CAPACITY, np.nan)  # by slot; NaN until it is needed
        self._free = [*range(FIRST_CAPACITY - 1, SPARE, -1)]
        self._recorded: dict[tuple[Question | None, int, int], _Recorded] = {}
        self._predict, self._logit = partial(_predict, self.output), partial(_logit, self.output)
        self._units_read, self._precomputing = 0, False
        # The state before a sentence. It and the two slots before it are never freed.
        self.start = int(self.advance([ZERO], [[saved.vocabulary.eos]])[0, 0])

    def allocate(self, count: int) -> list[int]:
        with self.lock:
            while len(self._free) < count:
                self._grow()
            # Counted from the front, since a finaliser may append a slot at any moment.
            end = len(self._free)
            slots = self._free[end - count : end]
            del self._free[end - count : end]
            return slots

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
            first = 0
            while first < len(units):
                end = first + max(steps for steps in STEPS if first + steps <= len(units))
                self._run(None, sources, None, units[first:end], into[first:end])
                first, sources = end, into[end - 1]
            self._normalisers[into] = np.nan
        return into

    def ask(self, question: Question, slots: Ids, targets: Ids | None = None) -> Any:
        """The answer for each slot to one of the output's questions, such as its `distribution`."""
        with self.lock:
            return self._run(question, slots, targets)

    def step(self, question: Question, sources: Ids, units: Ids) -> tuple[list[int], Any]:
        """`advance` by one unit each and `ask`, in one trip to the device."""
        with self.lock:
            slots = self.allocate(len(sources))
            for slot in slots:
                self._normalisers[slot] = np.nan
            return slots, self._run(question, sources, None, (units,), (slots,))

    def logprobs(self, slots: Ids, targets: Ids) -> np.ndarray:
        """ln P of each target after its slot. Where the output allows, a slot is normalised only once."""
        slots, targets, logprobs = np.asarray(slots), np.asarray(targets), np.empty(len(slots))
        with self.lock, np.errstate(invalid="ignore"):
            if self.output.logit_tensors is None:
                return self._run(self._predict, slots, targets)[:, 0].astype(np.float64)
            # A slot's first target pays for the whole softmax, and each of the others for a dot product.
            is_first = np.zeros(len(slots), bool)
            is_first[np.unique(slots, return_index=True)[1]] = True
            is_first &= np.isnan(self._normalisers[slots])
            if len(rows := np.flatnonzero(is_first)):
                logprobs[rows], self._normalisers[slots[rows]] = self._run(
                    self._predict, slots[rows], targets[rows]
                ).T
            if len(rows := np.flatnonzero(~is_first)):
                logits = self._run(self._logit, slots[rows], targets[rows])[:, 0]
                logprobs[rows] = np.minimum(logits - self._normalisers[slots[rows]], 0)
        return logprobs

    def step_to_logprobs(self, sources: Ids, units: Ids, targets: Ids) -> tuple[list[int], list[float]]:
        """`advance` by one unit each and `logprobs`, in one trip to the device."""
        with self.lock:
            slots = self.allocate(len(sources))
            logprobs, normalisers = self._run(self._predict, sources, targets, (units,), (slots,)).T.tolist()
            for slot, normaliser in zip(slots, normalisers, strict=True):
                self._normalisers[slot] = normaliser
        return slots, logprobs

    def _run(
        self, question: Question | None, sources: Ids, targets: Ids | None, units: Any = (), into: Any = ()
    ) -> Any:
        """Advance the sources if there are units, and then answer the question if there is one."""
        used, sizes = len(sources), SEQUENCES
        if question is self._predict and not len(units) and self.output.prefers_large_batches:
            sizes += tuple(size for size in LARGE_BATCHES if size <= used)
        if used > (most := sizes[-1]):
            parts = [
                self._run(
                    question,
                    sources[part],
                    None if targets is None else targets[part],
                    [row[part] for row in units],
                    [row[part] for row in into],
                )
                for part in (slice(first, first + most) for first in range(0, used, most))
            ]
            return question and np.concatenate(parts)

        self._count(used * len(units))
        key = question, len(units), sizes[bisect.bisect_left(sizes, used)]
        recorded = self._recorded.get(key) or self._recorded.setdefault(key, self._record(*key))
        # The padding reads whatever it was last given, which does no harm, and writes to the spare slot.
        recorded.sources[:used] = sources
        if targets is not None:
            recorded.targets[:used] = targets
        if len(units):
            recorded.into.fill(SPARE)
            recorded.units[:, :used], recorded.into[:, :used] = units, into
        recorded.send()
        recorded.program.run()
        return recorded.read and recorded.read()[:used]

    def _record(self, question: Question | None, steps: int, sequences: int) -> _Recorded:
        backend, shape = self._backend, Shape(max(steps, 1), sequences)
        fields: Fields = {"sources": ((sequences, 1), np.uint32), "into": ((shape.rows, 1), np.uint32)}
        network = Network(
            self._graph,
            self._weights,
            Phase.TEST,
            shape,
            extra_fields=fields,
            precompute_inputs=self._precomputing,
        )
        context, sources = network.context, network.feed.device["sources"]
        with backend.record() as work:
            hidden = self._record_advance(network) if steps else backend.take(self._tables[_HIDDEN], sources)
            read = question(context, backend.operand(hidden)) if question else None
        # Fetching comes first, but the states' buffers exist only once the layers have been recorded.
        with backend.record() as program:
            for name, state in context.state.items():
                backend.gather(state, self._tables[name], sources)
        program.launches += work.launches
        network.batch.keep.fill(1)
        fed, batch = network.feed.host, network.batch
        into = fed["into"].reshape(-1, sequences)
        return _Recorded(
            program, network.send, fed["sources"][:, 0], batch.inputs, into, batch.targets[0], read
        )

    def _record_advance(self, network: Network) -> Array:
        backend, context = self._backend, network.context
        into, hidden = context.fed["into"], network.record_body()
        for name, rows in {_HIDDEN: hidden, **context.state}.items():
            count = backend.constant(len(rows), np.uint32)
            backend.map(same, Rows(self._table(name, rows), into[-len(rows) :], count), rows)
        return hidden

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
        """Once it pays, programs that advance are recorded again to read an InputTable."""
        self._units_read += units
        if not self._precomputing and self._units_read >= FEWEST_TOKENS:
            self._precomputing = True
            self._recorded = {key: kept for key, kept in self._recorded.items() if not key[1]}


class Slot:
    """A slot that goes back to its pool when the last reference to it is dropped."""

    __slots__ = ("number", "pool")

    def __init__(self, pool: StatePool, number: int) -> None:
        self.pool, self.number = pool, number

    def __del__(self) -> None:
        if self.number > self.pool.start:
            self.pool.free((self.number,))

    def __deepcopy__(self, memo: object) -> "Slot":
        return self


def _predict(output: Output, context: Context, x: Array) -> Callable[[], np.ndarray]:
    """Two columns: ln P of the target, and the normaliser if the output has just one."""
    backend, answer = context.backend, context.zeros(2)
    output.predict(context, x, None)
    backend.map(same, answer[:, :1], context.logprob)
    if names := output.logit_tensors:
        backend.map(_difference, answer[:, 1:], target_logits(context, x, names), context.logprob)
    return lambda: backend.download(answer)


def _logit(output: Output, context: Context, x: Array) -> Callable[[], np.ndarray]:
    assert output.logit_tensors is not None
    logits = target_logits(context, x, output.logit_tensors)
    return lambda: context.backend.download(logits)


def _difference(a: Any, b: Any) -> Any:
    return a - b
