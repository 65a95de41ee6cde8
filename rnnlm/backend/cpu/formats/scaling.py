"""What several formats share: each run is measured, and multiplied by a gain as it is packed.

A run's header has the value of one unit, and a term of the run's own that the format takes off each sum.
The format has:

    measure_runs      as a rule the one below, which uses the next two
    measure           running measures of WIDTH runs, with one more number of each
    measure_whole     one run's measure, from two vectors of measures of its parts
    gains_for         the gains of runs with these measures
    write_own_terms   once the runs are packed
"""

from types import ModuleType
from typing import Any

from rnnlm.backend.cpu.arguments import Matrix, at, part
from rnnlm.backend.cpu.compiling import helper
from rnnlm.backend.cpu.machine import PANEL, WIDTH
from rnnlm.backend.cpu.packing import (
    GAINS,
    RUNS_AT_ONCE,
    STRIP,
    Layout,
    copy,
    from_run,
    in_panels,
    place,
    word_count,
    zero_runs,
)
from rnnlm.backend.cpu.simd import (
    INT,
    WHOLES,
    Vec,
    by_register,
    load,
    load_like,
    prefetch,
    prefetch_floats,
    read_float,
    real,
    recast,
    spread_like,
    store,
    write_float,
)

UNIT, OWN_TERM = -2, -1  # the header's words, counted from the run's first


@by_register(2)
def subtract_int32s(builder: Any, *terms: Any) -> Any:
    return builder.sub(*recast(builder, INT, *terms))


@by_register(1)
def _int32s_to_floats(builder: Any, x: Any) -> Any:
    return builder.sitofp(builder.bitcast(x, WHOLES.llvm), x.type)


@helper
def times_units(sums: Vec, a: int, b: int) -> Vec:
    return sums * load_like(b + 4 * PANEL * UNIT, PANEL, sums) * spread_like(a + 4 * UNIT, sums)


@helper
def scaled_back(sums: Vec, a: int, b: int) -> Vec:
    return times_units(_int32s_to_floats(sums), a, b)


@helper
def pack(m: Matrix, into: Layout, workspace: int, number_format: ModuleType) -> None:
    """A strip of runs is measured, and then rounded while it is still in cache."""
    gains = workspace + GAINS
    for first in range(0, m.rows, STRIP):
        strip, target = part(m, first, first + STRIP, 0, m.columns), from_run(into, first)
        for run in range(0, STRIP, WIDTH):
            store(gains + 4 * run, WIDTH, real(0.0))
        number_format.measure_runs(strip, gains, in_panels(into), number_format)
        for run in range(0, STRIP, WIDTH):
            store(gains + 4 * run, WIDTH, number_format.gains_for(load(gains + 4 * run, WIDTH)))
        copy(strip, target, workspace, number_format)
        if in_panels(into):
            for run in range(0, strip.rows, WIDTH):
                store(place(target, run, UNIT), WIDTH, real(1.0) / load(gains + 4 * run, WIDTH))
        else:
            for run in range(strip.rows):
                write_float(place(target, run, UNIT), 1 / read_float(gains + 4 * run))
        number_format.write_own_terms(strip.rows, word_count(m.columns, number_format), target, workspace)


@helper
def measure_runs(m: Matrix, target: int, of_b: bool, number_format: ModuleType) -> None:
    """`target` has a float for each run, and starts as zeros."""
    if m.column_stride == 4:
        for run in range(m.rows):
            source, even, odd = at(m, run, 0), real(0.0), real(0.0)
            for depth in range(0, m.columns, 2 * WIDTH):
                numbers, left = source + 4 * depth, m.columns - depth
                even = number_format.measure(even, load(numbers, left))
                odd = number_format.measure(odd, load(numbers + 4 * WIDTH, left - WIDTH))
                prefetch(numbers + 2 * m.row_stride)
                prefetch(numbers + 2 * m.row_stride + 4 * WIDTH)
            write_float(target + 4 * run, number_format.measure_whole(even, odd))
    else:
        for first in range(0, m.columns, 8):
            for run in range(0, m.rows, RUNS_AT_ONCE):
                measures = load_like(target + 4 * run, RUNS_AT_ONCE, zero_runs())
                for depth in range(first, min(first + 8, m.columns)):
                    numbers = at(m, 0, depth) + 4 * run
                    measures = number_format.measure(measures, load_like(numbers, m.rows - run, measures))
                    prefetch_floats(numbers + 16 * m.column_stride, RUNS_AT_ONCE)
                store(target + 4 * run, RUNS_AT_ONCE, measures)
