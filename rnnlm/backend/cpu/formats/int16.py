"""Operands rounded to int16, two to a word, with int32 sums.

Each run is scaled to a fixed Euclidean length, so no sum of products can overflow. Its header has the value
of one unit, and its own term in Winograd's inner product.
"""

from types import ModuleType
from typing import Any

from llvmlite import ir

from rnnlm.backend.cpu.arguments import Matrix, at, part
from rnnlm.backend.cpu.compiling import helper
from rnnlm.backend.cpu.machine import AVX2, PANEL, VNNI, WIDTH
from rnnlm.backend.cpu.packing import GAINS, STRIP, Layout, copy, from_run, in_panels, place, word_count
from rnnlm.backend.cpu.simd import (
    INT,
    ROUNDER,
    SHORT,
    WHOLES,
    Vec,
    as_real,
    as_whole,
    by_register,
    call,
    evens,
    load,
    load_like,
    odds,
    prefetch,
    read_float,
    read_int32,
    real,
    recast,
    shuffle,
    spread_like,
    sqrt,
    store,
    total,
    whole,
    write_float,
    write_int32,
    zero_panel,
)

# VNNI multiplies and adds in one instruction. Without it, Winograd's form trades products for additions.
WINOGRAD = not VNNI
PER_WORD, HEADER_WORDS, STEP, TILE_ROWS, FETCHES_AHEAD = (
    (2, 2, 2, 4, False) if WINOGRAD else (2, 2, 1, 6, True)
)
UNIT, OWN_TERM = -2, -1  # the header's words, counted from the run's first
# Under 2^14, so that an int16 holds the sum of two numbers.
LENGTH = 16_000.0
# Added to a run's squared length, to stand for the squares that underflow.
LEAST_SQUARE = 1e-34


@by_register(3)
def _dot(builder: Any, sums: Any, *factors: Any) -> Any:
    sums, operands = builder.bitcast(sums, WHOLES.llvm), recast(builder, SHORT, *factors)
    if AVX2 and WIDTH == 8:
        return builder.add(sums, call(builder, "llvm.x86.avx2.pmadd.wd", sums.type, *operands))
    if VNNI:
        return call(builder, "llvm.x86.avx512.vpdpwssd.512", sums.type, sums, *recast(builder, INT, *factors))
    products = builder.mul(*(builder.sext(x, ir.VectorType(INT, 2 * WIDTH)) for x in operands))
    low, high = (shuffle(builder, products, products, range(half, 2 * WIDTH, 2)) for half in (0, 1))
    return builder.add(sums, builder.add(low, high))


@by_register(2)
def _add_int16s(builder: Any, *terms: Any) -> Any:
    return builder.add(*recast(builder, SHORT, *terms))


@by_register(2)
def _subtract_int32s(builder: Any, *terms: Any) -> Any:
    return builder.sub(*recast(builder, INT, *terms))


@by_register(1)
def _int32s_to_floats(builder: Any, x: Any) -> Any:
    return builder.sitofp(builder.bitcast(x, WHOLES.llvm), x.type)


@helper
def add_products(sums: Vec, a: int, b: int) -> Vec:
    """Winograd's inner product: (a0 + b1)(a1 + b0) is a0 b0 + a1 b1, plus a0 a1 and b0 b1.

    That recast the multiplications, and integers lose nothing by it. The last two terms are each run's own.
    """
    a0, b0 = spread_like(a, sums), load_like(b, PANEL, sums)
    if not WINOGRAD:
        return _dot(sums, b0, a0)
    a1, b1 = spread_like(a + 4, sums), load_like(b + 4 * PANEL, PANEL, sums)
    return _dot(sums, _add_int16s(a0, b1), _add_int16s(a1, b0))


@helper
def finish(sums: Vec, a: int, b: int) -> Vec:
    if WINOGRAD:
        sums = _subtract_int32s(sums, spread_like(a + 4 * OWN_TERM, sums))
        sums = _subtract_int32s(sums, load_like(b + 4 * PANEL * OWN_TERM, PANEL, sums))
    units_of_b = load_like(b + 4 * PANEL * UNIT, PANEL, sums)
    return _int32s_to_floats(sums) * units_of_b * spread_like(a + 4 * UNIT, sums)


@helper
def join_rows(first: Vec, second: Vec, gains: Vec) -> Vec:
    low, high = as_whole(first * gains + real(ROUNDER)), as_whole(second * gains + real(ROUNDER))
    return as_real((low & whole(0xFFFF)) ^ (high << whole(16)))


@helper
def join_neighbours(first: Vec, second: Vec, gains: Vec) -> Vec:
    return join_rows(evens(first, second), odds(first, second), gains)


@helper
def pack(m: Matrix, into: Layout, workspace: int, number_format: ModuleType) -> None:
    """A strip of runs is measured, and then rounded while it is still in cache."""
    for run in range(0, m.rows, STRIP):
        strip, target = part(m, run, run + STRIP, 0, m.columns), from_run(into, run)
        _measure(strip, workspace + GAINS)
        copy(strip, target, workspace, number_format)
        if in_panels(into):
            _write_panel_headers(strip.rows, word_count(m.columns, number_format), target, workspace)
        else:
            _write_row_headers(strip.rows, word_count(m.columns, number_format), target, workspace)


@helper
def _measure(m: Matrix, gains: int) -> None:
    """What each run must be multiplied by to have the fixed length."""
    for run in range(0, STRIP, WIDTH):
        store(gains + 4 * run, WIDTH, real(0.0))
    if m.column_stride == 4:
        for run in range(m.rows):
            source, even, odd = at(m, run, 0), real(0.0), real(0.0)
            for depth in range(0, m.columns, 2 * WIDTH):
                a = load(source + 4 * depth, m.columns - depth)
                b = load(source + 4 * (depth + WIDTH), m.columns - depth - WIDTH)
                even, odd = even + a * a, odd + b * b
                prefetch(source + 2 * m.row_stride + 4 * depth)
            write_float(gains + 4 * run, total(even + odd))
    else:
        for first in range(0, m.columns, 8):
            for run in range(0, m.rows, WIDTH):
                squares = load(gains + 4 * run, WIDTH)
                for depth in range(first, min(first + 8, m.columns)):
                    a = load(at(m, 0, depth) + 4 * run, m.rows - run)
                    squares = squares + a * a
                    prefetch(at(m, 0, depth + 16) + 4 * run)
                store(gains + 4 * run, WIDTH, squares)
    for run in range(0, STRIP, WIDTH):
        length = sqrt(load(gains + 4 * run, WIDTH) + real(LEAST_SQUARE))
        store(gains + 4 * run, WIDTH, real(LENGTH) / length)


@helper
def _write_panel_headers(runs: int, words: int, into: Layout, workspace: int) -> None:
    for run in range(0, runs, WIDTH):
        store(place(into, run, UNIT), WIDTH, real(1.0) / load(workspace + GAINS + 4 * run, WIDTH))
    for run in range(0, runs if WINOGRAD else 0, PANEL):
        first, sums = place(into, run, 0), zero_panel()
        for word in range(first, first + 4 * PANEL * words, 8 * PANEL):
            sums = _dot(sums, load_like(word, PANEL, sums), load_like(word + 4 * PANEL, PANEL, sums))
        store(place(into, run, OWN_TERM), PANEL, sums)


@helper
def _write_row_headers(runs: int, words: int, into: Layout, workspace: int) -> None:
    for run in range(runs):
        write_float(place(into, run, UNIT), 1 / read_float(workspace + GAINS + 4 * run))
    for run in range(runs if WINOGRAD else 0):
        first, sums, own_term = place(into, run, 0), real(0.0), 0
        for word in range(first, first + 4 * words, 4 * WIDTH):
            sums = _dot(sums, load(word, WIDTH), load(word + 4, WIDTH))
        # The odd elements multiply words that are not partners, and are left out.
        store(workspace, WIDTH, sums)
        for element in range(0, WIDTH, 2):
            own_term += read_int32(workspace + 4 * element)
        write_int32(place(into, run, OWN_TERM), own_term)
