"""Operands as they are. A that lies by rows needs no packing."""

from types import ModuleType

from rnnlm.backend.cpu.arguments import Matrix
from rnnlm.backend.cpu.compiling import helper
from rnnlm.backend.cpu.machine import PANEL
from rnnlm.backend.cpu.packing import Layout, copy
from rnnlm.backend.cpu.simd import Vec, load_like, spread_like

PER_WORD, HEADER_WORDS, STEP, TILE_ROWS, FETCHES_AHEAD = 1, 0, 1, 6, True


@helper
def pack(m: Matrix, into: Layout, workspace: int, number_format: ModuleType) -> None:
    copy(m, into, workspace, number_format)


@helper
def join_rows(numbers: Vec, gains: Vec, of_b: bool) -> Vec:
    return numbers[0]


join_neighbours = join_rows


@helper
def add_products(sums: Vec, a: int, b: int) -> Vec:
    return sums + spread_like(a, sums) * load_like(b, PANEL, sums)


@helper
def finish(sums: Vec, a: int, b: int) -> Vec:
    return sums
