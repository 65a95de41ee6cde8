"""The operations that layers are written in, as ordinary array code for NumPy and CuPy.

This is the oracle for the tuned back ends, which subclass it. An operation does not compute: it adds a
launch to the program being recorded. Arrays are two-dimensional, and integers are uint32.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rnnlm.arithmetic import ceil_div, round_up
from rnnlm.backend.formula import Formula, Value, as_tuple, same, where
from rnnlm.backend.program import Array, Launch, Program
from rnnlm.backend.recurrence import Recurrence, Step
from rnnlm.errors import RnnlmError

Reorder = Callable[[Array], Array]


@dataclass(frozen=True)
class Softmax:
    """The buffers of a softmax over each row of `logits` + `bias`."""

    logits: Array  # [N, V]
    bias: Array  # [1, V]
    targets: Array  # [N, 1]
    logprob: Array  # [N, 1], out: ln P(target)
    class_range: Array | None = None  # [N, 2]: the first column that takes part in a row, and the end
    weights: Array | None = None  # [N, 1]: each row's share of the loss
    gradient: Array | None = None  # [N, V], out: weight * (P - one-hot target). May be `logits` itself


@dataclass(frozen=True)
class Rows:
    """Stands for matrix[ids[:count]], in `map` and in `sum` down the rows.

    All the Rows of one call share `ids` and `count`. Its other arrays broadcast, or have a row for each place
    in `ids`, of which only the first `count` are touched.
    """

    matrix: Array
    ids: Array  # [capacity, 1], distinct
    count: Array  # [1, 1], read when the program runs

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.ids), self.matrix.shape[1]


def unwrap_rows(operands: Sequence[Array | Rows]) -> tuple[list[Array], tuple[bool, ...], list[Array]]:
    """The operands' arrays, whether each is indexed, and [ids, count] if any is."""
    indexed = [x for x in operands if isinstance(x, Rows)]
    return (
        [x.matrix if isinstance(x, Rows) else x for x in operands],
        tuple(isinstance(x, Rows) for x in operands),
        [indexed[0].ids, indexed[0].count] if indexed else [],
    )


def _places(operands: Sequence[Array | Rows]) -> list[tuple[Array, Any]]:
    """Each operand's array, and the index of its rows that take part at this moment."""
    arrays, indexed, selection = unwrap_rows(operands)
    if not selection:
        return [(x, ...) for x in arrays]
    ids = selection[0][: int(selection[1][0, 0]), 0]
    return [(x, ids if by_id else slice(len(ids))) for x, by_id in zip(arrays, indexed, strict=True)]


def _unless_target(logit: Value, word: Value, target: Value) -> Value:
    return where(word == target, -1e30, logit)


def as_list(arrays: Array | Sequence[Array]) -> list[Array]:
    return list(arrays) if isinstance(arrays, list | tuple) else [arrays]


class Backend:
    row_alignment = 1  # in elements
    logits_per_chunk = 2**25
    keeps_within_classes = False  # whether grouped products and their softmax leave other columns alone
    asynchronous = False  # whether `Program.run` returns before the work is done

    def __init__(self, precision: str = "float32", xp: Any = np) -> None:
        self.precision = self.step_precision = precision
        self.xp = xp
        self.real: Any = np.float64 if precision == "float64" else np.float32
        self.operand_type: Any = self.real
        self.description = f"plain {xp.__name__}"
        self._program = Program()
        self._context = Launch(None, "", "", None, 0)
        self._branches = 0
        self._constants: dict[tuple[Any, ...], Array] = {}

    @property
    def precisions(self) -> str:
        """For the log."""
        if self.step_precision == self.precision:
            return self.precision
        return f"{self.step_precision}, and {self.precision} in validation"

    # Memory. These act at once.

    def pitch(self, columns: int) -> int:
        """The distance between rows. What lies beyond the columns stays zero."""
        return columns if columns == 1 else round_up(columns, self.row_alignment)

    def extent(self, rows: int, columns: int) -> int:
        """The elements that a matrix takes up, padding included."""
        return round_up(rows * self.pitch(columns), self.row_alignment)

    def allocate(self, elements: int, dtype: Any) -> Array:
        return self.xp.zeros(elements, dtype)

    def carve(self, memory: Array, rows: int, columns: int) -> Array:
        pitch = self.pitch(columns)
        return memory[: rows * pitch].reshape(rows, pitch)[:, :columns]

    def zeros(self, rows: int, columns: int, dtype: Any = None) -> Array:
        return self.carve(self.allocate(self.extent(rows, columns), dtype or self.real), rows, columns)

    def overlapping_zeros(self, rows: int, columns: int, used: int, dtype: Any = None) -> Array:
        """For rows that each use `used` neighbouring columns, starting no earlier than the row before."""
        if used >= columns:
            return self.zeros(rows, columns, dtype)
        pitch = self.pitch(used)
        memory = self.allocate(rows * pitch + self.pitch(columns), dtype or self.real)
        strides = pitch * memory.itemsize, memory.itemsize
        return self.xp.lib.stride_tricks.as_strided(memory, (rows, columns), strides)

    def array(self, values: np.ndarray, dtype: Any = None) -> Array:
        array = self.zeros(values.shape[0], values.shape[1], dtype)
        self.upload(array, values)
        return array

    def constant(self, value: float, dtype: Any = None) -> Array:
        if (value, dtype) not in self._constants:
            self._constants[value, dtype] = self.array(np.array([[value]]), dtype)
        return self._constants[value, dtype]

    def upload(self, array: Array, values: np.ndarray | float) -> None:
        array[...] = self.xp.asarray(np.asarray(values, array.dtype))

    def download(self, array: Array) -> np.ndarray:
        return array.copy() if self.xp is np else array.get()

    def channel(self, staging: np.ndarray) -> tuple[Array, Callable[[], None]]:
        """Return the device's copy of `staging`, and a function that brings it up to date."""
        if self.xp is np:
            return staging, lambda: None
        received = self.allocate(staging.size, staging.dtype)
        return received, lambda: self.upload(received, staging)

    def synchronize(self) -> None:
        """Wait for all that has been run."""

    def sum_over_workers(self, world: Any) -> Callable[[Array], None]:
        """Return a function that adds up an array over the ranks of an MPI communicator, in place."""
        from mpi4py import MPI

        if len(set(world.allgather(self.xp.__name__))) > 1:
            raise RnnlmError("some workers have a GPU and some have none: set device to cpu or cuda")
        return lambda array: world.Allreduce(MPI.IN_PLACE, array)

    def chunk_rows(self, columns: int, learning: bool) -> int:
        """The most rows of logits to work on at once."""
        return max(1, self.logits_per_chunk // columns)

    def projects_by_step(self, sequences: int) -> bool:
        """Whether a layer that is not learning had better multiply its input within the time loop."""
        return False

    def memory_bytes(self) -> int | None:
        """The most memory that a model could use here, if known."""
        return None

    def verify(self, subject: object, compute: Callable[["Backend"], Mapping[str, np.ndarray]]) -> None:
        """On hardware that our tests may never have seen: fail unless `compute` agrees with the oracle.

        `subject` says what is computed, so that a pass can be remembered.
        """

    # Recording.

    def new_program(self) -> Program:
        return Program()

    @contextmanager
    def record(self) -> Iterator[Program]:
        outer = self._program, self._context
        self._program, self._context = self.new_program(), Launch(None, "", "", None, 0)
        try:
            yield self._program
        finally:
            self._program, self._context = outer

    @contextmanager
    def _marking(self, **marks: Any) -> Iterator[None]:
        outer, self._context = self._context, replace(self._context, **marks)
        try:
            yield
        finally:
            self._context = outer

    def section(self, name: str) -> AbstractContextManager[None]:
        """Name the operations within, for the timers."""
        return self._marking(section=name)

    def only_with(self, option: str) -> AbstractContextManager[None]:
        """The operations within run only when `Program.run` is given this option."""
        return self._marking(option=option)

    def side_stream(self) -> AbstractContextManager[None]:
        """Hint that nothing waits for the operations within just yet. It never changes a result."""
        self._branches += 1
        return self._marking(branch=self._branches)

    def expect(self, *arrays: Array) -> None:
        """Hint that these are used just after the next product, and have a row for each of its rows."""

    def training_step(self) -> AbstractContextManager[None]:
        """The products within are in `step_precision`, which may be coarser than `precision`."""
        return nullcontext()

    def launch(self, name: str, work: Any) -> None:
        self._program.launches.append(replace(self._context, name=name, work=work))

    # Operations.

    def map(self, formula: Formula, outputs: Array | Sequence[Array], *inputs: Array) -> None:
        """outputs = formula(inputs). Inputs broadcast, and may be outputs too. Any of them may be Rows."""
        outputs = as_list(outputs)

        def work() -> None:
            places = _places([*outputs, *inputs])
            values = [x[rows] for x, rows in places[len(outputs) :]]
            results = [self.xp.array(result) for result in as_tuple(formula(*values))]
            for (output, rows), result in zip(places[: len(outputs)], results, strict=True):
                output[rows] = result

        self.launch(formula.__name__, work)

    def sum(self, formula: Formula, axis: int, out: Array, *inputs: Array, accumulate: bool = False) -> None:
        """out = formula(inputs), summed along an axis. Along axis 0, inputs may be Rows."""

        def compute() -> Array:
            return formula(*(x[rows] for x, rows in _places(inputs))).sum(axis, keepdims=True)

        self._store(f"sum {formula.__name__}", out, compute, accumulate)

    def operand(self, x: Array) -> Array:
        """Return x in the form that `matmul` takes."""
        if x.dtype == self.operand_type:
            return x
        rounded = self.zeros(x.shape[0], x.shape[1], self.operand_type)
        self.map(same, rounded, x)
        return rounded

    def pack(self, b: Array) -> Any:
        """Return a right-hand operand in the layout that is quickest for many products."""
        return b

    def matmul(self, out: Array, a: Array, b: Any, accumulate: bool = False) -> None:
        """out = a @ b, real or an operand. Each is whole rows of an array from `zeros`, maybe transposed."""
        self._store("matmul", out, lambda: self._rounded(a) @ self._rounded(b), accumulate)

    def gather(self, out: Array, table: Array, ids: Array) -> None:
        """out[n] = table[ids[n]], of one type."""
        self._store("gather", out, lambda: table[ids[:, 0]], accumulate=False)

    def take(self, table: Array, ids: Array) -> Array:
        """Return a new array that `gather` fills."""
        rows = self.zeros(len(ids), table.shape[1], table.dtype)
        self.gather(rows, table, ids)
        return rows

    def scatter(self, table: Array, ids: Array, rows: Array, accumulate: bool = False) -> None:
        """table[id] = the sum of the rows with that id. The table's other rows are left alone."""

        def work() -> None:
            if not accumulate:
                table[ids[:, 0]] = 0
            self.xp.add.at(table, ids[:, 0], rows)

        self.launch("scatter", work)

    def scan(self, sums: Array, factors: Array, sequences: int, reverse: bool = False) -> None:
        """sums[t] += factors[t] * sums[t - 1] for each step t from 1 on, where a step has `sequences` rows.

        In `reverse` it is the adjoint: sums[t - 1] += factors[t] * sums[t], from the last step back.
        """

        def work() -> None:
            for start in range(sequences, len(sums), sequences)[:: -1 if reverse else 1]:
                earlier, later = slice(start - sequences, start), slice(start, start + sequences)
                source, target = (later, earlier) if reverse else (earlier, later)
                sums[target] += factors[later] * sums[source]

        self.launch("scan", work)

    def softmax(self, job: Softmax) -> None:
        xp = self.xp

        def work() -> None:
            rows, targets = xp.arange(len(job.logits)), job.targets[:, 0]
            scores = job.logits + job.bias
            if job.class_range is not None:
                columns = xp.arange(scores.shape[1])
                scores[(columns < job.class_range[:, :1]) | (columns >= job.class_range[:, 1:])] = -np.inf
            scores -= scores.max(axis=1, keepdims=True)
            odds = xp.exp(scores)
            total = odds.sum(axis=1, keepdims=True)
            job.logprob[...] = scores[rows, targets][:, None] - xp.log(total)
            if job.gradient is not None:
                odds /= total
                odds[rows, targets] -= 1
                job.gradient[...] = odds * job.weights

        self.launch("softmax", work)

    def rule_out(self, logits: Array, words: Array, targets: Array) -> None:
        """Give no chance to a column whose word is its row's target. `words`, [V, 1], are in rising order."""
        self.map(_unless_target, logits, logits, words.T, targets)

    def target_logprobs(self, logprob: Array, x: Array, packed: Any, bias: Array, targets: Array) -> None:
        """logprob = ln softmax(x @ packed + bias) at the targets. `packed` is from `pack`."""
        rows, columns = len(x), bias.shape[1]
        chunk_rows = ceil_div(rows, ceil_div(rows, self.chunk_rows(columns, learning=False)))
        logits = self.zeros(chunk_rows, columns)
        for start in range(0, rows, chunk_rows):
            chunk, used = slice(start, start + chunk_rows), logits[: rows - start]
            self.matmul(used, x[chunk], packed)
            self.softmax(Softmax(used, bias, targets[chunk], logprob[chunk]))

    def group_order(self, classes: Array, count: int) -> tuple[Reorder, Reorder]:
        """How to sort rows by class, as `grouped_logits` needs, and back. There are `count` classes."""
        order, inverse = (self.zeros(len(classes), 1, np.uint32) for _ in range(2))
        self.sort_rows(order, inverse, classes, count)
        return lambda rows: self.take(rows, order), lambda rows: self.take(rows, inverse)

    def sort_rows(self, order: Array, inverse: Array, classes: Array, count: int) -> None:
        self._store("sort", order, lambda: self.xp.argsort(classes, axis=0, kind="stable"), accumulate=False)
        self._store("sort", inverse, lambda: self.xp.argsort(order, axis=0), accumulate=False)

    def grouped_logits(self, logits: Array, x: Array, weight: Array, class_range: Array) -> None:
        """logits = x @ weight.T, at least within each row's class_range."""
        self.matmul(logits, x, weight.T)

    def logits_backward(
        self, job: Softmax, x: Array, weight: Array, gradients: Sequence[Array], accumulate: tuple[bool, bool]
    ) -> None:
        """From a softmax's gradient to those of x, the weight and the bias; the last two may accumulate."""
        backward = self._dense_backward if job.class_range is None else self.grouped_backward
        backward(job, x, weight, gradients, accumulate)

    def _dense_backward(
        self, job: Softmax, x: Array, weight: Array, gradients: Sequence[Array], accumulate: tuple[bool, bool]
    ) -> None:
        d_x, d_weight, d_bias = gradients
        self.matmul(d_x, job.gradient, weight)
        self.linear_gradients(d_weight, d_bias, job.gradient, x, accumulate)

    # Here the gradient is zero outside a row's class. The tuned back ends neither write nor read it there.
    grouped_backward = _dense_backward

    def linear_gradients(
        self, d_weight: Array, d_bias: Array, d_y: Array, x: Array, accumulate: tuple[bool, bool]
    ) -> None:
        """The gradients of the weight and the bias in y = x @ weight.T + bias. `d_y` and `x` are operands."""
        with self.side_stream():
            self.matmul(d_weight, d_y.T, x, accumulate[0])
        with self.side_stream():
            self.sum(same, 0, d_bias, d_y, accumulate=accumulate[1])

    def gate_gradients(
        self, d_weights: Sequence[Array], d_bias: Array, d_y: Array, xs: Sequence[Array]
    ) -> None:
        """The same for y = xs[0] @ weights[0].T + xs[1] @ weights[1].T + bias, with nothing accumulated."""
        self.linear_gradients(d_weights[0], d_bias, d_y, xs[0], (False, False))
        with self.side_stream():
            self.matmul(d_weights[1], d_y.T, xs[1])

    def recur(self, layer: Recurrence) -> None:
        """Run a layer over its window."""
        self.time_loop(layer, layer.start_forward(self), range(layer.steps))

    def recur_backward(self, layer: Recurrence, d_output: Array, d_gates: list[Array]) -> None:
        self.time_loop(layer, layer.start_backward(self, d_output, d_gates), range(layer.steps)[::-1])
        layer.finish_backward(self)

    def time_loop(self, layer: Recurrence, step: Step, times: range) -> None:
        for time in times:
            step(time)

    def _store(self, name: str, out: Array, compute: Callable[[], Array], accumulate: bool) -> None:
        def work() -> None:
            out[...] = out + compute() if accumulate else compute()

        self.launch(name, work)

    def _rounded(self, x: Array) -> Array:
        if self.precision != "bfloat16":
            return x
        bits = self.xp.ascontiguousarray(x).view(np.uint32)
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000).view(np.float32)
