"""float32 on AMX, as six products of bfloat16 numbers. The operands are packed as float32's are.

A float is exactly the sum of three bfloat16 parts. Of the nine products of parts, the three that are left out
are too small to change a float. Blocks are split as they are multiplied, so weights need no second copy.
"""

from types import ModuleType

from rnnlm.arithmetic import ceil_div
from rnnlm.backend.cpu import amx, amx_tiles
from rnnlm.backend.cpu.amx import PANEL_PITCH, SIDE
from rnnlm.backend.cpu.arguments import Matrix, part
from rnnlm.backend.cpu.compiling import helper
from rnnlm.backend.cpu.fetching import Fetches
from rnnlm.backend.cpu.formats.float32 import (  # noqa: F401
    HEADER_WORDS,
    PER_WORD,
    STEP,
    finish,
    join_neighbours,
    join_rows,
    pack,
)
from rnnlm.backend.cpu.machine import PANEL
from rnnlm.backend.cpu.packing import Layout, as_panels, as_rows, place
from rnnlm.backend.cpu.simd import LINE, Vec, as_real, as_whole, load, store

# 32 numbers become 16 words of each part. A word has the parts of two numbers that are 16 apart.
TILE_ROWS, TILE_DEPTH = 2 * SIDE, 3 * SIDE
# By A's part and B's, in an order that changes only one of them at a time.
add_to_square, add_to_band = amx.multipliers("tdpbf16ps", [(2, 0), (1, 0), (1, 1), (0, 1), (0, 2), (0, 0)])

MOST_ROWS, MOST_DEPTH = 192, 416
MOST_WORDS = MOST_DEPTH * 3 // 2
A_PITCH = 4 * MOST_WORDS
ROOM_BYTES = MOST_ROWS * A_PITCH + MOST_WORDS * PANEL_PITCH


@helper
def _store_parts(low: Vec, high: Vec, target: int, spacing: int) -> None:
    for index in range(3):
        low_part, high_part = (as_whole(low) + 0x8000) & 0xFFFF0000, (as_whole(high) + 0x8000) & 0xFFFF0000
        store(target + index * spacing, SIDE, as_real(high_part ^ (low_part >> 16)))
        low, high = low - as_real(low_part), high - as_real(high_part)


@helper
def _split_rows(source: int, pitch: int, rows: int, depth: int, target: int) -> None:
    for row in range(rows):
        for k in range(0, depth, 2 * SIDE):
            numbers = source + row * pitch + 4 * k
            low, high = load(numbers, depth - k), load(numbers + LINE, depth - k - SIDE)
            _store_parts(low, high, target + row * A_PITCH + 6 * k, LINE)


@helper
def _split_panel(source: int, depth: int, target: int) -> None:
    for first in range(0, depth, 2 * SIDE):
        high_count = SIDE if first + SIDE < depth else 0  # packing has padded the depth with zeros up to SIDE
        for offset in range(0, SIDE * PANEL_PITCH, LINE):
            numbers = source + first * PANEL_PITCH + offset
            low, high = load(numbers, SIDE), load(numbers + SIDE * PANEL_PITCH, high_count)
            _store_parts(low, high, target + first * 3 // 2 * PANEL_PITCH + offset, SIDE * PANEL_PITCH)


@helper
def multiply_block(
    c: Matrix,
    a: Layout,
    b: Layout,
    words: int,
    accumulate: bool,
    fetches: Fetches,
    room: int,
    number_format: ModuleType,
) -> Fetches:
    split_a, split_b = as_rows(room, A_PITCH), room + MOST_ROWS * A_PITCH
    for first in range(0, words, MOST_DEPTH):
        depth, adding = min(MOST_DEPTH, words - first), accumulate or first > 0
        split_words = TILE_DEPTH * ceil_div(depth, 2 * SIDE)
        for row in range(0, c.rows, MOST_ROWS):
            _split_rows(place(a, row, first), a.run_stride, min(MOST_ROWS, c.rows - row), depth, room)
            for column in range(0, c.columns, PANEL):
                _split_panel(place(b, column, first), depth, split_b)
                # The tiles fetch the next panel, which is yet to be split.
                panels = as_panels(split_b, place(b, column + PANEL, first) - split_b)
                target = part(c, row, row + MOST_ROWS, column, column + PANEL)
                amx_tiles.multiply_block(
                    target, split_a, panels, split_words, adding, fetches, 0, number_format
                )
    return fetches
