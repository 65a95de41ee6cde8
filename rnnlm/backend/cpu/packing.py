"""Copies a block of a product's operand into the form that the tiles read.

A *run* is one row of A, or one column of B, within a block of the depth. It is packed as 32-bit words: a
float, or two 16-bit numbers that are neighbours along the depth. A's runs lie one after another. B's lie side
by side, in panels laid out [word, run].

An int16 run is scaled to a fixed Euclidean length, so no sum of products can overflow. A header of two
words has the value of one unit, and the run's own term in Winograd's inner product (see tiles.py).
"""

from rnnlm.backend.cpu.arguments import Matrix, at, part
from rnnlm.backend.cpu.compiling import helper
from rnnlm.backend.cpu.machine import PANEL, WIDTH
from rnnlm.backend.cpu.pairs import add_int16_products, bfloat16_pair, int16_pair
from rnnlm.backend.cpu.simd import (
    LINE,
    Vec,
    evens,
    load,
    load_like,
    odds,
    prefetch,
    read_float,
    read_int32,
    real,
    sqrt,
    store,
    total,
    transpose_square,
    write_float,
    write_int32,
    zero_panel,
)

Place = tuple[int, int]  # an address, and the bytes from one run or panel to the next

FLOAT32, BFLOAT16, INT16 = range(3)
KINDS = {"float32": FLOAT32, "bfloat16": BFLOAT16, "int16": INT16}
HEADER_WORDS = 2
UNIT, OWN_TERM = -2, -1  # their places, from the first word of an int16 run
# Under 2^14, so that an int16 holds the sum of two numbers.
INT16_LENGTH = 16_000.0
# Added to a run's squared length, to stand for the squares that underflow.
LEAST_SQUARE = 1e-34
BLOCK_ROWS = 72  # in a block of A
# Runs that are measured at once, and then rounded while they are still in cache.
STRIP = -(-BLOCK_ROWS // PANEL) * PANEL
# In bytes: a square to transpose, and the gains of a strip.
GAINS_START = 4 * WIDTH * WIDTH
WORKSPACE = GAINS_START + 4 * STRIP


@helper
def per_word(kind: int) -> int:
    return 1 if kind == FLOAT32 else 2


@helper
def word_count(depth: int, kind: int) -> int:
    return (depth + per_word(kind) - 1) // per_word(kind)


@helper
def header_words(kind: int) -> int:
    return HEADER_WORDS if kind == INT16 else 0


@helper
def _place(into: Place, as_panels: bool, run: int, word: int) -> int:
    if as_panels:
        return into[0] + run // PANEL * into[1] + 4 * (run % PANEL + word * PANEL)
    return into[0] + run * into[1] + 4 * word


@helper
def _line(m: Matrix, source: int, runs: int, depth: int, gain: int, along_depth: bool, kind: int) -> Vec:
    """WIDTH words, in the direction that is contiguous. This many runs and this much depth are left."""
    count = (depth if runs > 0 else 0) if along_depth else (runs if depth > 0 else 0)
    low = load(source, count)
    if kind == FLOAT32:
        return low
    if along_depth:
        second = load(source + 4 * WIDTH, count - WIDTH)
        low, high, gains = evens(low, second), odds(low, second), real(read_float(gain))
    else:
        high, gains = load(source + m.column_stride, count if depth > 1 else 0), load(gain, WIDTH)
    return int16_pair(low, high, gains) if kind == INT16 else bfloat16_pair(low, high)


@helper
def _copy(m: Matrix, into: Place, as_panels: bool, along_depth: bool, kind: int, workspace: int) -> None:
    """Square by square, and with zeros beyond the edges."""
    square, gains = workspace, workspace + GAINS_START
    words = word_count(m.columns, kind)
    runs = (m.rows + PANEL - 1) // PANEL * PANEL if as_panels else m.rows
    turning, pitch = along_depth == as_panels, 4 * PANEL if as_panels else into[1]
    stride = m.row_stride if along_depth else per_word(kind) * m.column_stride
    outer, inner = (runs, words) if along_depth else (words, runs)
    for i in range(0, outer, WIDTH):
        for j in range(0, inner, WIDTH):
            run, word = (i, j) if along_depth else (j, i)
            depth, place = per_word(kind) * word, _place(into, as_panels, run, word)
            source = at(m, run, depth)
            target, target_pitch = (square, 4 * WIDTH) if turning else (place, pitch)
            if kind != INT16 and j % (LINE // 4) == 0:
                for line in range(WIDTH):
                    prefetch(source + (WIDTH + line) * stride)
            inside = run + WIDTH <= m.rows and depth + per_word(kind) * WIDTH <= m.columns
            if inside and turning and kind == FLOAT32:
                transpose_square(source, stride, place, pitch)
                continue
            if inside:
                for line in range(WIDTH):
                    gain = gains + 4 * (run + line * along_depth)
                    value = _line(m, source + line * stride, WIDTH, 2 * WIDTH, gain, along_depth, kind)
                    store(target + line * target_pitch, WIDTH, value)
            else:
                for line in range(WIDTH):
                    own_run, own_depth = (
                        (run + line, depth) if along_depth else (run, depth + per_word(kind) * line)
                    )
                    left, gain = (m.rows - own_run, m.columns - own_depth), gains + 4 * own_run
                    value = _line(m, source + line * stride, left[0], left[1], gain, along_depth, kind)
                    store(target + line * target_pitch, WIDTH, value)
            if turning:
                transpose_square(square, 4 * WIDTH, place, pitch)


@helper
def _measure(m: Matrix, gains: int) -> None:
    """What each run must be multiplied by to have the int16 length."""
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
        store(gains + 4 * run, WIDTH, real(INT16_LENGTH) / length)


@helper
def _write_headers(runs: int, words: int, into: Place, as_panels: bool, workspace: int) -> None:
    square, gains = workspace, workspace + GAINS_START
    for run in range(0, runs, PANEL if as_panels else 1):
        first = _place(into, as_panels, run, 0)
        if as_panels:
            sums = zero_panel()
            for place in range(first, first + 4 * PANEL * words, 8 * PANEL):
                pair = load_like(place, PANEL, sums), load_like(place + 4 * PANEL, PANEL, sums)
                sums = add_int16_products(sums, pair[0], pair[1])
            store(first + 4 * PANEL * OWN_TERM, PANEL, sums)
            for lane in range(0, PANEL, WIDTH):
                unit = real(1.0) / load(gains + 4 * (run + lane), WIDTH)
                store(first + 4 * (PANEL * UNIT + lane), WIDTH, unit)
        else:
            # The odd lanes multiply words that are not partners, and are left out.
            lanes, own_term = real(0.0), 0
            for place in range(first, first + 4 * words, 4 * WIDTH):
                lanes = add_int16_products(lanes, load(place, WIDTH), load(place + 4, WIDTH))
            store(square, WIDTH, lanes)
            for lane in range(0, WIDTH, 2):
                own_term += read_int32(square + 4 * lane)
            write_int32(first + 4 * OWN_TERM, own_term)
            write_float(first + 4 * UNIT, 1 / read_float(gains + 4 * run))


@helper
def pack(m: Matrix, into: Place, as_panels: bool, kind: int, workspace: int) -> None:
    """Pack m[run, depth]."""
    step = STRIP if kind == INT16 else m.rows
    for run in range(0, m.rows, step):
        strip, target = part(m, run, run + step, 0, m.columns), (_place(into, as_panels, run, 0), into[1])
        if kind == INT16:
            _measure(strip, workspace + GAINS_START)
        if m.column_stride == 4:
            _copy(strip, target, as_panels, True, kind, workspace)
        else:
            _copy(strip, target, as_panels, False, kind, workspace)
        if kind == INT16:
            _write_headers(strip.rows, word_count(m.columns, kind), target, as_panels, workspace)
