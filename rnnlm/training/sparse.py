"""Sparse updates of tables, the matrices with a row for each word, of which a batch uses only some.

A row without a gradient would still move: by weight decay, by momentum, and in the average. Those moves are
linear, so they are multiplied up on the host, and made at once when the row is next used.
"""

import functools
from collections.abc import Mapping

import numpy as np

from rnnlm.backend.feed import Feed, Fields
from rnnlm.backend.formula import Formula, Value, same, zero
from rnnlm.backend.plain import Backend, Rows
from rnnlm.backend.program import Array
from rnnlm.model.parameters import Gradients, ParameterSpec

# After this many steps every row is brought up to date, which bounds what the host has to keep.
MOST_MISSED_STEPS = 512

Entries = tuple[tuple[int, int], ...]  # places in a matrix


def feed_fields(capacities: Mapping[str, int]) -> Fields:
    """For tables of which a step uses at most these numbers of rows."""
    return {
        f"{name} {field}": ((rows, 1), np.uint32)
        for name, capacity in capacities.items()
        for field, rows in (("count", 1), ("ids", capacity), ("last_steps", capacity))
    }


class Table:
    """The rows of one table that a step uses, and their gradient, in the same order."""

    def __init__(self, backend: Backend, name: str, spec: ParameterSpec, feed: Feed) -> None:
        self.backend, self.name, self._feed = backend, name, feed
        self.words, self.width = spec.shape
        self.capacity = len(self.device("ids"))
        self._memory = backend.allocate(backend.extent(self.capacity, self.width), backend.real)
        self.gradient = backend.carve(self._memory, self.capacity, self.width)
        self.positions = backend.array(np.arange(self.capacity)[:, None], np.uint32)

    def host(self, field: str) -> np.ndarray:
        return self._feed.host[f"{self.name} {field}"][:, 0]

    def device(self, field: str) -> Array:
        return self._feed.device[f"{self.name} {field}"]

    def choose(self, ids: np.ndarray) -> None:
        """`ids` are distinct."""
        self.host("count")[0], self.host("ids")[: len(ids)] = len(ids), ids

    def rows_of(self, matrix: Array, ids: Array = None) -> Rows:
        return Rows(matrix, self.device("ids") if ids is None else ids, self.device("count"))

    def used_gradient(self) -> Rows:
        return self.rows_of(self.gradient, self.positions)

    def used_memory(self) -> Array:
        """The gradient of the chosen rows, as one block."""
        return self._memory[: int(self.host("count")[0]) * self.backend.pitch(self.width)]


def _moved(total: Value, term: Value) -> tuple[Value, Value]:
    return total + term, 0.0


class SparseGradients(Gradients):
    """`flat` has the gradients of all but the tables."""

    def __init__(self, backend: Backend, tensors: Mapping[str, ParameterSpec], feed: Feed) -> None:
        super().__init__(backend, {name: spec for name, spec in tensors.items() if spec.kind != "table"})
        self.tables = {
            name: Table(backend, name, tensors[name], feed) for name in tensors if name not in self.tensors
        }
        self._position_of: dict[str, Array] = {}
        self._whole: dict[str, Array] = {}

    def target(self, name: str) -> tuple[Array, bool]:
        """A product needs the table's own layout. That matrix is zero again after each step."""
        if name not in self.tables:
            return super().target(name)
        if name not in self._whole:
            self._whole[name] = self.backend.zeros(self.tables[name].words, self.tables[name].width)
        return self._whole[name], True

    def add_rows(self, name: str, ids: Array, rows: Array) -> None:
        if name not in self.tables:
            return super().add_rows(name, ids, rows)
        position_of = self._begin(self.tables[name])
        with self.backend.side_stream():
            positions = self.backend.take(position_of, ids)
        self.backend.scatter(self.tables[name].gradient, positions, rows, accumulate=True)

    def finish(self) -> None:
        for name, whole in self._whole.items():
            table = self.tables[name]
            self._begin(table)
            both = [table.gradient, table.rows_of(whole)]
            self.backend.map(_moved, both, *both)

    def blocks(self) -> list[Array]:
        """The memory that holds this step's gradients."""
        return [self.flat, *(table.used_memory() for table in self.tables.values())]

    def download(self, copy: bool = True) -> dict[str, np.ndarray]:
        gradients = super().download(copy)
        for name, table in self.tables.items():
            ids, gradients[name] = (
                table.host("ids")[: table.host("count")[0]],
                np.zeros((table.words, table.width)),
            )
            gradients[name][ids] = self.backend.download(table.gradient)[: len(ids)]
        return gradients

    def _begin(self, table: Table) -> Array:
        """Clear the table's gradient, once. Returns each chosen word's position in it."""
        if table.name not in self._position_of:
            position_of = self._position_of[table.name] = self.backend.zeros(table.words, 1, np.uint32)
            with self.backend.side_stream():
                self.backend.map(zero, table.used_gradient())
                self.backend.map(same, table.rows_of(position_of), table.positions)
        return self._position_of[table.name]


@functools.cache
def catch_up_formula(idle_state: Formula, entries: Entries, averaging: bool, rounding: bool) -> Formula:
    def catch_up(*values: Value) -> tuple[Value, ...]:
        """(the matrix's entries, weight, moments, average) -> (weight, moments, average, rounded weight)"""
        stored = values[len(entries) :]
        own = len(stored) - averaging
        state = [*idle_state(*stored[:own]), *stored[own:]]
        after: list[Value] = [0.0] * len(state)
        for (row, column), entry in zip(entries, values, strict=False):
            after[row] = after[row] + entry * state[column]
        return *after[:own], *[after[-1]] * averaging, *[after[0]] * rounding

    return catch_up


class MissedSteps:
    """Which steps each row has missed, and what they would have multiplied its state by.

    Steps count from when all rows were last up to date. `example` is such a matrix for one step.
    """

    def __init__(self, example: np.ndarray, table_sizes: Mapping[str, int]) -> None:
        self._identity = np.eye(size := len(example))
        # Plain SGD leaves a row without a gradient as it is.
        self.matter = bool(table_sizes) and not np.array_equal(example, self._identity)
        reachable = np.linalg.matrix_power((example != 0) | (self._identity != 0), size)
        self._rows, self._columns = np.nonzero(reachable)
        self.entries: Entries = tuple(zip(self._rows.tolist(), self._columns.tolist(), strict=True))
        self.latest = 0
        self.last_steps = {name: np.zeros(words, np.uint32) for name, words in table_sizes.items()}
        # [:, k, :] takes a state from step k to the latest.
        self._matrices = np.zeros((size, 1 + MOST_MISSED_STEPS, size))
        self.reset()

    def reset(self) -> None:
        self.latest = 0
        self._matrices.fill(0)
        self._matrices[:, 0] = self._identity
        for last_steps in self.last_steps.values():
            last_steps.fill(0)

    def entries_by_last_step(self) -> np.ndarray:
        return self._matrices[self._rows, :, self._columns].T

    def add_step(self, matrix: np.ndarray, rows: Mapping[str, np.ndarray]) -> None:
        """A step that all rows miss but these."""
        self.latest += 1
        with np.errstate(all="ignore"):  # a diverged run is caught by its loss
            self._matrices = (matrix @ self._matrices.reshape(len(matrix), -1)).reshape(self._matrices.shape)
        self._matrices[:, self.latest] = self._identity
        for name, ids in rows.items():
            self.last_steps[name][ids] = self.latest

    def snapshot(self) -> dict[str, np.ndarray]:
        """Empty when no row has missed a step."""
        if not self.latest:
            return {}
        arrays = {f"last_steps/{name}": steps.copy() for name, steps in self.last_steps.items()}
        return arrays | {"missed_steps": self._matrices[:, : self.latest + 1].copy()}

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.reset()
        if self.matter and "missed_steps" in arrays:
            self.latest = arrays["missed_steps"].shape[1] - 1
            self._matrices[:, : self.latest + 1] = arrays["missed_steps"]
            for name, last_steps in self.last_steps.items():
                last_steps[:] = arrays[f"last_steps/{name}"]
