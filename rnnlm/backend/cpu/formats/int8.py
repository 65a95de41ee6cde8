"""Operands rounded to int8, four to a word, with int32 sums. Without AVX-512 VNNI it is emulated.

Each run is scaled so that its largest number is 127. Gradients are always A, and a softmax's has many numbers
far below one unit. So A is rounded stochastically, which keeps their sum right on average.

The instruction takes A as unsigned, so A has 128 added. A column's own term is what that adds to its sums.
"""

import math
from typing import Any

from llvmlite import ir

from rnnlm.backend.cpu import amx
from rnnlm.backend.cpu.compiling import helper
from rnnlm.backend.cpu.formats.scaling import OWN_TERM, scaled_back, subtract_int32s
from rnnlm.backend.cpu.formats.scaling import measure_runs as measure_runs
from rnnlm.backend.cpu.formats.scaling import pack as pack
from rnnlm.backend.cpu.machine import AMX, PANEL, VNNI, WIDTH
from rnnlm.backend.cpu.packing import Layout, in_panels, place
from rnnlm.backend.cpu.simd import (
    INT,
    ROUNDER,
    WHOLES,
    Vec,
    as_real,
    as_whole,
    by_register,
    call,
    largest,
    load_like,
    real,
    recast,
    shuffle,
    spread_like,
    store,
    where,
    whole,
    zero_panel,
)

PER_WORD, HEADER_WORDS, FETCHES_AHEAD = 4, 2, True
STEP, TILE_ROWS = (amx.SIDE, 2 * amx.SIDE) if AMX else (1, 6)
TILE_DEPTH = amx.SIDE
add_to_square, add_to_band = amx.multipliers("tdpbusd")
FRACTION_BITS = 15  # as many as ROUNDER leaves below a byte, which it also raises by 128
HALF = 2 ** (FRACTION_BITS - 1)
LARGEST = 126.9999  # so that a gain's own rounding cannot carry a number past 127
LEAST_MEASURE = 1e-30  # keeps the gain of a run of zeros finite
SIGN_BITS = 0x80808080
BYTES = ir.VectorType(ir.IntType(8), 4 * WIDTH)


def _emit_dot(builder: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    sums, *factors = recast(builder, INT, sums, unsigned, signed)
    if VNNI:
        return call(builder, "llvm.x86.avx512.vpdpbusd.512", sums.type, sums, *factors)
    wide, (unsigned, signed) = ir.VectorType(INT, 4 * WIDTH), (builder.bitcast(x, BYTES) for x in factors)
    products = builder.mul(builder.zext(unsigned, wide), builder.sext(signed, wide))
    for byte in range(4):
        sums = builder.add(sums, shuffle(builder, products, products, range(byte, 4 * WIDTH, 4)))
    return sums


_dot = by_register(3)(_emit_dot)


@by_register(2)
def _add_offsets(builder: Any, sums: Any, signed: Any) -> Any:
    return _emit_dot(builder, sums, WHOLES.llvm([SIGN_BITS] * WIDTH), signed)


@by_register(1)
def _first_bytes_first(builder: Any, words: Any) -> Any:
    both = builder.bitcast(words, BYTES)
    return shuffle(builder, both, both, [4 * word + byte for byte in range(4) for word in range(WIDTH)])


@helper
def add_products(sums: Vec, a: int, b: int) -> Vec:
    return _dot(sums, spread_like(a, sums), load_like(b, PANEL, sums))


@helper
def finish(sums: Vec, a: int, b: int) -> Vec:
    return scaled_back(subtract_int32s(sums, load_like(b + 4 * PANEL * OWN_TERM, PANEL, sums)), a, b)


@helper
def _fixed_point(numbers: Vec, gains: Vec, noisy: Vec) -> Vec:
    """A number's own last bits are its noise, so there is no generator to seed or to save."""
    noisy_rounder = as_real((as_whole(numbers) & noisy) ^ as_whole(real(ROUNDER + HALF)))
    return as_whole(numbers * (gains * real(2 * HALF)) + noisy_rounder)


@helper
def join_rows(numbers: Vec, gains: Vec, of_b: bool) -> Vec:
    noisy = whole(0 if of_b else 2 * HALF - 1)
    first = (_fixed_point(numbers[0], gains, noisy) >> whole(FRACTION_BITS)) & whole(0xFF)
    second = (_fixed_point(numbers[1], gains, noisy) >> whole(FRACTION_BITS - 8)) & whole(0xFF00)
    third = (_fixed_point(numbers[2], gains, noisy) << whole(16 - FRACTION_BITS)) & whole(0xFF0000)
    fourth = (_fixed_point(numbers[3], gains, noisy) << whole(24 - FRACTION_BITS)) & whole(0xFF000000)
    return as_real(first ^ second ^ third ^ fourth ^ whole(SIGN_BITS if of_b else 0))


@helper
def join_neighbours(numbers: Vec, gains: Vec, of_b: bool) -> Vec:
    return _first_bytes_first(join_rows(numbers, gains, of_b))


@helper
def measure(most: Vec, numbers: Vec) -> Vec:
    """Compared as whole numbers, a NaN is the largest, and so is not lost."""
    sizes = as_whole(numbers) & 0x7FFFFFFF
    return as_real(where(sizes > as_whole(most), sizes, as_whole(most)))


@helper
def measure_whole(even: Vec, odd: Vec) -> float:
    most = measure(even, odd)
    return largest(where(most < real(math.inf), most, real(math.inf)))


@helper
def gains_for(most: Vec) -> Vec:
    return real(LARGEST) / (most + real(LEAST_MEASURE))


@helper
def write_own_terms(runs: int, words: int, into: Layout, workspace: int) -> None:
    for run in range(0, runs if in_panels(into) else 0, PANEL):
        first, sums = place(into, run, 0), zero_panel()
        for word in range(first, first + 4 * PANEL * words, 4 * PANEL):
            sums = _add_offsets(sums, load_like(word, PANEL, sums))
        store(place(into, run, OWN_TERM), PANEL, sums)
