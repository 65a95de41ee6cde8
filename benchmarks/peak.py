"""The cores' peak rate in a precision: a product's innermost loop, with its operands in the nearest cache."""

import functools
import time
from types import ModuleType

from rnnlm.backend.cpu.arguments import Matrix, Work, at, part
from rnnlm.backend.cpu.backend import NUMBER_FORMATS, CpuBackend
from rnnlm.backend.cpu.fetching import Cursor
from rnnlm.backend.cpu.machine import PANEL
from rnnlm.backend.cpu.tiles import Tile, multiply_tile

ROUNDS, WORDS = 4000, 128


def _repeat_a_tile(thread: int, threads: int, memory: Matrix, number_format: ModuleType) -> None:
    first_row = thread * (memory.rows // threads)
    c = part(memory, first_row, first_row + number_format.TILE_ROWS, 0, PANEL)
    b = at(memory, first_row + 8, 0)
    for _ in range(ROUNDS):
        multiply_tile(Tile(c, b, 4 * WORDS, b, WORDS, False, b, 0), Cursor(b, b, b, b, 0), number_format)


@functools.cache
def peak_flops(precision: str = "float32") -> float:
    backend, seconds = CpuBackend(precision), []
    number_format = NUMBER_FORMATS[backend.step_precision]
    with backend.record() as program:
        memory = backend.zeros(backend.threads * 2 * WORDS, PANEL)
        backend.launch(
            "peak", Work.of(_repeat_a_tile, backend.threads, memory=memory, number_format=number_format)
        )
    for _ in range(50):
        started = time.perf_counter()
        program.run()
        seconds.append(time.perf_counter() - started)
    products = ROUNDS * WORDS * number_format.PER_WORD * number_format.TILE_ROWS * PANEL
    return 2 * products * backend.threads / min(seconds)
