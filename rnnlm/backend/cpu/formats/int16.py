"""Operands rounded to int16, two to a word, with int32 sums.

Each run is scaled to a fixed Euclidean length, so no sum of products can overflow. Its own term is that of
Winograd's inner product.
"""

from typing import Any

from llvmlite import ir

from rnnlm.backend.cpu.compiling import helper
from rnnlm.backend.cpu.formats.scaling import OWN_TERM, scaled_back, subtract_int32s
from rnnlm.backend.cpu.formats.scaling import measure_runs as measure_runs
from rnnlm.backend.cpu.formats.scaling import pack as pack
from rnnlm.backend.cpu.machine import AVX2, PANEL, VNNI, WIDTH
from rnnlm.backend.cpu.packing import Layout, in_panels, place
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
    read_int32,
    real,
    recast,
    shuffle,
    spread_like,
    sqrt,
    store,
    total,
    whole,
    write_int32,
    zero_panel,
)

# VNNI multiplies and adds in one instruction. Without it, Winograd's form trades products for additions.
WINOGRAD = not VNNI
PER_WORD, HEADER_WORDS, STEP, TILE_ROWS, FETCHES_AHEAD = (
    (2, 2, 2, 4, False) if WINOGRAD else (2, 2, 1, 6, True)
)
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
        sums = subtract_int32s(sums, spread_like(a + 4 * OWN_TERM, sums))
        sums = subtract_int32s(sums, load_like(b + 4 * PANEL * OWN_TERM, PANEL, sums))
    return scaled_back(sums, a, b)


@helper
def join_rows(numbers: Vec, gains: Vec, of_b: bool) -> Vec:
    low, high = as_whole(numbers[0] * gains + real(ROUNDER)), as_whole(numbers[1] * gains + real(ROUNDER))
    return as_real((low & whole(0xFFFF)) ^ (high << whole(16)))


@helper
def join_neighbours(numbers: Vec, gains: Vec, of_b: bool) -> Vec:
    return join_rows((evens(numbers[0], numbers[1]), odds(numbers[0], numbers[1])), gains, of_b)


@helper
def measure(squares: Vec, numbers: Vec) -> Vec:
    return squares + numbers * numbers


@helper
def measure_whole(even: Vec, odd: Vec) -> float:
    return total(even + odd)


@helper
def gains_for(squares: Vec) -> Vec:
    return real(LENGTH) / sqrt(squares + real(LEAST_SQUARE))


@helper
def write_own_terms(runs: int, words: int, into: Layout, workspace: int) -> None:
    if WINOGRAD and in_panels(into):
        for run in range(0, runs, PANEL):
            first, sums = place(into, run, 0), zero_panel()
            for word in range(first, first + 4 * PANEL * words, 8 * PANEL):
                sums = _dot(sums, load_like(word, PANEL, sums), load_like(word + 4 * PANEL, PANEL, sums))
            store(place(into, run, OWN_TERM), PANEL, sums)
    elif WINOGRAD:
        for run in range(runs):
            _write_row_term(place(into, run, 0), words, workspace)


@helper
def _write_row_term(first: int, words: int, workspace: int) -> None:
    sums, own_term = real(0.0), 0
    for word in range(first, first + 4 * words, 4 * WIDTH):
        sums = _dot(sums, load(word, WIDTH), load(word + 4, WIDTH))
    # The odd elements multiply words that are not partners, and are left out.
    store(workspace, WIDTH, sums)
    for element in range(0, WIDTH, 2):
        own_term += read_int32(workspace + 4 * element)
    write_int32(first + 4 * OWN_TERM, own_term)
