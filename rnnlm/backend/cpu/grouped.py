"""The products of a softmax in which each row takes only a class_range of the words.

Rows are sorted by class_range, and each stretch of them with one class_range is then an ordinary product.
"""

from numba import int64

from rnnlm.backend.cpu.arguments import Matrix, at, matrix, number, part, set_matrix
from rnnlm.backend.cpu.compiling import helper
from rnnlm.backend.cpu.simd import read_int32, write_int32
from rnnlm.backend.cpu.system import call_kernel

# What an axis of a product runs over.
WHOLE, ROWS, WORDS = range(3)
ANY_LENGTH = 2**62


@helper
def row_class_range(class_range: Matrix, row: int) -> tuple[int, int]:
    return int64(read_int32(at(class_range, row, 0))), int64(read_int32(at(class_range, row, 1)))


def sort_rows(arguments: int, thread: int, threads: int) -> None:
    """A stable counting sort, on one thread. Arguments: order, inverse, keys, a place for each key."""
    order, inverse, keys, places = (
        matrix(arguments, 0),
        matrix(arguments, 1),
        matrix(arguments, 2),
        matrix(arguments, 3),
    )
    for key in range(places.rows):
        write_int32(at(places, key, 0), 0)
    for row in range(keys.rows):
        count = at(places, read_int32(at(keys, row, 0)), 0)
        write_int32(count, read_int32(count) + 1)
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


def multiply_by_groups(arguments: int, thread: int, threads: int) -> None:
    """Arguments: a product's code, its arguments, a copy of them for each thread, the class ranges, and
    what its height, width and depth run over."""
    whole, own, class_range = number(arguments, 1), at(matrix(arguments, 2), thread, 0), matrix(arguments, 3)
    first = 0
    for end in range(1, class_range.rows + 1):
        words = row_class_range(class_range, first)
        if end < class_range.rows and row_class_range(class_range, end) == words:
            continue
        spans = (0, ANY_LENGTH), (first, end), words
        height, width, depth = (
            spans[number(arguments, 4)],
            spans[number(arguments, 5)],
            spans[number(arguments, 6)],
        )
        for index, (down, across) in enumerate(((height, width), (height, depth), (width, depth))):
            set_matrix(own, index, part(matrix(whole, index), down[0], down[1], across[0], across[1]))
        call_kernel(number(arguments, 0), own, thread, threads)
        first = end
