"""The cores' peak rate of float32 multiply-adds, with every operand in a register."""

import functools
import time

from rnnlm.backend.cpu.arguments import Matrix, Work, at
from rnnlm.backend.cpu.backend import CpuBackend
from rnnlm.backend.cpu.machine import PANEL
from rnnlm.backend.cpu.simd import load_like, store, zero_panel

ROUNDS, CHAINS = 2_000_000, 6


def _multiply_and_add(thread: int, threads: int, memory: Matrix, rounds: int) -> None:
    place, zeros = at(memory, thread, 0), zero_panel()
    factor, a = load_like(place, PANEL, zeros), load_like(place + 4, PANEL, zeros)
    b, c = load_like(place + 8, PANEL, zeros), load_like(place + 12, PANEL, zeros)
    d, e = load_like(place + 16, PANEL, zeros), load_like(place + 20, PANEL, zeros)
    f = load_like(place + 24, PANEL, zeros)
    for _ in range(rounds):
        a, b, c = a * factor + factor, b * factor + factor, c * factor + factor
        d, e, f = d * factor + factor, e * factor + factor, f * factor + factor
    store(place, PANEL, a + b + c + d + e + f)


@functools.cache
def peak_flops() -> float:
    backend, seconds = CpuBackend("float32"), []
    with backend.record() as program:
        memory = backend.zeros(backend.threads, 2 * PANEL)
        backend.launch("peak", Work.of(_multiply_and_add, backend.threads, memory=memory, rounds=ROUNDS))
    for _ in range(100):
        started = time.perf_counter()
        program.run()
        seconds.append(time.perf_counter() - started)
    return 2 * ROUNDS * CHAINS * PANEL * backend.threads / min(seconds)
