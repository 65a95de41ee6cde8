"""The cores' peak rate in a precision: a product's innermost loop, with its operands in the nearest cache."""

import functools
import time
from types import ModuleType

from rnnlm.backend.cpu.arguments import Matrix, Work, at, part
from rnnlm.backend.cpu.backend import NUMBER_FORMATS, CpuBackend
from rnnlm.backend.cpu.fetching import Cursor, Fetches
from rnnlm.backend.cpu.machine import PANEL
from rnnlm.backend.cpu.packing import as_panels, as_rows
from rnnlm.backend.cpu.products import multiply_block

ROUNDS, WORDS = 4000, 128


def _repeat_a_tile(thread: int, threads: int, memory: Matrix, number_format: ModuleType) -> None:
    first_row = thread * (memory.rows // threads)
    c = part(memory, first_row, first_row + number_format.TILE_ROWS, 0, PANEL)
    start = at(memory, first_row + 40, 0)
    a, b = as_rows(start, 4 * WORDS), as_panels(start, 0)
    nothing = Fetches(Cursor(0, 0, 0, 0, 0), part(memory, 0, 0, 0, 0), 0, 0, False)
    for _ in range(ROUNDS):
        multiply_block(c, a, b, WORDS, False, nothing, 0, number_format)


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
