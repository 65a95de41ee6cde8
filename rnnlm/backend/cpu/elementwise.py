"""Generates the Numba kernel of a formula: stored element by element, or summed along an axis.

Arguments: the outputs, the inputs, then rows and columns.
"""

import functools
import textwrap

from rnnlm.backend.cpu.compiling import KernelFunction, from_source
from rnnlm.backend.formula import Formula, trace

# With more arrays than this, the processor's own prefetching loses track of them.
STREAMS = 16

_HEAD = """\
from rnnlm.backend.cpu.machine import WIDTH
from rnnlm.backend.cpu.arguments import matrix, number, share
from rnnlm.backend.cpu.simd import *


def kernel(arguments, thread, threads):
    {matrices}
    rows, columns = number(arguments, {count}), number(arguments, {count} + 1)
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
    for row in range(rows):
        {row}
        for column in range(first, end, WIDTH):
            count = end - column
            {element}
            before = load(p0 + 4 * column, count) if row > 0 or {accumulate} else real(0.0)
            store(p0 + 4 * column, count, before + {result})
"""


@functools.cache
def formula_kernel(
    formula: Formula,
    integers: tuple[bool, ...],
    broadcast: tuple[bool, ...],
    axis: int | None = None,
    accumulate: bool = False,
) -> KernelFunction:
    """`integers` and `broadcast` say of each input whether it is uint32, and whether it has one column."""
    traced = trace(formula, integers)
    outputs = len(traced.results)
    count = outputs + len(integers)
    row = [f"p{k} = m{k}.address + row * m{k}.row_stride" for k in range(count)]
    element: list[str] = []
    for index, (integer, single) in enumerate(zip(integers, broadcast, strict=True)):
        value = (
            f"real(read_float(p{outputs + index}))"
            if single
            else f"load(p{outputs + index} + 4 * column, count)"
        )
        (row if single else element).append(
            f"x{index} = as_whole({value})" if integer else f"x{index} = {value}"
        )
    if count > STREAMS:
        wide = [k for k in range(count) if k < outputs or not broadcast[k - outputs]]
        element += [f"prefetch(p{k} + m{k}.row_stride + 4 * column)" for k in wide]
    element += [f"{name} = {expression}" for name, expression in traced.statements]

    def block(lines: list[str], depth: int) -> str:
        return textwrap.indent("\n".join(lines), "    " * depth).lstrip()

    source = (_HEAD + {None: _MAP, 0: _SUM_DOWN, 1: _SUM_ACROSS}[axis]).format(
        matrices=block([f"m{k} = matrix(arguments, {k})" for k in range(count)], 1),
        count=count,
        row=block(row, 2),
        element=block(element, 3),
        stores=block(
            [f"store(p{k} + 4 * column, count, {result})" for k, result in enumerate(traced.results)], 3
        ),
        result=traced.results[0],
        accumulate=accumulate,
    )
    return from_source(source)
