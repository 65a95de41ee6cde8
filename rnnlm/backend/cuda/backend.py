"""The tuned GPU back end: each operation is one launch of a kernel in kernels/, or of cuBLAS."""

import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rnnlm.arithmetic import ceil_div, round_up
from rnnlm.backend import cache
from rnnlm.backend.cuda import nccl, source
from rnnlm.backend.cuda.cublas import Factor, Gemm
from rnnlm.backend.cuda.driver import WORKSPACE_BYTES, Driver
from rnnlm.backend.cuda.persistent import Persistent
from rnnlm.backend.cuda.plans import Plan, plans, shortlist
from rnnlm.backend.cuda.program import GraphProgram, TimedProgram, Work
from rnnlm.backend.cuda.source import BFLOAT16, Constants
from rnnlm.backend.formula import Formula, same
from rnnlm.backend.plain import Backend, Softmax, as_list, unwrap_rows
from rnnlm.backend.program import Array, Program
from rnnlm.backend.recurrence import FusedRecurrence, Recurrence
from rnnlm.errors import RnnlmError
from rnnlm.files import source_digest


def _bits(flags: Sequence[bool]) -> str:
    return f"{sum(flag << place for place, flag in enumerate(flags))}ull"


class CudaBackend(Backend):
    row_alignment = 32
    logits_per_chunk = 2**27
    keeps_within_classes = asynchronous = True
    wide_from = 2**15  # elements; smaller arrays gain more from many threads than from wide accesses
    rows_for_a_block = 256  # the fewest, of a sum down columns

    def __init__(self, driver: Driver, precision: str = "auto", profile: bool = False) -> None:
        tensor_cores = driver.capability >= 80
        if precision == "auto":
            precision = "bfloat16" if tensor_cores else "float32"
        if precision in ("int16", "int8") or (precision == "bfloat16" and not tensor_cores):
            raise RnnlmError(f"{driver.name} has no {precision} products: set precision to float32 or auto")
        super().__init__(precision, driver.xp)
        self.driver, self.profile = driver, profile
        self.description = driver.name
        self.operand_type = BFLOAT16 if precision == "bfloat16" else np.float32
        # One for the critical path and one for the branches, whose products therefore take turns.
        self._workspaces = [self.allocate(WORKSPACE_BYTES, np.uint8) for _ in range(2)]

    def extent(self, rows: int, columns: int) -> int:
        # Products are rounded up to whole eights, over zeros, which lets cuBLAS use its fast kernels.
        return super().extent(rows if rows == 1 else round_up(rows, 8), columns)

    def allocate(self, elements: int, dtype: Any) -> Array:
        self.driver.activate()
        try:
            return super().allocate(elements, dtype)
        except MemoryError as error:
            raise MemoryError(
                f"{self.description} is out of memory: lower train.batch_size, train.bptt or the model's "
                "size, or choose another device"
            ) from error

    def upload(self, array: Array, values: np.ndarray | float) -> None:
        self.driver.activate()
        super().upload(array, values)

    def download(self, array: Array) -> np.ndarray:
        self.driver.activate()
        return super().download(array)

    def channel(self, staging: np.ndarray) -> tuple[Array, Callable[[], None]]:
        self.driver.activate()
        return self.driver.channel(staging)

    def synchronize(self) -> None:
        self.driver.activate()
        self.driver.synchronize()

    def sum_over_workers(self, world: Any) -> Callable[[Array], None]:
        super().sum_over_workers(world)  # every rank takes part in its check
        self.driver.activate()
        return nccl.summing_over_ranks(world.rank, world.size, world.bcast)

    def memory_bytes(self) -> int:
        return self.driver.memory_bytes

    def new_program(self) -> Program:
        self.driver.activate()  # recording compiles, and may time kernels
        return TimedProgram(self.driver) if self.profile else GraphProgram(self.driver)

    def verify(self, subject: object, compute: Callable[[Backend], Mapping[str, np.ndarray]]) -> None:
        if cache.recall("verified", self.cache_key(subject)) is not None:
            return
        cache.announce_compiling("GPU")
        tuned, plain = compute(self), compute(Backend(self.precision, self.xp))
        tolerance = 3e-2 if self.precision == "bfloat16" else 2e-3
        for name, expected in plain.items():
            error = np.linalg.norm(tuned[name] - expected) / max(float(np.linalg.norm(expected)), 1e-6)
            if not error <= tolerance:
                raise RnnlmError(
                    f"the tuned kernels disagree with plain CuPy on {self.description}: {name} is off by "
                    f"{error:.2g} of its size. Use another precision or device, and report this"
                )
        cache.remember("verified", self.cache_key(subject), b"")

    def map(self, formula: Formula, outputs: Array | Sequence[Array], *inputs: Array) -> None:
        outputs = as_list(outputs)
        rows, columns = outputs[0].shape
        width = self._width([*outputs, *inputs], rows * columns)
        blocks = ceil_div(rows * ceil_div(columns, width), 256)
        self._elementwise(
            formula.__name__,
            formula,
            outputs,
            inputs,
            {"THREADS": 256, "WIDTH": width},
            blocks,
            (rows, columns),
        )

    def sum(self, formula: Formula, axis: int, out: Array, *inputs: Array, accumulate: bool = False) -> None:
        rows, columns = np.broadcast_shapes(*(x.shape for x in inputs))
        width = self._width(inputs, rows * columns)
        shares = 1
        if axis == 0:
            threads, across = 512, 8
            blocks = ceil_div(columns, across * width)
            # A tall and narrow matrix would keep only a few blocks busy, so they share its rows too.
            if (most := min(rows // self.rows_for_a_block, self.driver.multiprocessors // blocks)) > 3:
                shares = most
        else:
            threads, across = 256, 256 if columns > 1024 or rows == 1 else 32
            blocks = ceil_div(rows * across, threads)
        sums = out if shares == 1 else self.zeros(shares, columns)
        constants: Constants = {
            "THREADS": threads,
            "WIDTH": width,
            "AXIS": axis,
            "ACROSS": across,
            "ACCUMULATE": accumulate and shares == 1,
        }
        numbers = rows, columns, shares
        self._elementwise(
            f"sum {formula.__name__}", formula, [sums], inputs, constants, blocks * shares, numbers
        )
        if shares > 1:
            self.sum(same, 0, out, sums, accumulate=accumulate)

    def matmul(self, out: Array, a: Array, b: Any, accumulate: bool = False) -> None:
        assert a.dtype == b.dtype == self.operand_type
        sizes = {"rows": a.shape[0], "columns": b.shape[1], "depth": a.shape[1]}
        factors = []
        for array, axes in ((out, ("rows", "columns")), (a, ("rows", "depth")), (b, ("depth", "columns"))):
            transposed = (
                array.strides[1] != array.itemsize or array.strides[0] < array.shape[1] * array.itemsize
            )
            stored = array.T if transposed else array
            pitch = stored.strides[0] // stored.itemsize
            assert pitch == self.pitch(stored.shape[1])
            sizes[axes[not transposed]] = min(pitch, round_up(stored.shape[1], 8))
            factors.append(Factor(self.driver.address(array), pitch, transposed, array.dtype == BFLOAT16))
        gemm = Gemm(factors[0], factors[1], factors[2], **sizes, accumulate=accumulate)
        workspace = self._workspaces[self._context.branch > 0]
        self.launch(
            "matmul", Work(functools.partial(self.driver.multiply, gemm, workspace), [out, workspace], [a, b])
        )

    def gather(self, out: Array, table: Array, ids: Array) -> None:
        constants: Constants = {"THREADS": 256, "ELEMENT": "bfloat" if out.dtype == BFLOAT16 else "unsigned"}
        self.start("gather", "gather.cu", constants, ceil_div(out.size, 256), [out], [table, ids], out.shape)

    def scatter(self, table: Array, ids: Array, rows: Array, accumulate: bool = False) -> None:
        blocks = len(rows) * ceil_div(rows.shape[1], 256)
        constants: Constants = {"THREADS": 256, "ACCUMULATE": accumulate}
        self.start(
            "scatter",
            "scatter.cu",
            constants,
            blocks,
            [table],
            [ids, rows],
            rows.shape,
            shared_bytes=4 * (32 + 1024),
        )

    def scan(self, sums: Array, factors: Array, sequences: int, reverse: bool = False) -> None:
        numbers = len(sums) // sequences, sequences, sums.shape[1]
        blocks = ceil_div(sequences * sums.shape[1], 64)
        self.start("scan", "scan.cu", {"THREADS": 64, "REVERSE": reverse}, blocks, [sums], [factors], numbers)

    def softmax(self, job: Softmax) -> None:
        rows, columns = job.logits.shape
        usual = columns if job.class_range is None else min(columns, 1024)  # in a row
        threads = 128 if usual <= 2048 else 256 if usual <= 12288 else 1024
        constants: Constants = {
            "THREADS": threads,
            "HELD": min(ceil_div(usual, 4 * threads), 12 if threads < 1024 else 9),
            "BY_CLASS": job.class_range is not None,
            "LEARNING": job.gradient is not None,
            "ROUNDED": job.gradient is not None and job.gradient.dtype == BFLOAT16,
        }
        reads = [job.logits, job.bias, job.targets, job.class_range, job.weights]
        self.start("softmax", "softmax.cu", constants, rows, [job.logprob, job.gradient], reads, [columns])

    def sort_rows(self, order: Array, inverse: Array, classes: Array, count: int) -> None:
        rows = len(classes)
        self.start(
            "sort", "sort.cu", {"THREADS": 64}, ceil_div(rows, 64), [order, inverse], [classes], [rows]
        )

    def grouped_logits(self, logits: Array, x: Array, weight: Array, class_range: Array) -> None:
        constants: Constants = {"LOGITS": True, "THREADS": 128, "BLOCKS_FOR_A_ROW": 4}
        self._grouped(constants, 4 * len(x), [logits], [x, weight, class_range], weight)

    def grouped_backward(
        self, job: Softmax, x: Array, weight: Array, gradients: Sequence[Array], accumulate: tuple[bool, bool]
    ) -> None:
        d_x, *d_parameters = gradients
        blocks = len(x) * ceil_div(x.shape[1], 128)
        constants: Constants = {"INPUT_GRADIENT": True, "THREADS": 128}
        self._grouped(constants, blocks, [d_x], [job.gradient, weight, job.class_range], weight)
        constants = {"THREADS": 128, "ADD_TO_WEIGHT": accumulate[0], "ADD_TO_BIAS": accumulate[1]}
        with self.side_stream():
            self._grouped(constants, len(weight), d_parameters, [job.gradient, x, job.class_range], weight)

    def _grouped(
        self, constants: Constants, blocks: int, writes: list[Array], reads: list[Array], weight: Array
    ) -> None:
        constants |= {"ROUNDED": weight.dtype == BFLOAT16}
        self.start(
            "grouped matmul", "grouped.cu", constants, blocks, writes, reads, [len(reads[0]), *weight.shape]
        )

    def recur(self, layer: Recurrence) -> None:
        if not (isinstance(layer, FusedRecurrence) and Persistent.forward(self, layer).record()):
            super().recur(layer)

    def recur_backward(self, layer: Recurrence, d_output: Array, d_gates: list[Array]) -> None:
        if not (
            isinstance(layer, FusedRecurrence)
            and Persistent.backward(self, layer, d_output, d_gates).record()
        ):
            super().recur_backward(layer, d_output, d_gates)

    def plans(self, layer: Recurrence, backward: bool) -> Sequence[Plan]:
        """The persistent kernels worth trying for a layer."""
        # The kernel's offsets have 32 bits.
        if self.precision != "bfloat16" or layer.steps < 2 or layer.from_input.size >= 2**28:
            return []
        card = self.driver.multiprocessors, self.driver.capability >= 90
        return shortlist(plans(layer.units, layer.cell.gates, layer.sequences, backward, *card))

    def cache_key(self, subject: object) -> str:
        """For something learnt about this code on this card."""
        code = source_digest("backend", "model", "training")
        return repr((self.driver.fingerprint, code, self.precision, subject))

    def _width(self, operands: Sequence[Array], elements: int) -> int:
        arrays = unwrap_rows(operands)[0]
        aligned = all(
            self.driver.address(x) % (4 * x.itemsize) == 0
            and (len(x) == 1 or x.strides[0] % (4 * x.itemsize) == 0)
            for x in arrays
            if x.shape[1] > 1
        )
        return 4 if aligned and elements >= self.wide_from and any(x.shape[1] > 1 for x in arrays) else 1

    def _elementwise(
        self,
        name: str,
        formula: Formula,
        outputs: list[Array],
        inputs: Sequence[Array],
        constants: Constants,
        blocks: int,
        numbers: Sequence[int],
    ) -> None:
        arrays, indexed, selection = unwrap_rows([*outputs, *inputs])
        integers, count = tuple(x.dtype == np.uint32 for x in arrays), len(outputs)
        constants |= {
            "OUTPUTS": count,
            "INDEXED": _bits(indexed),
            "ROUNDED": _bits([x.dtype == BFLOAT16 for x in arrays]),
            "BROADCAST": _bits([x.shape[1] == 1 for x in arrays]),
        }
        text = source.formula_source(formula, integers[count:], integers[:count])
        reads = arrays[count:] + selection
        self.start(name, "elementwise.cu", constants, blocks, arrays[:count], reads, numbers, text)

    def start(
        self,
        name: str,
        file: str,
        constants: Constants,
        blocks: int,
        writes: Sequence[Array],
        reads: Sequence[Array],
        numbers: Sequence[int],
        formula: str = "",
        shared_bytes: int | None = None,
    ) -> None:
        matrices = [*writes, *reads]
        kernel = source.assemble(name, file, constants, len(matrices), formula, shared_bytes)
        self.enqueue(name, kernel, blocks, matrices, numbers, writes)

    def enqueue(
        self,
        name: str,
        kernel: source.Kernel,
        blocks: int,
        matrices: Sequence[Array],
        numbers: Sequence[int],
        writes: Sequence[Array],
    ) -> None:
        """Add a launch, with its `Arguments` (see common.cuh). A matrix that the kernel ignores is None."""
        arguments = b""
        for x in matrices:
            assert x is None or x.shape[1] == 1 or x.strides[1] == x.itemsize
            pitch = 0 if x is None or len(x) == 1 else x.strides[0] // x.itemsize
            arguments += struct.pack("Qq", 0 if x is None else self.driver.address(x), pitch)
        arguments += struct.pack("6i", *numbers, *[0] * (6 - len(numbers)))
        present = [x for x in writes if x is not None], [x for x in matrices if x is not None]
        self.launch(name, Work(self.driver.launcher(kernel, blocks, arguments), *present))
