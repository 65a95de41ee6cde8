"""The products of a softmax in which each row takes only the words of one class.

Rows are sorted by class, and each stretch of them with one class is then an ordinary product.
"""

from numba import int64

from rnnlm.backend.cpu.arguments import Matrix, at, part
from rnnlm.backend.cpu.compiling import helper
from rnnlm.backend.cpu.simd import read_int32, write_int32
from rnnlm.backend.cpu.system import call_kernel

# What an axis of a product runs over.
WHOLE, ROWS, WORDS = range(3)
ANY_LENGTH = 2**62


@helper
def row_class_range(class_range: Matrix, row: int) -> tuple[int, int]:
    return int64(read_int32(at(class_range, row, 0))), int64(read_int32(at(class_range, row, 1)))


def sort_rows(
    thread: int, threads: int, order: Matrix, inverse: Matrix, keys: Matrix, places: Matrix
) -> None:
    """A stable counting sort, on one thread. `places` has a row for each key."""
    for key in range(places.rows):
        write_int32(at(places, key, 0), 0)
    for row in range(keys.rows):
        counter = at(places, read_int32(at(keys, row, 0)), 0)
        write_int32(counter, read_int32(counter) + 1)
    before = 0
    for key in range(places.rows):
        count = read_int32(at(places, key, 0))
        write_int32(at(places, key, 0), before)
        before += count
    for row in range(keys.rows):
        place = at(places, read_int32(at(keys, row, 0)), 0)
        write_int32(at(order, read_int32(place), 0), row)
        write_int32(at(inverse, row, 0), read_int32(place))
        write_int32(place, read_int32(place) + 1)


def multiply_by_groups(
    thread: int,
    threads: int,
    multiply: int,
    c: Matrix,
    a: Matrix,
    b: Matrix,
    scratch: Matrix,
    class_range: Matrix,
    height_axis: int,
    width_axis: int,
    depth_axis: int,
) -> None:
    """`multiply` is the code of `products.multiply`. A sum over rows adds to C."""
    accumulate, threads_down = int64(depth_axis == ROWS), threads if height_axis == WORDS else 1
    first, absent = 0, Matrix(0, 0, 0, 0, 0)
    for end in range(1, class_range.rows + 1):
        words = row_class_range(class_range, first)
        if end < class_range.rows and row_class_range(class_range, end) == words:
            continue
        spans = (int64(0), int64(ANY_LENGTH)), (first, end), words
        (top, bottom), (left, right), (near, far) = spans[height_axis], spans[width_axis], spans[depth_axis]
        own_c, own_a = part(c, top, bottom, left, right), part(a, top, bottom, near, far)
        own_b = part(b, left, right, near, far)
        arguments = (
            own_c,
            own_a,
            own_b,
            absent,
            absent,
            absent,
            absent,
            absent,
            scratch,
            accumulate,
            threads_down,
            int64(0),
        )
        call_kernel(multiply, thread, threads, arguments)
        first = end
