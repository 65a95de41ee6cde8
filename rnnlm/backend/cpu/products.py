"""Matrix products, in float32, bfloat16 and int16.

BLAS has no 16-bit product, and its threads would fight the runner's for the cores. A block of A stays in the
second-level cache, and each panel of B passes over it in tiles.
"""

from typing import Any

from rnnlm.backend.cpu.arguments import Matrix, at, matrix, number, part, share
from rnnlm.backend.cpu.compiling import KernelFunction, from_source, helper
from rnnlm.backend.cpu.machine import PANEL, WIDTH
from rnnlm.backend.cpu.packing import (
    BLOCK_ROWS,
    FLOAT32,
    HEADER_WORDS,
    INT16,
    KINDS,
    WORKSPACE,
    Place,
    header_words,
    pack,
    per_word,
    word_count,
)
from rnnlm.backend.cpu.simd import LINE, prefetch
from rnnlm.backend.cpu.tiles import Job, any_tile, tile_rows, wide_tile

# The largest blocks, in words, beside BLOCK_ROWS.
BLOCK_DEPTH = 416
BLOCK_COLUMNS = 1536
# Each thread's scratch, in bytes: the packing's workspace, a block of A, a block of B.
A_PITCH = 4 * (BLOCK_DEPTH + 16)
A_START = WORKSPACE + LINE
B_START = A_START + (BLOCK_ROWS + WIDTH) * A_PITCH
SCRATCH_BYTES = B_START + 4 * BLOCK_COLUMNS * (BLOCK_DEPTH + HEADER_WORDS)


@helper
def _block(c: Matrix, a: Place, b: Place, words: int, upcoming: Matrix, accumulate: bool, kind: int) -> None:
    """Between them, a panel's tiles fetch the next panel, and all tiles the `upcoming` block of A."""
    tiles = (c.rows + tile_rows(kind) - 1) // tile_rows(kind)
    short, longer = c.rows // tiles, c.rows % tiles
    pace = min(LINE, (4 * PANEL + tiles - 1) // tiles)
    if upcoming.column_stride == 4:
        runs, run_bytes, run_stride = upcoming.rows, 4 * upcoming.columns, upcoming.row_stride
    else:
        runs, run_bytes, run_stride = upcoming.columns, 4 * upcoming.rows, upcoming.column_stride
    lines_per_tile = 1 + runs * (run_bytes // LINE + 1) * PANEL // (tiles * c.columns)
    if kind == INT16:
        runs = 0  # its blocks are twice as deep, and two of them crowd B out of the cache
    run = offset = first = 0
    panel = b[0]
    while kind != INT16 and c.rows == 1 and first + 3 * PANEL < c.columns:
        wide_tile(part(c, 0, 1, first, c.columns), a[0], panel, b[1], words, accumulate, kind)
        first, panel = first + 4 * PANEL, panel + 4 * b[1]
    for column in range(first, c.columns, PANEL):
        row = 0
        for tile in range(tiles):
            for _ in range(lines_per_tile if run < runs else 0):
                prefetch(upcoming.address + run * run_stride + offset)
                run, offset = (run, offset + LINE) if offset < run_bytes else (run + 1, 0)
            end = row + short + (tile < longer)
            sums, ahead = part(c, row, end, column, c.columns), panel + b[1] + tile * pace * words
            any_tile(Job(sums, a[0] + row * a[1], a[1], panel, words, ahead, pace, accumulate), kind)
            row = end
        panel += b[1]


@helper
def _even_step(count: int, most: int, multiple: int) -> int:
    """The size of the fewest equal blocks of at most `most`."""
    blocks = max(1, (count + most - 1) // most)
    return max(multiple, ((count + blocks - 1) // blocks + multiple - 1) // multiple * multiple)


@helper
def _packed_block(panels: Matrix, column: int, word: int, word_step: int, kind: int) -> Place:
    """Where a block starts in a B that is packed whole."""
    headers = header_words(kind) * (word // word_step + 1)
    return at(panels, column // PANEL, PANEL * (word + headers)), panels.row_stride


def panel_size(depth: int, kind: int) -> int:
    """Room for a whole panel of packed B, in words."""
    words = -(-depth // per_word.py_func(kind))
    return PANEL * (words + -(-words // BLOCK_DEPTH) * (WIDTH + HEADER_WORDS))


@helper
def multiply(arguments: int, thread: int, threads: int, kind: int) -> None:
    """Arguments: C, A, B transposed, B's panels if it is packed, scratch, accumulate, threads down C.

    `grouped.multiply_by_groups` counts on the first three being in this order.
    """
    c, a, b, panels = matrix(arguments, 0), matrix(arguments, 1), matrix(arguments, 2), matrix(arguments, 3)
    scratch, down = at(matrix(arguments, 4), thread, 0), number(arguments, 6)
    first_row, end_row = share(c.rows, 1, thread % down, down)
    first_column, end_column = share(c.columns, PANEL, thread // down, threads // down)
    words = word_count(a.columns, kind)
    word_step = _even_step(words, BLOCK_DEPTH, WIDTH)
    in_place = kind == FLOAT32 and a.column_stride == 4
    if in_place and panels.address != 0 and c.rows * words <= 4 * BLOCK_ROWS * BLOCK_DEPTH:
        # A few rows stay in cache at any depth, and packed panels are then read from end to end.
        word_step = words
    # A shallow block that needs no scratch can be taller, and B then comes from memory less often.
    most_rows = max(BLOCK_ROWS, BLOCK_ROWS * BLOCK_DEPTH // word_step) if in_place else BLOCK_ROWS
    row_step = _even_step(end_row - first_row, most_rows, tile_rows(kind))
    column_step = _even_step(end_column - first_column, BLOCK_COLUMNS, PANEL)
    for column in range(first_column, end_column, column_step):
        last_column = min(column + column_step, end_column)
        for word in range(0, words, word_step):
            depth, end_depth = word * per_word(kind), (word + word_step) * per_word(kind)
            if panels.address:
                b_place = _packed_block(panels, column, word, word_step, kind)
            else:
                b_place = (
                    scratch + B_START + 4 * PANEL * header_words(kind),
                    4 * PANEL * (word_step + header_words(kind)),
                )
                pack(part(b, column, last_column, depth, end_depth), b_place, True, kind, scratch)
            for row in range(first_row, end_row, row_step):
                last_row = min(row + row_step, end_row)
                if in_place:
                    a_place = at(a, row, depth), a.row_stride
                else:
                    a_place = scratch + A_START, A_PITCH
                    pack(part(a, row, last_row, depth, end_depth), a_place, False, kind, scratch)
                if last_row < end_row:
                    upcoming = part(a, last_row, last_row + row_step, depth, end_depth)
                else:
                    next_depth = min(end_depth, a.columns)
                    upcoming = part(a, first_row, first_row + row_step, next_depth, 2 * end_depth - depth)
                adding = word > 0 or number(arguments, 5) != 0
                sums = part(c, row, last_row, column, last_column)
                _block(sums, a_place, b_place, min(word_step, words - word), upcoming, adding, kind)


@helper
def pack_panels(arguments: int, thread: int, threads: int, kind: int) -> None:
    """Arguments: the panels, B transposed, scratch."""
    panels, b, scratch = matrix(arguments, 0), matrix(arguments, 1), at(matrix(arguments, 2), thread, 0)
    first, end = share(b.rows, PANEL, thread, threads)
    words = word_count(b.columns, kind)
    word_step = _even_step(words, BLOCK_DEPTH, WIDTH)
    for word in range(0, words if first < end else 0, word_step):
        into = _packed_block(panels, first, word, word_step, kind)
        pack(
            part(b, first, end, word * per_word(kind), (word + word_step) * per_word(kind)),
            into,
            True,
            kind,
            scratch,
        )


def kernel(body: Any, precision: str) -> KernelFunction:
    """`multiply` or `pack_panels` with its kind a constant, so that the other kinds' code is left out."""
    return from_source(
        f"from {__name__} import {body.__name__} as body\n\n\n"
        f"def kernel(arguments, thread, threads):\n    body(arguments, thread, threads, {KINDS[precision]})\n"
    )
