"""Matrix products, in float32 and in bfloat16.

BLAS has no bfloat16 product, and its threads would fight the runner's for the cores. Operands are packed as
32-bit words: a float, or with `paired` two bfloat16s that are neighbours along the depth. A block of A stays
in the second-level cache, and each panel of B passes over it in tiles whose sums fill the registers.
"""

from typing import NamedTuple

from rnnlm.backend.cpu.arguments import Matrix, at, matrix, number, share
from rnnlm.backend.cpu.compiling import helper, routine
from rnnlm.backend.cpu.machine import PANEL, TILE_ROWS, WIDTH
from rnnlm.backend.cpu.simd import (
    Vec,
    add_pair_products,
    add_product,
    as_real,
    as_whole,
    evens,
    load,
    load_like,
    odds,
    prefetch,
    real,
    store,
    transpose_square,
    whole,
    zero_half_panel,
    zero_panel,
)

Words = tuple[int, int]  # an address, and the bytes from one row or panel to the next

# The largest blocks, in words.
BLOCK_DEPTH = 416
BLOCK_ROWS = 72
BLOCK_COLUMNS = 1536
LINE = 64
# Each thread's scratch, in bytes: a square to transpose, a block of A, a block of B.
A_PITCH = 4 * (BLOCK_DEPTH + 16)
A_START = 4 * WIDTH * WIDTH
B_START = A_START + (BLOCK_ROWS + WIDTH) * A_PITCH
SCRATCH_BYTES = B_START + 4 * BLOCK_COLUMNS * BLOCK_DEPTH


@helper
def _pair(low: Vec, high: Vec) -> Vec:
    """Round both to bfloat16, to nearest and ties to even, and join them."""
    a, b = as_whole(low), as_whole(high)
    a = a + whole(0x7FFF) + ((a >> whole(16)) & whole(1))
    b = b + whole(0x7FFF) + ((b >> whole(16)) & whole(1))
    return as_real((a >> whole(16)) ^ (b & whole(0xFFFF0000)))


@helper
def _words(m: Matrix, row: int, word: int, along_depth: bool, paired: bool) -> Vec:
    """WIDTH words of m[row, depth], in the direction that is contiguous, and zero beyond its edges."""
    depth = 2 * word if paired else word
    source = at(m, row, depth)
    if row >= m.rows or depth >= m.columns:
        return real(0.0)
    count = m.columns - depth if along_depth else m.rows - row
    first = load(source, count)
    if not paired:
        return first
    if along_depth:
        second = load(source + 4 * WIDTH, count - WIDTH)
        return _pair(evens(first, second), odds(first, second))
    return _pair(first, load(source + m.column_stride, count if depth + 1 < m.columns else 0))


@routine
def _pack(m: Matrix, into: Words, as_panels: bool, paired: bool, square: int) -> None:
    """Copy m[row, depth] to rows `pitch` apart, or to panels `pitch` apart that are laid out [depth, row]."""
    target, pitch = into
    words = (m.columns + 1) // 2 if paired else m.columns
    rows = (m.rows + PANEL - 1) // PANEL * PANEL if as_panels else m.rows
    along_depth = m.column_stride == 4
    line_pitch = 4 * PANEL if as_panels else pitch
    outer, inner = (rows, words) if along_depth else (words, rows)
    for i in range(0, outer, WIDTH):
        for j in range(0, inner, WIDTH):
            row, word = (i, j) if along_depth else (j, i)
            place = target + (
                row // PANEL * pitch + row % PANEL * 4 + word * line_pitch
                if as_panels
                else row * pitch + 4 * word
            )
            turning = along_depth == as_panels
            source, stride = (
                at(m, row, 2 * word if paired else word),
                m.row_stride if along_depth else m.column_stride,
            )
            if j % (LINE // 4) == 0:
                for line in range(WIDTH):
                    prefetch(source + (WIDTH + line) * stride * (2 if paired and not along_depth else 1))
            if not paired and row + WIDTH <= m.rows and word + WIDTH <= words:
                if turning:
                    transpose_square(source, stride, place, line_pitch)
                else:
                    for line in range(WIDTH):
                        store(place + line * line_pitch, WIDTH, load(source + line * stride, WIDTH))
                continue
            for line in range(WIDTH):
                value = (
                    _words(m, row + line, word, True, paired)
                    if along_depth
                    else _words(m, row, word + line, False, paired)
                )
                store(square + 4 * WIDTH * line if turning else place + line * line_pitch, WIDTH, value)
            if turning:
                transpose_square(square, 4 * WIDTH, place, line_pitch)


@helper
def _add(sums: Vec, a: int, b: Vec, paired: bool) -> Vec:
    return add_pair_products(sums, a, b) if paired else add_product(sums, a, b)


@helper
def _finish(target: int, columns: int, sums: Vec, accumulate: bool) -> None:
    store(target, columns, sums + load_like(target, columns, sums) if accumulate else sums)


class _Job(NamedTuple):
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
def _tile(rows: int, zeros: Vec, job: _Job, paired: bool) -> None:
    """`rows` is a constant once this is inlined, so the sums that it leaves unused cost nothing."""
    c, a, pitch, b, words, ahead, pace, accumulate = job
    s0 = s1 = s2 = s3 = s4 = s5 = zeros
    for row in range(rows):
        for line in range(0, 4 * PANEL, LINE):
            prefetch(c.address + row * c.row_stride + line)
    for word in range(words):
        panel = load_like(b + 4 * PANEL * word, PANEL, zeros)
        prefetch(ahead + pace * word)
        s0 = _add(s0, a + 4 * word, panel, paired)
        s1 = _add(s1, a + 4 * word + pitch, panel, paired)
        s2 = _add(s2, a + 4 * word + 2 * pitch, panel, paired)
        s3 = _add(s3, a + 4 * word + 3 * pitch, panel, paired)
        s4 = _add(s4, a + 4 * word + 4 * pitch, panel, paired)
        s5 = _add(s5, a + 4 * word + 5 * pitch, panel, paired)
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
def _wide_tile(
    c: Matrix, a: int, b: int, panel_pitch: int, words: int, accumulate: bool, paired: bool
) -> None:
    """One row by four panels: a single panel's sums would wait on each other."""
    s0 = s1 = s2 = s3 = zero_panel()
    for word in range(words):
        place = b + 4 * PANEL * word
        s0 = _add(s0, a + 4 * word, load_like(place, PANEL, s0), paired)
        s1 = _add(s1, a + 4 * word, load_like(place + panel_pitch, PANEL, s0), paired)
        s2 = _add(s2, a + 4 * word, load_like(place + 2 * panel_pitch, PANEL, s0), paired)
        s3 = _add(s3, a + 4 * word, load_like(place + 3 * panel_pitch, PANEL, s0), paired)
    _finish(c.address, PANEL, s0, accumulate)
    _finish(c.address + 4 * PANEL, PANEL, s1, accumulate)
    _finish(c.address + 8 * PANEL, PANEL, s2, accumulate)
    _finish(c.address + 12 * PANEL, c.columns - 3 * PANEL, s3, accumulate)


@helper
def _part(m: Matrix, row: int, end_row: int, column: int, end_column: int) -> Matrix:
    return Matrix(
        at(m, row, column),
        min(end_row, m.rows) - row,
        min(end_column, m.columns) - column,
        m.row_stride,
        m.column_stride,
    )


@helper
def _any_tile(job: _Job, paired: bool) -> None:
    rows, narrow = job.c.rows, 2 * job.c.columns <= PANEL
    if rows == 6 and not narrow:
        _tile(6, zero_panel(), job, paired)
    elif rows == 6:
        _tile(6, zero_half_panel(), job, paired)
    elif rows == 5 and not narrow:
        _tile(5, zero_panel(), job, paired)
    elif rows == 5:
        _tile(5, zero_half_panel(), job, paired)
    elif rows == 4:
        _tile(4, zero_panel(), job, paired)
    elif rows == 3:
        _tile(3, zero_panel(), job, paired)
    elif rows == 2:
        _tile(2, zero_panel(), job, paired)
    else:
        _tile(1, zero_panel(), job, paired)


@helper
def _block(
    c: Matrix, a: Words, b: Words, words: int, upcoming: Matrix, accumulate: bool, paired: bool
) -> None:
    """Between them, a panel's tiles fetch the next panel, and all tiles the `upcoming` block of A."""
    tiles = (c.rows + TILE_ROWS - 1) // TILE_ROWS
    short, longer = c.rows // tiles, c.rows % tiles
    pace = min(LINE, (4 * PANEL + tiles - 1) // tiles)
    if upcoming.column_stride == 4:
        runs, run_bytes, run_stride = upcoming.rows, 4 * upcoming.columns, upcoming.row_stride
    else:
        runs, run_bytes, run_stride = upcoming.columns, 4 * upcoming.rows, upcoming.column_stride
    lines_per_tile = 1 + runs * (run_bytes // LINE + 1) * PANEL // (tiles * c.columns)
    run = offset = first = 0
    panel = b[0]
    while c.rows == 1 and first + 3 * PANEL < c.columns:
        _wide_tile(_part(c, 0, 1, first, c.columns), a[0], panel, b[1], words, accumulate, paired)
        first, panel = first + 4 * PANEL, panel + 4 * b[1]
    for column in range(first, c.columns, PANEL):
        row = 0
        for tile in range(tiles):
            for _ in range(lines_per_tile if run < runs else 0):
                prefetch(upcoming.address + run * run_stride + offset)
                run, offset = (run, offset + LINE) if offset < run_bytes else (run + 1, 0)
            end = row + short + (tile < longer)
            part, ahead = _part(c, row, end, column, c.columns), panel + b[1] + tile * pace * words
            _any_tile(_Job(part, a[0] + row * a[1], a[1], panel, words, ahead, pace, accumulate), paired)
            row = end
        panel += b[1]


@helper
def _even_step(count: int, most: int, multiple: int) -> int:
    """The size of the fewest equal blocks of at most `most`."""
    blocks = max(1, (count + most - 1) // most)
    return max(multiple, ((count + blocks - 1) // blocks + multiple - 1) // multiple * multiple)


@helper
def _multiply(arguments: int, thread: int, threads: int, paired: bool) -> None:
    """Arguments: C, A, B transposed, B's panels if it is packed, scratch, accumulate, threads down C."""
    c, a, b, panels = matrix(arguments, 0), matrix(arguments, 1), matrix(arguments, 2), matrix(arguments, 3)
    scratch, down = at(matrix(arguments, 4), thread, 0), number(arguments, 6)
    first_row, end_row = share(c.rows, 1, thread % down, down)
    first_column, end_column = share(c.columns, PANEL, thread // down, threads // down)
    per_word = 2 if paired else 1
    words = (a.columns + per_word - 1) // per_word
    in_place = not paired and a.column_stride == 4
    # A few rows stay in cache at any depth, and packed panels are then read from end to end.
    whole_depth = in_place and panels.address != 0 and c.rows * words <= 4 * BLOCK_ROWS * BLOCK_DEPTH
    word_step = words if whole_depth else _even_step(words, BLOCK_DEPTH, WIDTH)
    row_step = _even_step(end_row - first_row, BLOCK_ROWS, TILE_ROWS)
    column_step = _even_step(end_column - first_column, BLOCK_COLUMNS, PANEL)
    for column in range(first_column, end_column, column_step):
        last_column = min(column + column_step, end_column)
        for word in range(0, words, word_step):
            depth, end_depth = word * per_word, (word + word_step) * per_word
            if panels.address:
                b_words = at(panels, column // PANEL, word * PANEL), panels.row_stride
            else:
                b_words = scratch + B_START, 4 * PANEL * word_step
                _pack(_part(b, column, last_column, depth, end_depth), b_words, True, paired, scratch)
            for row in range(first_row, end_row, row_step):
                last_row = min(row + row_step, end_row)
                if in_place:
                    a_words = at(a, row, depth), a.row_stride
                else:
                    a_words = scratch + A_START, A_PITCH
                    _pack(_part(a, row, last_row, depth, end_depth), a_words, False, paired, scratch)
                if last_row < end_row:
                    upcoming = _part(a, last_row, last_row + row_step, depth, end_depth)
                else:
                    next_depth = min(end_depth, a.columns)
                    upcoming = _part(a, first_row, first_row + row_step, next_depth, 2 * end_depth - depth)
                adding = word > 0 or number(arguments, 5) != 0
                part = _part(c, row, last_row, column, last_column)
                _block(part, a_words, b_words, min(word_step, words - word), upcoming, adding, paired)


def multiply_float32(arguments: int, thread: int, threads: int) -> None:
    _multiply(arguments, thread, threads, False)


def multiply_bfloat16(arguments: int, thread: int, threads: int) -> None:
    _multiply(arguments, thread, threads, True)


def pack_panels(arguments: int, thread: int, threads: int) -> None:
    """Arguments: the panels, B transposed, scratch, paired."""
    panels, b = matrix(arguments, 0), matrix(arguments, 1)
    first, end = share(b.rows, PANEL, thread, threads)
    if first < end:
        square, into = at(matrix(arguments, 2), thread, 0), (at(panels, first // PANEL, 0), panels.row_stride)
        _pack(_part(b, first, end, 0, b.columns), into, True, number(arguments, 3) != 0, square)
