"""The tuned CPU back end: each operation is one Numba kernel."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from rnnlm.arithmetic import ceil_div, round_up
from rnnlm.backend.cpu import grouped, machine, products, row_kernels, softmax
from rnnlm.backend.cpu.arguments import Kernel, Work, address_of, aligned_zeros, compiled
from rnnlm.backend.cpu.elementwise import apply_formula, describe, formula_code
from rnnlm.backend.cpu.formats import bfloat16, bfloat16x6, float32, int8, int8_avx2, int16, winograd
from rnnlm.backend.cpu.grouped import ROWS, WHOLE, WORDS
from rnnlm.backend.cpu.machine import CACHED_BYTES
from rnnlm.backend.cpu.packing import BLOCK_ROWS
from rnnlm.backend.cpu.runner import MOST_PARTS, CompiledProgram, Crew, chain
from rnnlm.backend.cpu.simd import LINE
from rnnlm.backend.formula import Formula, zero
from rnnlm.backend.plain import Backend, Softmax, as_list, unwrap_rows
from rnnlm.backend.program import Array, Program
from rnnlm.backend.recurrence import Recurrence, Step

NUMBER_FORMATS = {"float32": float32, "bfloat16": bfloat16, "int16": int16, "int8": int8}
if machine.AVX2 and machine.WIDTH == 8:
    NUMBER_FORMATS["int8"] = int8_avx2
# Of B. A model with none so large is quick anyway, and is spared two seconds of compiling.
LEAST_WINOGRAD_ELEMENTS = 2**21
# In a smaller product, splitting floats into parts takes longer than AMX saves.
LEAST_SPLIT_ROWS, LEAST_SPLIT_COLUMNS, LEAST_SPLIT_ELEMENTS = 192, 1024, 2**19
SLAB_COLUMNS = 1024 if machine.AMX else 512  # at most


@dataclass(frozen=True)
class Packed:
    transposed: np.ndarray
    panels: np.ndarray


class CpuBackend(Backend):
    row_alignment = LINE // 4
    keeps_within_classes = True
    # The least work that is worth a thread, in elements touched. A product's multiply-add counts a sixteenth.
    grain = 4096
    # Enough to repay reading all the recurrent weights. A quarter as many do, if those stay in its cache.
    sequences_for_a_thread = 16

    def __init__(self, precision: str = "auto", threads: int | None = None) -> None:
        super().__init__(machine.fastest_precision() if precision == "auto" else precision)
        if precision == "auto":
            self.step_precision = machine.fastest_step_precision()
        self.threads = min(threads or machine.default_threads(), MOST_PARTS)
        self.description = (
            f"cpu ({self.threads} thread{'s' * (self.threads > 1)}, {32 * machine.WIDTH}-bit vectors)"
        )
        self._format = NUMBER_FORMATS[self.precision]
        self._crew = Crew()
        self._by_sequences = False
        self._expected: Array = None
        self._scratch = self.zeros(self.threads, products.SCRATCH_BYTES // 4)
        self._shared_panels = self.allocate(2**23, np.float32)  # only what is used takes memory

    def pitch(self, columns: int) -> int:
        # Rows that are a large power of two apart would all compete for the same few sets of a cache.
        pitch = super().pitch(columns)
        return pitch if pitch % 512 else pitch + self.row_alignment

    def allocate(self, elements: int, dtype: Any) -> Array:
        return aligned_zeros(elements, dtype)

    def chunk_rows(self, columns: int, learning: bool) -> int:
        most, cached = super().chunk_rows(columns, learning), 2**21 // columns
        if learning:
            # Each chunk packs the weight twice and adds to its gradient, which takes many rows to repay.
            return min(3 * most, max(2 * products.BLOCK_DEPTH, cached))
        return min(most, max(4 * BLOCK_ROWS, cached))

    def projects_by_step(self, sequences: int) -> bool:
        # The gates then never leave the cache.
        return sequences >= self.sequences_for_a_thread * self.threads

    def new_program(self) -> Program:
        return CompiledProgram(self._crew)

    @contextmanager
    def training_step(self) -> Iterator[None]:
        self._format = NUMBER_FORMATS[self.step_precision]
        try:
            yield
        finally:
            self._format = NUMBER_FORMATS[self.precision]

    def expect(self, *arrays: Array) -> None:
        self._expected = np.array([(address_of(x), x.strides[0]) for x in arrays], np.int64)

    def map(self, formula: Formula, outputs: Array | Sequence[Array], *inputs: Array) -> None:
        self._elementwise(formula.__name__, formula, as_list(outputs), inputs, as_list(outputs)[0].shape)

    def sum(self, formula: Formula, axis: int, out: Array, *inputs: Array, accumulate: bool = False) -> None:
        shape = np.broadcast_shapes(*(x.shape for x in inputs))
        self._elementwise(f"sum {formula.__name__}", formula, [out], inputs, shape, axis, accumulate)

    def _elementwise(
        self,
        name: str,
        formula: Formula,
        outputs: list[Array],
        inputs: Sequence[Array],
        shape: tuple[int, ...],
        axis: int | None = None,
        accumulate: bool = False,
    ) -> None:
        arrays, indexed, selection = unwrap_rows([*outputs, *inputs])
        kinds, places = describe(arrays, indexed)
        (rows, columns), (ids, count) = shape, selection or (None, None)
        threads = self._threads_for(rows * columns * (len(arrays) if axis is None else 1))
        work = Work.of(
            apply_formula,
            threads,
            alive=arrays,
            code=formula_code(
                formula, kinds[: len(outputs)], kinds[len(outputs) :], axis, accumulate and axis == 1
            ),
            operands=places,
            rows=rows,
            columns=columns,
            ids=ids,
            count=count,
            # Threads share out rows where they can: slices of columns meet inside cache lines, which bounce.
            by_columns=axis == 0 or (axis is None and rows < 2 * threads and not self._by_sequences),
            cleared=arrays[0] if axis == 0 and not accumulate else None,
        )
        self.launch(name, work)

    def pack(self, b: Array) -> Packed:
        return self._pack(b, self.zeros(*self._panels_shape(b)))

    def _format_for(self, b: Array, rows: int = 0) -> ModuleType:
        """The rows of A make no difference to how B is packed."""
        if self._format is float32 and machine.SPARE_ADDERS and b.size >= LEAST_WINOGRAD_ELEMENTS:
            return winograd
        large = (
            rows >= LEAST_SPLIT_ROWS and b.shape[1] >= LEAST_SPLIT_COLUMNS and b.size >= LEAST_SPLIT_ELEMENTS
        )
        return bfloat16x6 if self._format is float32 and machine.AMX and large else self._format

    def _panels_shape(self, b: Array) -> tuple[int, int]:
        return ceil_div(b.shape[1], machine.PANEL), products.panel_size(len(b), self._format_for(b))

    def _pack(self, b: Array, panels: Array) -> Packed:
        arguments = {"panels": panels, "b": b.T, "scratch": self._scratch}
        self._start("pack", products.pack_panels, b.size, **arguments, number_format=self._format_for(b))
        return Packed(b.T, panels)

    def _pack_together(self, b: Array) -> Array | None:
        """Panels for the next product alone, so that threads which share B need not each pack it."""
        extent = self.extent(*self._panels_shape(b))
        if not CACHED_BYTES < 4 * extent <= self._shared_panels.nbytes:
            return None
        return self._pack(b, self.carve(self._shared_panels, *self._panels_shape(b))).panels

    def matmul(self, out: Array, a: Array, b: Any, accumulate: bool = False) -> None:
        self._multiply(out, a, b, accumulate)

    def linear_gradients(
        self, d_weight: Array, d_bias: Array, d_y: Array, x: Array, accumulate: tuple[bool, bool]
    ) -> None:
        if not accumulate[1]:
            self.map(zero, d_bias)
        self._multiply(d_weight, d_y.T, x, accumulate[0], a_sums=d_bias)

    def gate_gradients(
        self, d_weights: Sequence[Array], d_bias: Array, d_y: Array, xs: Sequence[Array]
    ) -> None:
        self.map(zero, d_bias)
        self._multiply(d_weights[0], d_y.T, xs[0], False, d_bias, second=(d_weights[1], xs[1]))

    def _multiply(
        self,
        out: Array,
        a: Array,
        b: Any,
        accumulate: bool,
        a_sums: Array = None,
        second: tuple[Array, Array] | None = None,
    ) -> None:
        """`second` is another output, and its B."""
        transposed, panels = (b.transposed, b.panels) if isinstance(b, Packed) else (b.T, None)
        (height, width), threads = out.shape, self._threads_for(_product_work(len(out), transposed))

        def cost(down: int) -> float:
            """A thread's multiplying and packing. Its columns of a packed B stay in its own cache."""
            rows, columns = ceil_div(height, down), round_up(ceil_div(width, threads // down), machine.PANEL)
            return rows * columns + 10 * (rows + columns)

        grids = [down for down in range(1, threads + 1) if threads % down == 0]
        threads_down = threads if self._by_sequences else min(grids, key=cost)
        number_format = self._format_for(transposed.T, height)
        if second and (threads_down < threads or self._format_for(second[1], height) is not number_format):
            self._multiply(second[0], a, second[1], accumulate)
            second = None
        if panels is None and threads_down > 1 and not self._by_sequences:
            panels = self._pack_together(b)
        work = Work.of(
            products.multiply,
            threads,
            c=out,
            a=a,
            b=transposed,
            panels=panels,
            a_sums=a_sums,
            second_c=second and second[0],
            second_panels=second and self.pack(second[1]).panels,
            expected=self._expected,
            scratch=self._scratch,
            accumulate=accumulate,
            threads_down=threads_down,
            any_depth=isinstance(b, Packed),
            number_format=number_format,
        )
        self.launch("matmul", work)
        self._expected = None

    def gather(self, out: Array, table: Array, ids: Array) -> None:
        self._start("gather", row_kernels.gather, out.size, out=out, table=table, ids=ids)

    def scatter(self, table: Array, ids: Array, rows: Array, accumulate: bool = False) -> None:
        self._start(
            "scatter", row_kernels.scatter, rows.size, table=table, ids=ids, rows=rows, accumulate=accumulate
        )

    def scan(self, sums: Array, factors: Array, sequences: int, reverse: bool = False) -> None:
        self._start(
            "scan",
            row_kernels.scan,
            sums.size,
            sums=sums,
            factors=factors,
            sequences=sequences,
            reverse=reverse,
        )

    def softmax(self, job: Softmax) -> None:
        arguments = dict(vars(job))
        gradient = arguments.pop("gradient")
        assert gradient is None or gradient.ctypes.data == job.logits.ctypes.data
        self._start("softmax", softmax.softmax, job.logits.size, **arguments)

    def rule_out(self, logits: Array, words: Array, targets: Array) -> None:
        self._start("rule out", softmax.rule_out, logits.size, logits=logits, words=words, targets=targets)

    def target_logprobs(self, logprob: Array, x: Array, packed: Any, bias: Array, targets: Array) -> None:
        panels_in_slab = min(
            max(CACHED_BYTES // 2 // packed.panels[0].nbytes, 4), SLAB_COLUMNS // machine.PANEL
        )
        slab_columns, number_format = (
            panels_in_slab * machine.PANEL,
            self._format_for(packed.transposed.T, len(x)),
        )
        block_rows = bfloat16x6.MOST_ROWS if number_format is bfloat16x6 else BLOCK_ROWS
        tops, masses = (self.zeros(ceil_div(bias.shape[1], slab_columns), len(x)) for _ in range(2))
        self._start(
            "matmul and softmax",
            softmax.score_slabs,
            _product_work(len(x), packed.transposed),
            multiply=compiled(products.multiply, number_format),
            target_scores=logprob,
            tops=tops,
            masses=masses,
            x=x,
            weight=packed.transposed,
            panels=packed.panels,
            bias=bias,
            targets=targets,
            slab_columns=slab_columns,
            block_rows=block_rows,
            blocks=self.zeros(self.threads * block_rows, slab_columns),
            scratch=self._scratch,
        )
        self._start("softmax", softmax.join_slabs, 16 * tops.size, logprob=logprob, tops=tops, masses=masses)

    def sort_rows(self, order: Array, inverse: Array, classes: Array, count: int) -> None:
        places = self.zeros(count, 1, np.uint32)
        self._start("sort", grouped.sort_rows, 1, order=order, inverse=inverse, keys=classes, places=places)

    def grouped_logits(self, logits: Array, x: Array, weight: Array, class_range: Array) -> None:
        self._by_groups(class_range, (ROWS, WORDS, WHOLE), logits, x, weight.T)

    def grouped_backward(
        self, job: Softmax, x: Array, weight: Array, gradients: Sequence[Array], accumulate: tuple[bool, bool]
    ) -> None:
        for gradient, adding in zip(gradients[1:], accumulate, strict=True):
            if not adding:
                self.map(zero, gradient)
        assert job.gradient is not None
        (d_x, d_weight, d_bias), ones = gradients, self.array(np.ones((1, len(x))))
        self._by_groups(job.class_range, (ROWS, WHOLE, WORDS), d_x, job.gradient, weight)
        self._by_groups(job.class_range, (WORDS, WHOLE, ROWS), d_weight, job.gradient.T, x)
        self._by_groups(job.class_range, (WHOLE, WORDS, ROWS), d_bias, ones, job.gradient)

    def _by_groups(
        self, class_range: Array, axes: tuple[int, int, int], out: Array, a: Array, b: Array
    ) -> None:
        """a @ b within each class. `axes` says what its height, width and depth run over."""
        # Never int8: these are small, and a gradient can be their B.
        precision = machine.fastest_precision() if self.precision == "int8" else self.precision
        self._start(
            "grouped matmul",
            grouped.multiply_by_groups,
            _product_work(len(out), b),
            multiply=compiled(products.multiply, NUMBER_FORMATS[precision]),
            c=out,
            a=a,
            b=b.T,
            scratch=self._scratch,
            class_range=class_range,
            **dict(zip(("height_axis", "width_axis", "depth_axis"), axes, strict=True)),
        )

    def time_loop(self, layer: Recurrence, step: Step, times: range) -> None:
        """Given enough sequences, each thread takes its own through the whole window, with no barrier."""
        cached = layer.weight.nbytes // self._format.PER_WORD <= CACHED_BYTES
        if layer.sequences * (4 if cached else 1) < self.sequences_for_a_thread * self.threads:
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
        self.launch("recurrence", Work.of(chain, self.threads, alive=works, kernels=table))

    def _threads_for(self, work: int) -> int:
        return self.threads if self._by_sequences else max(1, min(self.threads, work // self.grain))

    def _start(self, name: str, kernel: Kernel, work: int, /, **arguments: Any) -> None:
        self.launch(name, Work.of(kernel, self._threads_for(work), **arguments))


def _product_work(rows: int, b: Array) -> int:
    return max(rows, 8) * b.size // 16
