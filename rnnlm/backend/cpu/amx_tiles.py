"""The innermost loops of a product under AMX: what tiles.py does with vector registers."""

from types import ModuleType
from typing import NamedTuple

from rnnlm.arithmetic import ceil_div
from rnnlm.backend.cpu import amx
from rnnlm.backend.cpu.amx import PANEL_PITCH, SIDE
from rnnlm.backend.cpu.arguments import Matrix, part
from rnnlm.backend.cpu.compiling import helper
from rnnlm.backend.cpu.fetching import Fetches
from rnnlm.backend.cpu.machine import PANEL
from rnnlm.backend.cpu.packing import Layout, place
from rnnlm.backend.cpu.simd import LINE, load_like, prefetch_floats, zero_panel
from rnnlm.backend.cpu.tiles import store_products

# Words. A block of B no deeper than this stays in cache whole, so C can be written along its rows.
SHALLOW = 128


class Tile(NamedTuple):
    """c (+)= up to 32 rows of A times a panel of B."""

    c: Matrix
    a: int
    a_pitch: int
    b: int
    words: int
    accumulate: bool
    next_b: int
    sums: int  # where they wait to go into c


@helper
def _store_row(row: int, tile: Tile, number_format: ModuleType) -> None:
    sums = load_like(tile.sums + row * PANEL_PITCH, PANEL, zero_panel())
    products = number_format.finish(sums, tile.a + row * tile.a_pitch, tile.b)
    store_products(tile.c.address + row * tile.c.row_stride, tile.c.columns, products, tile.accumulate)


@helper
def _multiply_tile(tile: Tile, last: Tile, fetched: int, b_pace: int, number_format: ModuleType) -> int:
    """Meanwhile the vector units store the last tile's sums.

    Each step also fetches `b_pace` words of the next panel, going on from `fetched`, which is returned.
    """
    is_band = tile.c.rows <= SIDE
    passes = 1 if is_band or 2 * tile.c.columns <= PANEL else 2
    rows = max(last.c.rows, tile.c.rows)
    stored, pace = 0, ceil_div(rows * number_format.TILE_DEPTH, passes * tile.words)
    for half in range(0, passes * 2 * LINE, 2 * LINE):
        amx.clear_sums()
        for word in range(0, tile.words, number_format.TILE_DEPTH):
            a, b = tile.a + 4 * word, tile.b + half + word * PANEL_PITCH
            if is_band:
                number_format.add_to_band(a, tile.a_pitch, b)
            else:
                number_format.add_to_square(a, tile.a_pitch, b)
            for _ in range(b_pace):
                # Down the next panel's pages in turn, since memory delivers more when several are open.
                prefetch_floats(tile.next_b + fetched, PANEL)
                fetched += SIDE * PANEL_PITCH
                if fetched >= tile.words * PANEL_PITCH:
                    fetched -= (tile.words - 1) * PANEL_PITCH
            for row in range(stored, stored + pace):
                if row < last.c.rows:
                    _store_row(row, last, number_format)
                if row < tile.c.rows:
                    prefetch_floats(tile.c.address + row * tile.c.row_stride, PANEL)
            stored += pace
        if is_band:
            amx.store_band(tile.sums)
        else:
            amx.store_square(tile.sums + half)
    return fetched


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
    """`fetches` stays where it is: here it would take the cache's time from the operands."""
    amx.configure()
    sums, spare = amx.room_for_sums(), amx.room_for_sums()
    last = Tile(part(c, 0, 0, 0, 0), a.address, a.run_stride, b.address, words, accumulate, b.address, spare)
    tiles_down, tiles_across = ceil_div(c.rows, 2 * SIDE), ceil_div(c.columns, PANEL)
    by_rows, fetched = words <= SHALLOW, 0
    b_pace = ceil_div(number_format.TILE_DEPTH, ceil_div(min(c.rows, 2 * SIDE) if by_rows else c.rows, SIDE))
    for index in range(tiles_down * tiles_across):
        row = 2 * SIDE * (index // tiles_across if by_rows else index % tiles_down)
        column = PANEL * (index % tiles_across if by_rows else index // tiles_down)
        target, panel = part(c, row, row + 2 * SIDE, column, column + PANEL), place(b, column, 0)
        tile = Tile(
            target, place(a, row, 0), a.run_stride, panel, words, accumulate, panel + b.panel_stride, sums
        )
        pace = b_pace if fetches.b_is_distant and not (by_rows and row) else 0
        fetched = _multiply_tile(tile, last, fetched if row else 0, pace, number_format)
        last, sums, spare = tile, spare, sums
    for row in range(last.c.rows):
        _store_row(row, last, number_format)
    amx.release()
    return fetches
