"""While a product multiplies, it fetches from memory what will be needed next."""

from typing import NamedTuple

from rnnlm.backend.cpu.arguments import Matrix, part
from rnnlm.backend.cpu.compiling import helper
from rnnlm.backend.cpu.simd import LINE, prefetch, read_int64

PAGE = 4096


class Cursor(NamedTuple):
    """A walk through a block of memory, a cache line at a time."""

    row: int
    offset: int
    row_bytes: int
    row_stride: int
    rows_left: int


class Fetches(NamedTuple):
    """A walk, and then one through these rows of each of some arrays."""

    cursor: Cursor
    arrays: Matrix  # an address and a row stride for each
    first_row: int
    end_row: int
    b_is_distant: bool  # B is too large to stay in a core's cache


@helper
def fetch_far_ahead(address: int) -> None:
    """Given each line of a long stretch in turn, it fetches each once, from sixteen pages at a time."""
    prefetch(address + PAGE + 16 * (~address & (PAGE - PAGE // 16)))


@helper
def cursor_over(m: Matrix) -> Cursor:
    if m.column_stride == 4:
        return Cursor(m.address, 0, 4 * m.columns, m.row_stride, m.rows if m.columns > 0 else 0)
    return Cursor(m.address, 0, 4 * m.rows, m.column_stride, m.columns)


@helper
def fetch_next(cursor: Cursor) -> Cursor:
    row, offset, row_bytes, row_stride, rows_left = cursor
    if rows_left > 0:
        prefetch(row + offset)
        offset += LINE
        if offset >= row_bytes:
            row, offset, rows_left = row + row_stride, 0, rows_left - 1
    return Cursor(row, offset, row_bytes, row_stride, rows_left)


@helper
def moved_to(cursor: Cursor, fetches: Fetches) -> Fetches:
    """A cursor that has come to its end starts on the next array."""
    _, arrays, first, end, b_is_distant = fetches
    if cursor.rows_left <= 0 and arrays.rows > 0:
        address, stride = read_int64(arrays.address), read_int64(arrays.address + 8)
        cursor = Cursor(address + first * stride, 0, stride, stride, end - first)
        arrays = part(arrays, 1, arrays.rows, 0, arrays.columns)
    return Fetches(cursor, arrays, first, end, b_is_distant)
