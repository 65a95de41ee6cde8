"""Generates the Numba kernel of a formula: stored element by element, or summed along an axis.

Arguments: the outputs, the inputs, rows, columns, and for Rows their ids and count.
"""

import functools
import textwrap

from rnnlm.backend.cpu.compiling import KernelFunction, from_source
from rnnlm.backend.formula import Formula, spell, trace

# With more arrays than this, the processor's own prefetching loses track of them.
STREAMS = 16

_HEAD = """\
from rnnlm.backend.cpu.machine import WIDTH
from rnnlm.backend.cpu.arguments import at, matrix, number, share
from rnnlm.backend.cpu.simd import *


def kernel(arguments, thread, threads):
    {matrices}
    rows, columns = number(arguments, {count}), number(arguments, {count} + 1)
    {selection}
"""

# Threads share out rows where they can: slices of columns meet inside cache lines, which then bounce.
_MAP = """\
    first_row, end_row, first, end = 0, rows, 0, columns
    if rows < 2 * threads:
        first, end = share(columns, 16, thread, threads)
    else:
        first_row, end_row = share(rows, 1, thread, threads)
    for row in range(first_row, end_row):
        {row}
        count = WIDTH
        for column in range(first, end - WIDTH + 1, WIDTH):
            {element}
            {stores}
        if (end - first) % WIDTH:
            column = end - (end - first) % WIDTH
            count = end - column
            {element}
            {stores}
"""

_SUM_ACROSS = """\
    first_row, end_row = share(rows, 1, thread, threads)
    for row in range(first_row, end_row):
        {row}
        sums = real(0.0)
        for column in range(0, columns, WIDTH):
            count = columns - column
            {element}
            terms = {result}
            sums = sums + (terms if count >= WIDTH else where(positions() < whole(count), terms, real(0.0)))
        write_float(p0, total(sums) + read_float(p0) if {accumulate} else total(sums))
"""

_SUM_DOWN = """\
    first, end = share(columns, 16, thread, threads)
    for column in range(first, first if {accumulate} else end, WIDTH):
        store(m0.address + 4 * column, end - column, real(0.0))
    for row in range(rows):
        {row}
        for column in range(first, end, WIDTH):
            count = end - column
            {element}
            store(p0 + 4 * column, count, load(p0 + 4 * column, count) + {result})
"""


@functools.cache
def formula_kernel(
    formula: Formula,
    outputs: int,
    integers: tuple[bool, ...],
    broadcast: tuple[bool, ...],
    indexed: tuple[bool, ...],
    axis: int | None = None,
    accumulate: bool = False,
) -> KernelFunction:
    """The tuples say of each output and input whether it is uint32, has one column, and is Rows."""
    traced = trace(formula, integers[outputs:], integers[:outputs])
    count = len(integers)
    selection, row, element = "", [], []
    if any(indexed):
        selection = f"ids, rows = matrix(arguments, {count + 2}), read_int32(number(arguments, {count + 3}))"
        row += ["own = read_int32(at(ids, row, 0))"]
        row += ["coming = read_int32(at(ids, min(row + (2 if columns > 64 else 8), rows - 1), 0))"]
    for k in range(count):
        row.append(f"p{k} = m{k}.address + {'own' if indexed[k] else 'row'} * m{k}.row_stride")
        if indexed[k]:
            element.append(f"prefetch(m{k}.address + coming * m{k}.row_stride + 4 * column)")
        elif count > STREAMS and not broadcast[k]:
            element.append(f"prefetch(p{k} + m{k}.row_stride + 4 * column)")
    for k in range(outputs, count):
        if broadcast[k]:
            row.append(f"x{k - outputs} = real(read_float(p{k}))")
        else:
            element.append(f"x{k - outputs} = load(p{k} + 4 * column, count)")
    element += [f"{statement.name} = {spell(statement)}" for statement in traced.statements]

    def block(lines: list[str], depth: int) -> str:
        return textwrap.indent("\n".join(lines), "    " * depth).lstrip()

    source = (_HEAD + {None: _MAP, 0: _SUM_DOWN, 1: _SUM_ACROSS}[axis]).format(
        matrices=block([f"m{k} = matrix(arguments, {k})" for k in range(count)], 1),
        count=count,
        selection=selection,
        row=block(row, 2),
        element=block(element, 3),
        stores=block(
            [f"store(p{k} + 4 * column, count, {result})" for k, result in enumerate(traced.results)], 3
        ),
        result=traced.results[0],
        accumulate=accumulate,
    )
    return from_source(source)
