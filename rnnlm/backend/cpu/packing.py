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
from rnnlm.backend.cpu.simd import load, prefetch, read_float, real, store, transpose_square

BLOCK_ROWS = 96 if WIDTH == 16 else 72  # in a block of A: whole squares, and whole tiles
# The workspace has a square, and then a gain for each run of a strip, for a format that scales its runs.
STRIP = round_up(BLOCK_ROWS, PANEL)
GAINS = 4 * WIDTH * WIDTH
WORKSPACE_BYTES = GAINS + 4 * STRIP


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
    return ceil_div(depth, number_format.PER_WORD)


@helper
def copy(m: Matrix, into: Layout, workspace: int, number_format: ModuleType) -> None:
    if m.column_stride == 4:
        _copy_along_runs(m, into, workspace, number_format)
    else:
        _copy_across_runs(m, into, workspace, number_format)


@helper
def _copy_along_runs(m: Matrix, into: Layout, workspace: int, number_format: ModuleType) -> None:
    """Each line of a square is WIDTH words of one run."""
    two_numbers = number_format.PER_WORD == 2
    for run in range(0, m.rows, WIDTH):
        for word in range(0, word_count(m.columns, number_format), WIDTH):
            depth, target = number_format.PER_WORD * word, place(into, run, word)
            square, pitch = (workspace, 4 * WIDTH) if in_panels(into) else (target, into.run_stride)
            for line in range(min(WIDTH, m.rows - run)):
                source, gain = (
                    at(m, run + line, depth),
                    real(read_float(workspace + GAINS + 4 * ((run + line) % STRIP))),
                )
                first = second = load(source, m.columns - depth)
                prefetch(source + WIDTH * m.row_stride)
                if two_numbers:
                    second = load(source + 4 * WIDTH, m.columns - depth - WIDTH)
                    prefetch(source + WIDTH * m.row_stride + 4 * WIDTH)
                store(square + line * pitch, WIDTH, number_format.join_neighbours(first, second, gain))
            if in_panels(into):
                transpose_square(square, pitch, target, into.word_stride)


@helper
def _copy_across_runs(m: Matrix, into: Layout, workspace: int, number_format: ModuleType) -> None:
    """Each line of a square is one word of WIDTH runs."""
    two_numbers, next_square = number_format.PER_WORD == 2, number_format.PER_WORD * WIDTH * m.column_stride
    for word in range(0, word_count(m.columns, number_format), WIDTH):
        for run in range(0, m.rows, WIDTH):
            target, gains = place(into, run, word), load(workspace + GAINS + 4 * (run % STRIP), WIDTH)
            square, pitch = (target, into.word_stride) if in_panels(into) else (workspace, 4 * WIDTH)
            for line in range(WIDTH):
                depth = number_format.PER_WORD * (word + line)
                source = at(m, run, depth)
                first = second = load(source, m.rows - run) if depth < m.columns else real(0.0)
                prefetch(source + next_square)
                if two_numbers:
                    below = source + m.column_stride
                    second = load(below, m.rows - run) if depth + 1 < m.columns else real(0.0)
                    prefetch(below + next_square)
                store(square + line * pitch, WIDTH, number_format.join_rows(first, second, gains))
            if not in_panels(into):
                transpose_square(square, pitch, target, into.run_stride)
