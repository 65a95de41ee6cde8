"""The innermost loops of a product: a tile of sums, held in registers while the depth goes by."""

from types import ModuleType
from typing import NamedTuple

from rnnlm.arithmetic import ceil_div
from rnnlm.backend.cpu.arguments import Matrix, part
from rnnlm.backend.cpu.compiling import helper
from rnnlm.backend.cpu.fetching import Cursor, Fetches, fetch_next, moved_to
from rnnlm.backend.cpu.formats import float32
from rnnlm.backend.cpu.machine import PANEL, WIDTH
from rnnlm.backend.cpu.packing import Layout, place
from rnnlm.backend.cpu.simd import (
    LINE,
    Vec,
    first_from,
    load_like,
    prefetch,
    prefetch_floats,
    real,
    store,
    zero_half_panel,
    zero_panel,
)

NARROW_TILES = WIDTH == 16  # with fewer registers, or narrower panels, they gain nothing
UNROLLED = 4  # words; on a core shared with another thread, loop instructions take time too


class Tile(NamedTuple):
    """c (+)= some rows of A times a panel of B."""

    c: Matrix
    a: int
    a_pitch: int
    b: int
    words: int
    accumulate: bool
    next_b: int  # this tile's share of the next panel, to fetch meanwhile
    next_b_pace: int  # the bytes of it for each word


@helper
def _add_to_rows(sums: Vec, tile: Tile, word: int, number_format: ModuleType) -> Vec:
    a, pitch, b = tile.a + 4 * word, tile.a_pitch, tile.b + 4 * PANEL * word
    return (
        number_format.add_products(sums[0], a, b),
        number_format.add_products(sums[1], a + pitch, b),
        number_format.add_products(sums[2], a + 2 * pitch, b),
        number_format.add_products(sums[3], a + 3 * pitch, b),
        number_format.add_products(sums[4], a + 4 * pitch, b),
        number_format.add_products(sums[5], a + 5 * pitch, b),
    )


@helper
def _masked(columns: int, sums: Vec, before: Vec) -> Vec:
    """Under a mask a sum stays in its register. Otherwise LLVM moves it to a factor's, and runs short."""
    return (
        first_from(columns, sums[0], before[0]),
        first_from(columns, sums[1], before[1]),
        first_from(columns, sums[2], before[2]),
        first_from(columns, sums[3], before[3]),
        first_from(columns, sums[4], before[4]),
        first_from(columns, sums[5], before[5]),
    )


@helper
def _sum_rows(zeros: Vec, tile: Tile, upcoming: Cursor, number_format: ModuleType) -> tuple[Vec, Cursor]:
    """Six rows of sums. Once this is inlined, those that the caller leaves unused cost nothing."""
    sums, unrolled = (zeros, zeros, zeros, zeros, zeros, zeros), UNROLLED - UNROLLED % number_format.STEP
    unrolled_end = tile.words - tile.words % unrolled
    for word in range(0, unrolled_end, unrolled):
        if number_format.FETCHES_AHEAD:
            upcoming = fetch_next(upcoming)
        next_b = tile.next_b + tile.next_b_pace * word
        prefetch(next_b)
        if 4 * PANEL > LINE:
            prefetch(next_b + tile.next_b_pace)
            prefetch(next_b + 2 * tile.next_b_pace)
            if unrolled > 3:
                prefetch(next_b + 3 * tile.next_b_pace)
        before, sums = sums, _add_to_rows(sums, tile, word, number_format)
        if number_format.STEP == 1:
            sums = _add_to_rows(sums, tile, word + 1, number_format)
        if number_format.STEP == 3:
            sums = _add_to_rows(_masked(tile.c.columns, sums, before), tile, word + 2, float32)
        else:
            sums = _add_to_rows(sums, tile, word + 2, number_format)
        if number_format.STEP == 1:
            sums = _add_to_rows(sums, tile, word + 3, number_format)
    for word in range(unrolled_end, tile.words if unrolled > 3 else 0, number_format.STEP):
        sums = _add_to_rows(sums, tile, word, number_format)
    return sums, upcoming


@helper
def store_products(target: int, columns: int, products: Vec, accumulate: bool) -> None:
    store(target, columns, products + load_like(target, columns, products) if accumulate else products)


@helper
def _store_row(row: int, rows: int, sums: Vec, tile: Tile, number_format: ModuleType) -> None:
    if row < rows:
        products = number_format.finish(sums, tile.a + row * tile.a_pitch, tile.b)
        store_products(tile.c.address + row * tile.c.row_stride, tile.c.columns, products, tile.accumulate)


@helper
def _store_rows(rows: int, sums: Vec, tile: Tile, number_format: ModuleType) -> None:
    _store_row(0, rows, sums[0], tile, number_format)
    _store_row(1, rows, sums[1], tile, number_format)
    _store_row(2, rows, sums[2], tile, number_format)
    _store_row(3, rows, sums[3], tile, number_format)
    _store_row(4, rows, sums[4], tile, number_format)
    _store_row(5, rows, sums[5], tile, number_format)


@helper
def _sized_tile(rows: int, zeros: Vec, tile: Tile, upcoming: Cursor, number_format: ModuleType) -> Cursor:
    sums, upcoming = _sum_rows(zeros, tile, upcoming, number_format)
    _store_rows(rows, sums, tile, number_format)
    return upcoming


@helper
def _tile_height(columns: int, number_format: ModuleType) -> int:
    """The most rows. A tile that is only one register wide needs more, or its sums wait on each other."""
    return (
        12 if NARROW_TILES and number_format.TILE_ROWS == 6 and columns <= WIDTH else number_format.TILE_ROWS
    )


@helper
def _narrow_tile(tile: Tile, upcoming: Cursor, number_format: ModuleType) -> Cursor:
    """From 7 to 12 rows, as the first six and the last six."""
    c, a, a_pitch, b, words, accumulate, next_b, pace = tile
    skipped, zeros = c.rows - 6, real(0.0)
    last = Tile(
        part(c, skipped, c.rows, 0, c.columns),
        a + skipped * a_pitch,
        a_pitch,
        b,
        words,
        accumulate,
        next_b,
        pace,
    )
    upper = lower = zeros, zeros, zeros, zeros, zeros, zeros
    for word in range(0, words, number_format.STEP):
        if word % UNROLLED == 0:
            upcoming = fetch_next(upcoming)
        upper, lower = (
            _add_to_rows(upper, tile, word, number_format),
            _add_to_rows(lower, last, word, number_format),
        )
    _store_rows(skipped, upper, tile, number_format)
    _store_rows(6, lower, last, number_format)
    return upcoming


@helper
def _multiply_tile(tile: Tile, upcoming: Cursor, number_format: ModuleType) -> Cursor:
    """Each size has a loop of its own. Returns how far it got with fetching `upcoming`."""
    rows, most = tile.c.rows, number_format.TILE_ROWS
    for row in range(rows):
        prefetch_floats(tile.c.address + row * tile.c.row_stride, min(PANEL, tile.c.columns))
    if NARROW_TILES and most == 6 and rows > 6:
        return _narrow_tile(tile, upcoming, number_format)
    if 2 * tile.c.columns <= PANEL and rows == most:
        return _sized_tile(most, zero_half_panel(), tile, upcoming, number_format)
    if 2 * tile.c.columns <= PANEL and rows == 5 and most > 5:
        return _sized_tile(5, zero_half_panel(), tile, upcoming, number_format)
    if rows == 6 and most > 5:
        return _sized_tile(6, zero_panel(), tile, upcoming, number_format)
    if rows == 5 and most > 4:
        return _sized_tile(5, zero_panel(), tile, upcoming, number_format)
    if rows == 4:
        return _sized_tile(4, zero_panel(), tile, upcoming, number_format)
    if rows == 3:
        return _sized_tile(3, zero_panel(), tile, upcoming, number_format)
    if rows == 2:
        return _sized_tile(2, zero_panel(), tile, upcoming, number_format)
    return _sized_tile(1, zero_panel(), tile, upcoming, number_format)


@helper
def _multiply_row(
    c: Matrix, a: int, b: int, panel_stride: int, words: int, accumulate: bool, number_format: ModuleType
) -> None:
    """One row by four panels: a single panel's sums would wait on each other."""
    b1, b2, b3 = b + panel_stride, b + 2 * panel_stride, b + 3 * panel_stride
    s0 = s1 = s2 = s3 = zero_panel()
    for word in range(0, words, number_format.STEP):
        s0 = number_format.add_products(s0, a + 4 * word, b + 4 * PANEL * word)
        s1 = number_format.add_products(s1, a + 4 * word, b1 + 4 * PANEL * word)
        s2 = number_format.add_products(s2, a + 4 * word, b2 + 4 * PANEL * word)
        s3 = number_format.add_products(s3, a + 4 * word, b3 + 4 * PANEL * word)
        if number_format.STEP == 3:
            third, offset = a + 4 * (word + 2), 4 * PANEL * (word + 2)
            s0, s1 = float32.add_products(s0, third, b + offset), float32.add_products(s1, third, b1 + offset)
            s2, s3 = (
                float32.add_products(s2, third, b2 + offset),
                float32.add_products(s3, third, b3 + offset),
            )
    store_products(c.address, PANEL, number_format.finish(s0, a, b), accumulate)
    store_products(c.address + 4 * PANEL, PANEL, number_format.finish(s1, a, b1), accumulate)
    store_products(c.address + 8 * PANEL, PANEL, number_format.finish(s2, a, b2), accumulate)
    store_products(c.address + 12 * PANEL, c.columns - 3 * PANEL, number_format.finish(s3, a, b3), accumulate)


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
    """Meanwhile each panel's tiles fetch the next panel, and all the tiles go on with `fetches`."""
    first_column = 0
    while c.rows == 1 and first_column + 3 * PANEL < c.columns:
        target, panel = part(c, 0, 1, first_column, c.columns), place(b, first_column, 0)
        _multiply_row(target, a.address, panel, b.panel_stride, words, accumulate, number_format)
        first_column += 4 * PANEL

    for column in range(first_column, c.columns, PANEL):
        # Tiles are as even as can be, since a short one is slow.
        tiles = ceil_div(c.rows, _tile_height(c.columns - column, number_format))
        height, taller_tiles = c.rows // tiles, c.rows % tiles
        pace = min(LINE, ceil_div(4 * PANEL, tiles))
        panel, row = place(b, column, 0), 0
        for index in range(tiles):
            end_row, next_b = (
                row + height + (index < taller_tiles),
                panel + b.panel_stride + index * pace * words,
            )
            target, rows_of_a = part(c, row, end_row, column, c.columns), a.address + row * a.run_stride
            tile = Tile(target, rows_of_a, a.run_stride, panel, words, accumulate, next_b, pace)
            fetches, row = moved_to(_multiply_tile(tile, fetches.cursor, number_format), fetches), end_row
    return fetches
