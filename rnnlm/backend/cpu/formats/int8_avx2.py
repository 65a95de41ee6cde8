"""int8 for AVX2, whose instruction for bytes has 16-bit sums. All but B's scale is as in int8.py.

Four products are added in 16 bits: those of the same half of two neighbouring words. A is under 256, so B is
scaled for the positive numbers of any such four to add up to at most 128, and the negative ones likewise.
"""

from types import ModuleType
from typing import Any

from llvmlite import ir

from rnnlm.backend.cpu.arguments import Matrix, at
from rnnlm.backend.cpu.compiling import helper
from rnnlm.backend.cpu.formats import scaling
from rnnlm.backend.cpu.formats.int8 import (  # noqa: F401
    BYTES,
    HEADER_WORDS,
    PER_WORD,
    SIGN_BITS,
    finish,
    gains_for,
    join_neighbours,
    join_rows,
    measure,
    measure_whole,
    pack,
)
from rnnlm.backend.cpu.machine import PANEL, WIDTH
from rnnlm.backend.cpu.packing import Layout, in_panels, place
from rnnlm.backend.cpu.simd import (
    SHORT,
    WHOLES,
    Vec,
    as_real,
    as_whole,
    by_register,
    call,
    load,
    load_like,
    prefetch,
    real,
    shuffle,
    spread_like,
    store,
    write_float,
    zero_panel,
)

STEP, TILE_ROWS, FETCHES_AHEAD = 2, 4, True
_SHORTS = ir.VectorType(SHORT, 2 * WIDTH)


def _emit_dot(builder: Any, sums: Any, *factors: Any) -> Any:
    """The factors are A's word, B's, and the next of each."""
    a0, b0, a1, b1 = (builder.bitcast(x, BYTES) for x in factors)
    twos = (call(builder, "llvm.x86.avx2.pmadd.ub.sw", _SHORTS, *pair) for pair in ((a0, b0), (a1, b1)))
    eights = call(
        builder, "llvm.x86.avx2.pmadd.wd", WHOLES.llvm, builder.add(*twos), _SHORTS([1] * 2 * WIDTH)
    )
    return builder.add(builder.bitcast(sums, WHOLES.llvm), eights)


_dot = by_register(5)(_emit_dot)


@by_register(3)
def _add_offsets(builder: Any, sums: Any, b0: Any, b1: Any) -> Any:
    offsets = WHOLES.llvm([SIGN_BITS] * WIDTH)
    return _emit_dot(builder, sums, offsets, b0, offsets, b1)


@by_register(1)
def _sums_of_fours(builder: Any, x: Any) -> Any:
    for distance in (1, 4):
        x = builder.fadd(x, shuffle(builder, x, x, [index ^ distance for index in range(WIDTH)]))
    return x


@helper
def add_products(sums: Vec, a: int, b: int) -> Vec:
    b0, b1 = load_like(b, PANEL, sums), load_like(b + 4 * PANEL, PANEL, sums)
    return _dot(sums, spread_like(a, sums), b0, spread_like(a + 4, sums), b1)


@helper
def write_own_terms(runs: int, words: int, into: Layout, workspace: int) -> None:
    for run in range(0, runs if in_panels(into) else 0, PANEL):
        first, sums = place(into, run, 0), zero_panel()
        for word in range(first, first + 4 * PANEL * words, 8 * PANEL):
            sums = _add_offsets(sums, load_like(word, PANEL, sums), load_like(word + 4 * PANEL, PANEL, sums))
        store(place(into, run, scaling.OWN_TERM), PANEL, sums)


@helper
def _size(x: Vec) -> Vec:
    return as_real(as_whole(x) & 0x7FFFFFFF)


@helper
def _larger_side(total: Vec, total_size: Vec) -> Vec:
    """Of some numbers: the sum of the positive ones or of the negative ones, whichever is larger."""
    return 0.5 * (_size(total) + total_size)


@helper
def _row(m: Matrix, run: int, depth: int) -> Vec:
    return load(at(m, 0, depth) + 4 * run, m.rows - run) if depth < m.columns else real(0.0)


@helper
def measure_runs(m: Matrix, measures: int, of_b: bool, number_format: ModuleType) -> None:
    if not of_b:
        scaling.measure_runs(m, measures, of_b, number_format)
    elif m.column_stride == 4:
        for run in range(m.rows):
            most = real(0.0)
            for depth in range(0, m.columns, WIDTH):
                x = load(at(m, run, 0) + 4 * depth, m.columns - depth)
                most = measure(most, _larger_side(_sums_of_fours(x), _sums_of_fours(_size(x))))
                prefetch(at(m, run + 2, 0) + 4 * depth)
            write_float(measures + 4 * run, measure_whole(most, most))
    else:
        for four in range(0, (m.columns + 7) // 8 * 2):
            depth = four // 2 * 8 + four % 2 * 2
            for run in range(0, m.rows, WIDTH):
                w, x = _row(m, run, depth), _row(m, run, depth + 1)
                y, z = _row(m, run, depth + 4), _row(m, run, depth + 5)
                side = _larger_side((w + x) + (y + z), (_size(w) + _size(x)) + (_size(y) + _size(z)))
                store(measures + 4 * run, WIDTH, measure(load(measures + 4 * run, WIDTH), side))
                ahead = at(m, 0, 4 * four + 16 + run // WIDTH % 2 * 2) + 4 * run
                prefetch(ahead)
                prefetch(ahead + m.column_stride)
