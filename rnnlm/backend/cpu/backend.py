"""The tuned CPU back end: each operation is one Numba kernel."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rnnlm.arithmetic import round_up
from rnnlm.backend.cpu import grouped, machine, packing, products, row_kernels
from rnnlm.backend.cpu.arguments import Work, aligned_zeros
from rnnlm.backend.cpu.compiling import KernelFunction
from rnnlm.backend.cpu.elementwise import formula_kernel
from rnnlm.backend.cpu.grouped import ROWS, WHOLE, WORDS
from rnnlm.backend.cpu.runner import MOST_PARTS, CompiledProgram, chain
from rnnlm.backend.cpu.simd import LINE
from rnnlm.backend.formula import Formula, zero
from rnnlm.backend.plain import Backend, Reorder, Softmax, as_list, unwrap_rows
from rnnlm.backend.program import Array, Program
from rnnlm.backend.recurrence import Recurrence, Step


@dataclass(frozen=True)
class Packed:
    transposed: np.ndarray
    panels: np.ndarray


class CpuBackend(Backend):
    row_alignment = LINE // 4
    # The least work that is worth a thread, in elements touched. A product's multiply-add counts a sixteenth.
    grain = 4096
    # Enough to repay reading all the recurrent weights. Under 2, `map` would not share out rows.
    sequences_for_a_thread = 16

    def __init__(self, precision: str = "auto", threads: int | None = None) -> None:
        if precision == "auto":
            precision = machine.FASTEST_PRECISION
        super().__init__(precision)
        self.threads = min(threads or machine.default_threads(), MOST_PARTS)
        self.description = (
            f"cpu ({self.threads} thread{'s' * (self.threads > 1)}, {32 * machine.WIDTH}-bit vectors)"
        )
        self._by_sequences = False
        self._scratch = self.zeros(self.threads, products.SCRATCH_BYTES // 4)

    def allocate(self, elements: int, dtype: Any) -> Array:
        return aligned_zeros(elements, dtype)

    def chunk_rows(self, columns: int, learning: bool) -> int:
        most, cached = super().chunk_rows(columns, learning), 2**21 // columns
        if learning:
            # Each chunk packs the weight twice and adds to its gradient, which takes many rows to repay.
            return min(3 * most, max(2 * products.BLOCK_DEPTH, cached))
        return min(most, max(5 * packing.BLOCK_ROWS, cached))

    def new_program(self) -> Program:
        return CompiledProgram()

    def map(self, formula: Formula, outputs: Array | Sequence[Array], *inputs: Array) -> None:
        outputs = as_list(outputs)
        rows, columns = outputs[0].shape
        arrays, indexed, selection = unwrap_rows([*outputs, *inputs])
        kernel = formula_kernel(formula, len(outputs), *self._kinds(arrays), indexed)
        self._start(
            formula.__name__, kernel, rows * columns * len(arrays), *arrays, rows, columns, *selection
        )

    def sum(self, formula: Formula, axis: int, out: Array, *inputs: Array, accumulate: bool = False) -> None:
        rows, columns = np.broadcast_shapes(*(x.shape for x in inputs))
        arrays, indexed, selection = unwrap_rows([out, *inputs])
        kernel = formula_kernel(formula, 1, *self._kinds(arrays), indexed, axis, accumulate)
        self._start(f"sum {formula.__name__}", kernel, rows * columns, *arrays, rows, columns, *selection)

    def pack(self, b: Array) -> Packed:
        panels = self.zeros(
            -(-b.shape[1] // machine.PANEL), products.panel_size(len(b), packing.KINDS[self.precision])
        )
        self._start(
            "pack", products.kernel(products.pack_panels, self.precision), b.size, panels, b.T, self._scratch
        )
        return Packed(b.T, panels)

    def matmul(self, out: Array, a: Array, b: Any, accumulate: bool = False) -> None:
        self.launch("matmul", self._product(out, a, b, accumulate, by_rows=self._by_sequences or None))

    def _product(self, out: Array, a: Array, b: Any, accumulate: bool, by_rows: bool | None = None) -> Work:
        """Threads share out the result as is cheapest, unless `by_rows` says how."""
        transposed, panels = (b.transposed, b.panels) if isinstance(b, Packed) else (b.T, None)
        height, width = out.shape
        threads = self._threads_for(max(height, 8) * transposed.size // 16)

        def cost(down: int) -> float:
            """A thread's multiplying and packing. Its columns of a packed B stay in its own cache."""
            own_rows, own_columns = (
                -(-height // down),
                round_up(-(-width // (threads // down)), machine.PANEL),
            )
            return own_rows * own_columns + 10 * (own_rows + own_columns)

        if by_rows is None:
            down = min((down for down in range(1, threads + 1) if threads % down == 0), key=cost)
        else:
            down = threads if by_rows else 1
        kernel = products.kernel(products.multiply, self.precision)
        return Work.of(kernel, threads, out, a, transposed, panels, self._scratch, accumulate, down)

    def gather(self, out: Array, table: Array, ids: Array) -> None:
        self._start("gather", row_kernels.gather, out.size, out, table, ids)

    def scatter(self, table: Array, ids: Array, rows: Array, accumulate: bool = False) -> None:
        self._start("scatter", row_kernels.scatter, rows.size, table, ids, rows, accumulate)

    def softmax(self, job: Softmax) -> None:
        assert job.gradient is None or job.gradient.ctypes.data == job.logits.ctypes.data
        arguments = job.logprob, job.logits, job.bias, job.targets, job.class_range, job.weights
        self._start("softmax", row_kernels.softmax, job.logits.size, *arguments)

    def group_order(self, classes: Array, count: int) -> tuple[Reorder, Reorder]:
        order, inverse, places = (
            self.zeros(rows, 1, np.uint32) for rows in (len(classes), len(classes), count)
        )
        self._start("sort", grouped.sort_rows, 1, order, inverse, classes, places)
        return lambda rows: self.take(rows, order), lambda rows: self.take(rows, inverse)

    def grouped_logits(self, logits: Array, x: Array, weight: Array, class_range: Array) -> None:
        self._by_groups(class_range, (ROWS, WORDS, WHOLE), logits, x, weight.T)

    def logits_backward(
        self,
        job: Softmax,
        x: Array,
        weight: Array,
        gradients: tuple[Array, Array, Array],
        accumulate: tuple[bool, bool],
    ) -> None:
        if job.class_range is None:
            super().logits_backward(job, x, weight, gradients, accumulate)
            return
        for gradient, adding in zip(gradients[1:], accumulate, strict=True):
            if not adding:
                self.map(zero, gradient)
        assert job.gradient is not None
        (d_x, d_weight, d_bias), ones = gradients, self.array(np.ones((1, len(x))))
        self._by_groups(job.class_range, (ROWS, WHOLE, WORDS), d_x, job.gradient, weight)
        self._by_groups(job.class_range, (WORDS, WHOLE, ROWS), d_weight, job.gradient.T, x)
        self._by_groups(job.class_range, (WHOLE, WORDS, ROWS), d_bias, ones, job.gradient)

    def time_loop(self, layer: Recurrence, step: Step, times: range) -> None:
        """Given enough sequences, each thread takes its own through the whole window, with no barrier."""
        if layer.sequences < self.sequences_for_a_thread * self.threads:
            super().time_loop(layer, step, times)
            return
        self._by_sequences = True
        try:
            with self.record() as steps:
                super().time_loop(layer, step, times)
        finally:
            self._by_sequences = False
        works = [launch.work for launch in steps.launches]
        table = np.array([(work.code, work.fields.ctypes.data) for work in works], np.int64)
        self.launch("recurrence", replace(Work.of(chain, self.threads, table), alive=(table, *works)))

    def _by_groups(
        self, class_range: Array, axes: tuple[int, int, int], out: Array, a: Array, b: Array
    ) -> None:
        """a @ b within each class range. `axes` are height, width and depth. A sum over rows adds to out."""
        whole = self._product(out, a, b, accumulate=axes[2] == ROWS, by_rows=axes[0] == WORDS)
        copies = self.array(np.tile(whole.fields.ravel(), (whole.threads, 1)), np.int64)
        work = Work.of(
            grouped.multiply_by_groups, whole.threads, whole.code, whole.fields, copies, class_range, *axes
        )
        self.launch("grouped matmul", replace(work, alive=(work.alive, whole)))

    def _kinds(self, inputs: Sequence[Array]) -> tuple[tuple[bool, ...], tuple[bool, ...]]:
        assert all(x.shape[1] == 1 or x.strides[1] == 4 for x in inputs)
        return tuple(x.dtype == np.uint32 for x in inputs), tuple(x.shape[1] == 1 for x in inputs)

    def _threads_for(self, work: int) -> int:
        return self.threads if self._by_sequences else max(1, min(self.threads, work // self.grain))

    def _start(self, name: str, kernel: KernelFunction, work: int, *arguments: Array | int | None) -> None:
        self.launch(name, Work.of(kernel, self._threads_for(work), *arguments))
