"""float32 for a processor whose adders work beside its multipliers, by Winograd's inner product.

(a0 + b1)(a1 + b0) is a0 b0 + a1 b1, plus a0 a1 and b0 b1, which add up to each run's own term. That trades a
multiplication for two additions. A plain product after each such pair keeps both kinds of unit busy.

The sums lose digits unless a and b are of a size, so each run is scaled by a power of two, which is exact.
"""

from typing import Any

from rnnlm.backend.cpu.compiling import helper
from rnnlm.backend.cpu.formats.int16 import LEAST_SQUARE, measure, measure_whole  # noqa: F401
from rnnlm.backend.cpu.formats.scaling import OWN_TERM, times_units
from rnnlm.backend.cpu.formats.scaling import measure_runs as measure_runs
from rnnlm.backend.cpu.formats.scaling import pack as pack
from rnnlm.backend.cpu.machine import PANEL, WIDTH
from rnnlm.backend.cpu.packing import Layout, in_panels, place
from rnnlm.backend.cpu.simd import (
    Vec,
    as_real,
    as_whole,
    by_register,
    load,
    load_like,
    positions,
    real,
    spread_like,
    sqrt,
    store,
    total,
    where,
    whole,
    write_float,
    zero_panel,
)

PER_WORD, HEADER_WORDS, STEP, TILE_ROWS, FETCHES_AHEAD = 1, 2, 3, 5, False
EXPONENT, EVERY_THIRD_BIT = 0x7F800000, 0o11111


@by_register(5)
def _add_pair(builder: Any, sums: Any, a0: Any, a1: Any, b0: Any, b1: Any) -> Any:
    """A register at a time, since only two are free for the factors."""
    product = builder.fmul(builder.fadd(a0, b1), builder.fadd(a1, b0), flags=["contract"])
    return builder.fadd(sums, product, flags=["contract"])


@helper
def add_products(sums: Vec, a: int, b: int) -> Vec:
    a0, b0 = spread_like(a, sums), load_like(b, PANEL, sums)
    a1, b1 = spread_like(a + 4, sums), load_like(b + 4 * PANEL, PANEL, sums)
    return _add_pair(sums, a0, a1, b0, b1)


@helper
def finish(sums: Vec, a: int, b: int) -> Vec:
    own_terms = spread_like(a + 4 * OWN_TERM, sums) + load_like(b + 4 * PANEL * OWN_TERM, PANEL, sums)
    return times_units(sums - own_terms, a, b)


@helper
def join_rows(numbers: Vec, gains: Vec, of_b: bool) -> Vec:
    return numbers[0] * gains


join_neighbours = join_rows


@helper
def gains_for(squares: Vec) -> Vec:
    return as_real(as_whole(real(1.0) / sqrt(squares + real(LEAST_SQUARE))) & whole(EXPONENT))


@helper
def write_own_terms(runs: int, words: int, into: Layout, workspace: int) -> None:
    if in_panels(into):
        for run in range(0, runs, PANEL):
            first, sums = place(into, run, 0), zero_panel()
            for word in range(first, first + 4 * PANEL * words, 4 * PANEL * STEP):
                sums = sums + load_like(word, PANEL, sums) * load_like(word + 4 * PANEL, PANEL, sums)
            store(place(into, run, OWN_TERM), PANEL, sums)
    else:
        # Whole steps at a time, so that the pairs are always in the same elements.
        span, pairs = WIDTH - WIDTH % STEP, (whole(EVERY_THIRD_BIT) >> positions()) & whole(1)
        for run in range(runs):
            first, terms = place(into, run, 0), real(0.0)
            for word in range(0, words, span):
                here, count = first + 4 * word, min(span, words - word)
                terms = terms + load(here, count) * load(here + 4, count - 1)
            write_float(first + 4 * OWN_TERM, total(where(pairs > whole(0), terms, real(0.0))))
