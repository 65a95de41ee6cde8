"""The innermost loops of a product: a tile of sums, held in registers while the depth goes by."""

from typing import NamedTuple

from rnnlm.backend.cpu.arguments import Matrix
from rnnlm.backend.cpu.compiling import helper
from rnnlm.backend.cpu.machine import PANEL
from rnnlm.backend.cpu.packing import BFLOAT16, INT16, OWN_TERM, UNIT
from rnnlm.backend.cpu.pairs import add_bfloat16_products, add_int16_products, add_int16s, difference_as_float
from rnnlm.backend.cpu.simd import (
    LINE,
    Vec,
    load_like,
    prefetch,
    spread_like,
    store,
    zero_half_panel,
    zero_panel,
)

UNROLLED = 4  # words; on a core shared with another thread, loop instructions take time too


class Job(NamedTuple):
    """A tile's operands, and memory to fetch meanwhile: `pace` bytes of it for each word."""

    c: Matrix
    a: int
    pitch: int
    b: int
    words: int
    ahead: int
    pace: int
    accumulate: bool


@helper
def tile_rows(kind: int) -> int:
    """The most rows that leave enough registers for the operands."""
    return 4 if kind == INT16 else 6


@helper
def _add(sums: Vec, a: int, b: Vec, kind: int) -> Vec:
    factor = spread_like(a, b)
    return add_bfloat16_products(sums, factor, b) if kind == BFLOAT16 else sums + factor * b


@helper
def _finish(target: int, columns: int, sums: Vec, accumulate: bool) -> None:
    store(target, columns, sums + load_like(target, columns, sums) if accumulate else sums)


@helper
def _fetch_result(c: Matrix, rows: int) -> None:
    for row in range(rows):
        for line in range(0, 4 * PANEL, LINE):
            prefetch(c.address + row * c.row_stride + line)


@helper
def _add_word(sums: Vec, a: int, pitch: int, b: int, kind: int) -> Vec:
    s0, s1, s2, s3, s4, s5 = sums
    panel = load_like(b, PANEL, s0)
    return (
        _add(s0, a, panel, kind),
        _add(s1, a + pitch, panel, kind),
        _add(s2, a + 2 * pitch, panel, kind),
        _add(s3, a + 3 * pitch, panel, kind),
        _add(s4, a + 4 * pitch, panel, kind),
        _add(s5, a + 5 * pitch, panel, kind),
    )


@helper
def _tile(rows: int, zeros: Vec, job: Job, kind: int) -> None:
    """`rows` is a constant once this is inlined, so the sums that it leaves unused cost nothing."""
    c, a, pitch, b, words, ahead, pace, accumulate = job
    sums = zeros, zeros, zeros, zeros, zeros, zeros
    _fetch_result(c, rows)
    for first in range(0, words - UNROLLED + 1, UNROLLED):
        for word in range(UNROLLED):
            if word * PANEL % (UNROLLED * LINE // 4) == 0:  # once for every few lines of B
                prefetch(ahead + pace * (first + word))
            sums = _add_word(sums, a + 4 * (first + word), pitch, b + 4 * PANEL * (first + word), kind)
    for word in range(words - words % UNROLLED, words):
        sums = _add_word(sums, a + 4 * word, pitch, b + 4 * PANEL * word, kind)
    s0, s1, s2, s3, s4, s5 = sums
    _finish(c.address, c.columns, s0, accumulate)
    if rows > 1:
        _finish(c.address + c.row_stride, c.columns, s1, accumulate)
    if rows > 2:
        _finish(c.address + 2 * c.row_stride, c.columns, s2, accumulate)
    if rows > 3:
        _finish(c.address + 3 * c.row_stride, c.columns, s3, accumulate)
    if rows > 4:
        _finish(c.address + 4 * c.row_stride, c.columns, s4, accumulate)
    if rows > 5:
        _finish(c.address + 5 * c.row_stride, c.columns, s5, accumulate)


@helper
def wide_tile(c: Matrix, a: int, b: int, panel_pitch: int, words: int, accumulate: bool, kind: int) -> None:
    """One row by four panels: a single panel's sums would wait on each other."""
    s0 = s1 = s2 = s3 = zero_panel()
    for word in range(words):
        place = b + 4 * PANEL * word
        s0 = _add(s0, a + 4 * word, load_like(place, PANEL, s0), kind)
        s1 = _add(s1, a + 4 * word, load_like(place + panel_pitch, PANEL, s0), kind)
        s2 = _add(s2, a + 4 * word, load_like(place + 2 * panel_pitch, PANEL, s0), kind)
        s3 = _add(s3, a + 4 * word, load_like(place + 3 * panel_pitch, PANEL, s0), kind)
    _finish(c.address, PANEL, s0, accumulate)
    _finish(c.address + 4 * PANEL, PANEL, s1, accumulate)
    _finish(c.address + 8 * PANEL, PANEL, s2, accumulate)
    _finish(c.address + 12 * PANEL, c.columns - 3 * PANEL, s3, accumulate)


@helper
def _add_crossed(sums: Vec, a: int, b0: Vec, b1: Vec) -> Vec:
    """Winograd's inner product: (a0 + b1)(a1 + b0) is a0 b0 + a1 b1, plus a0 a1 and b0 b1.

    That halves the multiplications, and integers lose nothing by it. The last two terms are each run's own.
    """
    return add_int16_products(
        sums, add_int16s(spread_like(a, b1), b1), add_int16s(spread_like(a + 4, b0), b0)
    )


@helper
def _finish_int16(job: Job, row: int, sums: Vec) -> None:
    a, b = job.a + row * job.pitch, job.b
    own_a, own_b = spread_like(a + 4 * OWN_TERM, sums), load_like(b + 4 * PANEL * OWN_TERM, PANEL, sums)
    products = difference_as_float(sums, own_a, own_b) * load_like(b + 4 * PANEL * UNIT, PANEL, sums)
    target = job.c.address + row * job.c.row_stride
    _finish(target, job.c.columns, products * spread_like(a + 4 * UNIT, sums), job.accumulate)


@helper
def _int16_tile(rows: int, zeros: Vec, job: Job) -> None:
    c, a, pitch, b, words, ahead, pace, _ = job
    s0 = s1 = s2 = s3 = zeros
    _fetch_result(c, rows)
    # Packing pads the depth with zeros, to whole vectors.
    for first in range(0, words, UNROLLED):
        prefetch(ahead + pace * first)
        for offset in range(0, UNROLLED, 2):
            left, right = a + 4 * (first + offset), b + 4 * PANEL * (first + offset)
            b0, b1 = load_like(right, PANEL, zeros), load_like(right + 4 * PANEL, PANEL, zeros)
            s0 = _add_crossed(s0, left, b0, b1)
            s1 = _add_crossed(s1, left + pitch, b0, b1)
            s2 = _add_crossed(s2, left + 2 * pitch, b0, b1)
            s3 = _add_crossed(s3, left + 3 * pitch, b0, b1)
    _finish_int16(job, 0, s0)
    if rows > 1:
        _finish_int16(job, 1, s1)
    if rows > 2:
        _finish_int16(job, 2, s2)
    if rows > 3:
        _finish_int16(job, 3, s3)


@helper
def _sized_tile(rows: int, zeros: Vec, job: Job, kind: int) -> None:
    if kind == INT16:
        _int16_tile(rows, zeros, job)
    else:
        _tile(rows, zeros, job, kind)


@helper
def any_tile(job: Job, kind: int) -> None:
    """Each size has a loop of its own."""
    rows, most = job.c.rows, tile_rows(kind)
    if 2 * job.c.columns <= PANEL and rows == most:
        _sized_tile(most, zero_half_panel(), job, kind)
    elif 2 * job.c.columns <= PANEL and rows == 5 and most > 5:
        _sized_tile(5, zero_half_panel(), job, kind)
    elif rows == most:
        _sized_tile(most, zero_panel(), job, kind)
    elif rows == 5 and most > 5:
        _sized_tile(5, zero_panel(), job, kind)
    elif rows == 4 and most > 4:
        _sized_tile(4, zero_panel(), job, kind)
    elif rows == 3:
        _sized_tile(3, zero_panel(), job, kind)
    elif rows == 2:
        _sized_tile(2, zero_panel(), job, kind)
    else:
        _sized_tile(1, zero_panel(), job, kind)
