"""Copies a block of a product's operand, m[run, depth], into the words that the tiles read (see formats/).

A's runs lie one after another. B's lie side by side, in panels of PANEL runs. The source is read in the
direction in which it is contiguous, a square of WIDTH by WIDTH words at a time. Where the target is
contiguous the other way, the square goes through the workspace and is transposed. Zeros pad the depth.
"""

from types import ModuleType
from typing import NamedTuple

from rnnlm.arithmetic import ceil_div, round_up
from rnnlm.backend.cpu.arguments import Matrix, at
from rnnlm.backend.cpu.compiling import helper
from rnnlm.backend.cpu.machine import PANEL, WIDTH
from rnnlm.backend.cpu.simd import Vec, load, prefetch, read_float, real, store, transpose_square, zeros

BLOCK_ROWS = 96 if WIDTH == 16 else 72  # in a block of A: whole squares, and whole tiles
# The workspace has a square, and then a gain for each run of a strip, for a format that scales its runs.
STRIP = round_up(BLOCK_ROWS, PANEL)
GAINS = 4 * WIDTH * WIDTH
WORKSPACE_BYTES = GAINS + 4 * STRIP
# In a pass down a block that lies by columns. A wider load would overhang, and wait for memory though masked.
RUNS_AT_ONCE = 2 * WIDTH
zero_runs = zeros(RUNS_AT_ONCE)


class Layout(NamedTuple):
    """Where packed words lie. Strides are in bytes."""

    address: int
    run_stride: int
    word_stride: int
    panel_stride: int  # from one run to that PANEL further on


@helper
def as_rows(address: int, pitch: int) -> Layout:
    return Layout(address, pitch, 4, PANEL * pitch)


@helper
def as_panels(address: int, pitch: int) -> Layout:
    return Layout(address, 4, 4 * PANEL, pitch)


@helper
def in_panels(layout: Layout) -> bool:
    return layout.word_stride != 4


@helper
def place(layout: Layout, run: int, word: int) -> int:
    panel = layout.address + run // PANEL * layout.panel_stride
    return panel + run % PANEL * layout.run_stride + word * layout.word_stride


@helper
def from_run(layout: Layout, run: int) -> Layout:
    """The layout of the runs from this one on. In panels, it must start a panel."""
    return Layout(place(layout, run, 0), layout.run_stride, layout.word_stride, layout.panel_stride)


@helper
def word_count(depth: int, number_format: ModuleType) -> int:
    return round_up(ceil_div(depth, number_format.PER_WORD), number_format.STEP)


@helper
def copy(m: Matrix, into: Layout, workspace: int, number_format: ModuleType) -> None:
    if m.column_stride == 4:
        _copy_along_runs(m, into, workspace, number_format)
    else:
        _copy_across_runs(m, into, workspace, number_format)


@helper
def _ahead(distance: int, number_format: ModuleType) -> int:
    """How far ahead to fetch. A format with headers has just read the whole block, to measure it."""
    return 0 if number_format.HEADER_WORDS else distance


@helper
def _load_one(index: int, source: int, stride: int, count: int, less: int, present: int, ahead: int) -> Vec:
    if index >= present:
        return real(0.0)
    if ahead:
        prefetch(source + index * stride + ahead)
    return load(source + index * stride, count - index * less)


@helper
def _load_numbers(source: int, stride: int, count: int, less: int, present: int, ahead: int) -> Vec:
    """Four vectors, `stride` apart, each `less` shorter than the last. Zeros follow those `present`."""
    return (
        _load_one(0, source, stride, count, less, present, ahead),
        _load_one(1, source, stride, count, less, present, ahead),
        _load_one(2, source, stride, count, less, present, ahead),
        _load_one(3, source, stride, count, less, present, ahead),
    )


@helper
def _copy_along_runs(m: Matrix, into: Layout, workspace: int, number_format: ModuleType) -> None:
    """Each line of a square is WIDTH words of one run."""
    per_word, of_b = number_format.PER_WORD, in_panels(into)
    for run in range(0, m.rows, WIDTH):
        for word in range(0, word_count(m.columns, number_format), WIDTH):
            depth, target = per_word * word, place(into, run, word)
            square, pitch = (workspace, 4 * WIDTH) if of_b else (target, into.run_stride)
            for line in range(min(WIDTH, m.rows - run)):
                gain = real(read_float(workspace + GAINS + 4 * ((run + line) % STRIP)))
                numbers = _load_numbers(
                    at(m, run + line, depth),
                    4 * WIDTH,
                    m.columns - depth,
                    WIDTH,
                    per_word,
                    _ahead(WIDTH * m.row_stride, number_format),
                )
                store(square + line * pitch, WIDTH, number_format.join_neighbours(numbers, gain, of_b))
            if of_b:
                transpose_square(square, pitch, target, into.word_stride)


@helper
def _copy_across_runs(m: Matrix, into: Layout, workspace: int, number_format: ModuleType) -> None:
    """Each line of a square is one word of WIDTH runs."""
    per_word, of_b = number_format.PER_WORD, in_panels(into)
    next_square = _ahead(per_word * WIDTH * m.column_stride, number_format)
    for word in range(0, word_count(m.columns, number_format), WIDTH):
        for run in range(0, m.rows, WIDTH):
            target, gains = place(into, run, word), load(workspace + GAINS + 4 * (run % STRIP), WIDTH)
            square, pitch = (target, into.word_stride) if of_b else (workspace, 4 * WIDTH)
            for line in range(WIDTH):
                depth = per_word * (word + line)
                present = min(per_word, m.columns - depth)
                numbers = _load_numbers(
                    at(m, run, depth), m.column_stride, m.rows - run, 0, present, next_square
                )
                store(square + line * pitch, WIDTH, number_format.join_rows(numbers, gains, of_b))
            if not of_b:
                transpose_square(square, pitch, target, into.run_stride)
