"""A formula over arrays: stored element by element, or summed along an axis.

One kernel shares out the rows and columns, and calls the formula's own code for each stretch of a row. That
code is written straight from the trace as LLVM IR, since a model has dozens of formulas to compile.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba.core import cgutils

from rnnlm.backend.cpu import simd
from rnnlm.backend.cpu.arguments import Matrix, at, matrix_of, share
from rnnlm.backend.cpu.compiling import Library, emit_call
from rnnlm.backend.cpu.fetching import fetch_far_ahead
from rnnlm.backend.cpu.linking import LONG, code_address
from rnnlm.backend.cpu.machine import WIDTH, XEON
from rnnlm.backend.cpu.simd import FLOAT, INT, LINE, REALS, Vector, read_int32, real, store
from rnnlm.backend.cpu.system import call_code
from rnnlm.backend.formula import Formula, Kind, Statement, trace

# With more arrays than this, the processor's own prefetching loses track of them.
STREAMS = 16
LONG_BYTES = 2**21  # more than stays in a core's cache
# Whole cache lines and pairs of vectors, so that a column meets the same code under any number of threads.
COLUMN_MULTIPLE = max(LINE // 4, 2 * WIDTH)


def apply_formula(
    thread: int,
    threads: int,
    code: int,
    operands: Matrix,
    rows: int,
    columns: int,
    ids: Matrix,
    count: Matrix,
    by_columns: int,
    cleared: Matrix,
) -> None:
    """`operands` has an address and a row stride for each. `ids` and `count` are those of Rows, if any."""
    if count.address:
        rows = read_int32(count.address)
    first_row, end_row, first, end = 0, rows, 0, columns
    if by_columns:
        first, end = share(columns, COLUMN_MULTIPLE, thread, threads)
    else:
        first_row, end_row = share(rows, 1, thread, threads)
    for column in range(first, min(end, cleared.columns), WIDTH):
        store(cleared.address + 4 * column, end - column, real(0.0))
    own_id = coming_id = 0
    lead = 2 if columns > 64 else 8  # rows between fetching one and using it
    for row in range(first_row, end_row):
        if ids.address:
            own_id, coming_id = read_int32(at(ids, row, 0)), read_int32(at(ids, min(row + lead, rows - 1), 0))
        call_code(code, (operands.address, row, own_id, coming_id, first, end))


class Operand(NamedTuple):
    whole: bool  # uint32
    broadcast: bool  # it has one column
    indexed: bool  # Rows
    fetched: bool  # a row ahead of its use
    long: bool  # a long stretch of memory, which is fetched pages ahead


def describe(arrays: Sequence[np.ndarray], indexed: Sequence[bool]) -> tuple[tuple[Operand, ...], np.ndarray]:
    """What `formula_code` and `apply_formula` need to know of the operands."""
    kinds, places = [], []
    for x, by_id in zip(arrays, indexed, strict=True):
        address, rows, columns, row_stride, column_stride = matrix_of(x)
        assert column_stride in (0, 4)
        streamed = len(arrays) > STREAMS and columns > 1 and row_stride > 0
        is_new = (address, row_stride) not in places
        fetched = is_new and (by_id or streamed)
        unbroken = 4 * columns <= row_stride <= 4 * columns + 2 * LINE and rows * row_stride >= LONG_BYTES
        long = XEON and is_new and not fetched and unbroken
        kinds.append(Operand(x.dtype.kind == "u", columns == 1, by_id, fetched, long))
        places.append((address, row_stride))
    return tuple(kinds), np.array(places, np.int64)


@functools.cache
def formula_code(
    formula: Formula,
    outputs: tuple[Operand, ...],
    inputs: tuple[Operand, ...],
    axis: int | None = None,
    accumulate: bool = False,
) -> int:
    """The address of the code that `apply_formula` calls. A sum along axis 0 always adds to its output."""
    traced = trace(formula, tuple(x.whole for x in inputs), tuple(x.whole for x in outputs))
    operands = outputs + inputs
    # These are long chains of instructions, which leave the processor idle unless two go side by side.
    chained = any(statement.operation in ("exp", "sigmoid", "tanh") for statement in traced.statements)
    span = 2 * WIDTH if chained and axis is None else WIDTH

    def emit(
        library: Library, builder: Any, table: Any, row: Any, own_id: Any, coming_id: Any, *ends: Any
    ) -> None:
        starts, upcoming = _row_addresses(builder, operands, table, row, own_id, coming_id)
        sources = {f"x{k}": (x, starts[len(outputs) + k]) for k, x in enumerate(inputs)}
        fixed = {
            name: simd.read_float.emit(builder, start) for name, (x, start) in sources.items() if x.broadcast
        }
        sums = cgutils.alloca_once_value(builder, REALS.llvm(None))

        def emit_vector(column: Any, count: Any, width: int) -> None:
            offset, reals = builder.mul(column, LONG(4)), Vector(FLOAT, width)
            values = {name: simd.splat(builder, x, width) for name, x in fixed.items()}
            for name, (x, start) in sources.items():
                if not x.broadcast:
                    values[name] = simd.load_like.emit(
                        builder, builder.add(start, offset), count, reals.llvm(None)
                    )
            for start, line in itertools.product(upcoming, range(0, 4 * width, LINE)):
                simd.prefetch.emit(builder, builder.add(builder.add(start, offset), LONG(line)))
            for (x, start), line in itertools.product(
                zip(operands, starts, strict=True), range(0, 4 * width, LINE)
            ):
                if x.long:
                    here = builder.add(builder.add(start, offset), LONG(line))
                    emit_call(library, builder, fetch_far_ahead, [simd.ADDRESS], [here])
            for statement in traced.statements:
                values[statement.name] = _emit_statement(library, builder, statement, values, reals)
            for start, name in zip(starts, traced.results, strict=False):
                target, result = builder.add(start, offset), values[name]
                if axis == 1:
                    terms = builder.select(
                        simd.first_elements(builder, count, WIDTH), result, REALS.llvm(None)
                    )
                    builder.store(builder.fadd(builder.load(sums), terms, flags=["contract"]), sums)
                    continue
                if axis == 0:
                    result = builder.fadd(simd.load.emit(builder, target, count), result, flags=["contract"])
                simd.store.emit(builder, target, count, result)

        first, end = ends
        tail = builder.sub(end, builder.urem(builder.sub(end, first), LONG(span)))
        with cgutils.for_range_slice(builder, first, tail, LONG(span)) as (column, _):
            emit_vector(column, LONG(span), span)
        with cgutils.for_range_slice(builder, tail, end, LONG(WIDTH)) as (column, _):
            emit_vector(column, builder.sub(end, column), WIDTH)
        if axis == 1:
            total = simd.total.emit(builder, builder.load(sums))
            if accumulate:
                total = builder.fadd(total, simd.read_float.emit(builder, starts[0]))
            simd.write_float.emit(builder, starts[0], total)

    return code_address(repr((traced, outputs, inputs, axis, accumulate)), 6, emit)


def _row_addresses(
    builder: Any, operands: tuple[Operand, ...], table: Any, row: Any, own_id: Any, coming_id: Any
) -> tuple[list[Any], list[Any]]:
    """Where each operand's row starts, and the later rows that are worth fetching meanwhile."""
    starts, upcoming = [], []
    for index, operand in enumerate(operands):
        address, stride = (
            simd.read_int64.emit(builder, builder.add(table, LONG(16 * index + field))) for field in (0, 8)
        )
        starts.append(builder.add(address, builder.mul(own_id if operand.indexed else row, stride)))
        if operand.fetched and operand.indexed:
            upcoming.append(builder.add(address, builder.mul(coming_id, stride)))
        elif operand.fetched:
            upcoming.append(builder.add(starts[-1], stride))
    return starts, upcoming


def _emit_statement(
    library: Library, builder: Any, statement: Statement, values: dict[str, Any], reals: Vector
) -> Any:
    _, operation, operands, kind = statement
    if operation == "constant":
        bits = reals.of(INT).llvm([operands[0]] * reals.llvm.count)
        return bits if kind is Kind.WHOLE else builder.bitcast(bits, reals.llvm)
    arguments = [values[name] for name in operands]
    if operation in simd.OPERATORS:
        return simd.emit_operator(builder, operation, *arguments)
    function = getattr(simd, operation)
    if hasattr(function, "emit"):
        return function.emit(builder, *arguments)
    return emit_call(library, builder, function, [reals], arguments)
