"""Matrix products, C = A @ B, in any of the number formats.

BLAS has no 16-bit product, and its threads would fight the runner's for the cores. A block of A stays in the
second-level cache, and each panel of B passes over it in tiles. B is given as its transpose, [column, depth].
"""

import math
from collections.abc import Callable
from types import ModuleType

from rnnlm.arithmetic import ceil_div, round_up
from rnnlm.backend.cpu import amx, amx_tiles, tiles
from rnnlm.backend.cpu.arguments import Matrix, at, part, share
from rnnlm.backend.cpu.compiling import by_module, helper
from rnnlm.backend.cpu.fetching import Cursor, Fetches, cursor_over, moved_to
from rnnlm.backend.cpu.formats import bfloat16x6
from rnnlm.backend.cpu.machine import AMX, CACHED_BYTES, PANEL, WIDTH
from rnnlm.backend.cpu.packing import (
    BLOCK_ROWS,
    RUNS_AT_ONCE,
    WORKSPACE_BYTES,
    Layout,
    as_panels,
    as_rows,
    word_count,
    zero_runs,
)
from rnnlm.backend.cpu.simd import LINE, load_like, store

# The largest blocks, beside BLOCK_ROWS. The depth is in words.
BLOCK_DEPTH = 416
BLOCK_COLUMNS = 1536
ROW_MULTIPLE = math.lcm(WIDTH, 12)  # whole squares to pack, and whole tiles
# Each thread's scratch, in bytes: the packing's workspace, a block of A, a block of B, and room for
# `multiply_block`. Each run has room for a header.
A_PITCH = 4 * BLOCK_DEPTH + LINE
A_START = round_up(WORKSPACE_BYTES, LINE) + LINE
B_START = A_START + BLOCK_ROWS * A_PITCH
ROOM_START = B_START + BLOCK_COLUMNS * A_PITCH
SCRATCH_BYTES = ROOM_START + AMX * bfloat16x6.ROOM_BYTES


def multiply(
    thread: int,
    threads: int,
    c: Matrix,
    a: Matrix,
    b: Matrix,
    panels: Matrix,
    a_sums: Matrix,
    second_c: Matrix,
    second_panels: Matrix,
    expected: Matrix,
    scratch: Matrix,
    accumulate: int,
    threads_down: int,
    any_depth: int,
    number_format: ModuleType,
) -> None:
    """`panels` is B as `pack_panels` left it, if it has been. `a_sums`, if given, gains A's row sums.

    The threads form a grid over C, `threads_down` high. A second product, if given, shares the packing of A.
    The `expected` arrays, if given, are fetched meanwhile, and otherwise each next block of A.
    `any_depth` needs `panels`. It changes the rounding, so it must not follow from the number of threads.
    """
    workspace, per_word = at(scratch, thread, 0), number_format.PER_WORD
    by_rows = a.column_stride == 4
    first_row, end_row = share(c.rows, 1 if by_rows else WIDTH, thread % threads_down, threads_down)
    first_column, end_column = share(c.columns, PANEL, thread // threads_down, threads // threads_down)
    own_a = part(a, first_row, end_row, 0, a.columns)
    words = word_count(a.columns, number_format)
    word_step = _word_step(words, number_format)
    in_place = per_word == 1 and number_format.HEADER_WORDS == 0 and by_rows
    if in_place and any_depth != 0 and c.rows * words <= 4 * BLOCK_ROWS * BLOCK_DEPTH:
        # A few rows stay in cache at any depth, and packed panels are then read from end to end.
        word_step = words
    # A shallow block that needs no scratch can be taller, and B then comes from memory less often.
    most_rows = max(BLOCK_ROWS, BLOCK_ROWS * BLOCK_DEPTH // word_step) if in_place else BLOCK_ROWS
    if in_place and number_format.TILE_ROWS == bfloat16x6.TILE_ROWS:
        most_rows = bfloat16x6.MOST_ROWS
    tiles_suffice = by_rows or number_format.TILE_ROWS % WIDTH == 0
    row_step = _even_step(own_a.rows, most_rows, number_format.TILE_ROWS if tiles_suffice else ROW_MULTIPLE)
    column_step, depth_step = (
        _even_step(end_column - first_column, BLOCK_COLUMNS, PANEL),
        per_word * word_step,
    )
    first_expected, end_expected = share(c.rows, 1, thread, threads)
    b_bytes = panels.rows * panels.row_stride if panels.address else 4 * words * c.columns
    b_is_distant = b_bytes > CACHED_BYTES * (threads // threads_down)
    fetches = Fetches(Cursor(0, 0, 0, 0, 0), expected, first_expected, end_expected, b_is_distant)

    for column in range(first_column, end_column if own_a.rows else 0, column_step):
        own_c = part(c, first_row, end_row, column, min(column + column_step, end_column))
        for word in range(0, words, word_step):
            depth = per_word * word
            if panels.address:
                packed_b = _packed_block(panels, column, word, word_step, number_format)
            else:
                header_bytes = 4 * PANEL * number_format.HEADER_WORDS
                packed_b = as_panels(workspace + B_START + header_bytes, header_bytes + 4 * PANEL * word_step)
                b_block = part(b, column, column + own_c.columns, depth, depth + depth_step)
                number_format.pack(b_block, packed_b, workspace, number_format)
            for row in range(0, own_a.rows, row_step):
                a_block = part(own_a, row, row + row_step, depth, depth + depth_step)
                packed_a = as_rows(a_block.address, a.row_stride)
                if not in_place:
                    packed_a = as_rows(workspace + A_START, A_PITCH)
                    number_format.pack(a_block, packed_a, workspace, number_format)
                if a_sums.address != 0 and column == 0:
                    _add_row_sums(a_sums.address + 4 * (first_row + row), a_block)
                next_row, next_depth = (row + row_step, depth)
                if next_row >= own_a.rows:
                    next_row, next_depth = 0, depth + depth_step
                upcoming = part(own_a, next_row, next_row + row_step, next_depth, next_depth + depth_step)
                fetches = moved_to(fetches.cursor if expected.address else cursor_over(upcoming), fetches)
                c_block, b_words = part(own_c, row, row + row_step, 0, own_c.columns), packed_b
                for second in range(2 if second_c.address != 0 and column == 0 else 1):
                    if second:
                        start = first_row + row
                        c_block = part(second_c, start, start + c_block.rows, 0, second_c.columns)
                        b_words = _packed_block(second_panels, column, word, word_step, number_format)
                    fetches = multiply_block(
                        c_block,
                        packed_a,
                        b_words,
                        min(word_step, words - word),
                        word > 0 or accumulate != 0,
                        fetches,
                        workspace + ROOM_START,
                        number_format,
                    )


def _block_multiplier(number_format: ModuleType) -> Callable[..., Fetches]:
    if number_format is bfloat16x6:
        return bfloat16x6.multiply_block
    return (amx_tiles if number_format.TILE_ROWS == 2 * amx.SIDE else tiles).multiply_block


multiply_block = by_module(_block_multiplier)


@helper
def _add_row_sums(target: int, block: Matrix) -> None:
    """For a block that lies by columns, and has just been read."""
    for row in range(0, block.rows, RUNS_AT_ONCE):
        sums = load_like(target + 4 * row, block.rows - row, zero_runs())
        for column in range(block.columns):
            sums = sums + load_like(at(block, row, column), block.rows - row, sums)
        store(target + 4 * row, block.rows - row, sums)


@helper
def _even_step(count: int, most: int, multiple: int) -> int:
    """The size of the fewest equal blocks of at most `most`, each a whole number of `multiple`."""
    blocks = ceil_div(count, most - most % multiple)
    return max(multiple, round_up(ceil_div(count, max(1, blocks)), multiple))


@helper
def _word_step(words: int, number_format: ModuleType) -> int:
    """The depth of a block: whole squares, and whole steps."""
    multiple = WIDTH * number_format.STEP if WIDTH % number_format.STEP else WIDTH
    return _even_step(words, BLOCK_DEPTH, multiple)


@helper
def _packed_block(
    panels: Matrix, column: int, word: int, word_step: int, number_format: ModuleType
) -> Layout:
    """Where a block lies in a B that is packed whole."""
    headers = number_format.HEADER_WORDS * (word // word_step + 1)
    return as_panels(at(panels, column // PANEL, PANEL * (word + headers)), panels.row_stride)


def panel_size(depth: int, number_format: ModuleType) -> int:
    """Room for a whole panel of packed B, in words."""
    words = word_count(depth, number_format)
    blocks = ceil_div(words, _word_step(words, number_format))
    return PANEL * (round_up(words, WIDTH) + blocks * number_format.HEADER_WORDS)


def pack_panels(
    thread: int, threads: int, panels: Matrix, b: Matrix, scratch: Matrix, number_format: ModuleType
) -> None:
    first, end = share(b.rows, PANEL, thread, threads)
    words, per_word = word_count(b.columns, number_format), number_format.PER_WORD
    word_step = _word_step(words, number_format)
    for word in range(0, words if first < end else 0, word_step):
        block = part(b, first, end, per_word * word, per_word * (word + word_step))
        into = _packed_block(panels, first, word, word_step, number_format)
        number_format.pack(block, into, at(scratch, thread, 0), number_format)
