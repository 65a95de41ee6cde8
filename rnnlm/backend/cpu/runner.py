"""Runs a program's kernels on several threads, with no Python between them.

A time step takes microseconds, too little to wake a thread pool for, so threads spin between kernels. Each
does its own part of a kernel, which keeps its data in its cache, and then any part that is still unclaimed,
so a thread that has lost its core to another job holds nobody up.
"""

import ctypes
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable

import numpy as np

from rnnlm.backend.cpu import system
from rnnlm.backend.cpu.arguments import Kernel, Matrix, aligned_zeros, at, compiled
from rnnlm.backend.cpu.compiling import helper
from rnnlm.backend.cpu.simd import LINE, read_int64, write_int64
from rnnlm.backend.program import Program, Timings

MONOTONIC = time.CLOCK_MONOTONIC
FLUSHING_DENORMALS = 0x9FC0
SPINS_BEFORE_HELPING = 200
SPINS_BEFORE_RESTING = 20_000
ROW_BYTES = LINE
# A program's table has a header row, then a row for each kernel.
LENGTH, CLOCK = 0, 1
CODE, ARGUMENTS, PARTS, CLAIMED, FINISHED, NANOSECONDS = range(6)
MOST_PARTS = 63  # CLAIMED has a bit for each
# The crew's table has a row for each thread. A STATE above these is the address of a program to join.
STATE, BELL_IN, BELL_OUT, BYTE = range(4)
IDLE, ASLEEP, BUSY, DISMISSED = range(4)


@helper
def _nanoseconds(table: int) -> int:
    system.clock_gettime(MONOTONIC, table + 8 * CLOCK)
    return read_int64(table + 8 * CLOCK) * 1_000_000_000 + read_int64(table + 8 * CLOCK + 8)


@helper
def _spin(spins: int) -> int:
    system.pause()
    if spins > SPINS_BEFORE_RESTING:
        system.sched_yield()  # the thread that we wait for may need this core
    return spins + 1


@helper
def _offer_to_do(row: int, part: int, parts: int) -> None:
    if not system.fetch_or(row + 8 * CLAIMED, 1 << part) & 1 << part:
        system.call_code(read_int64(row + 8 * CODE), (part, parts, read_int64(row + 8 * ARGUMENTS)))
        system.fetch_add(row + 8 * FINISHED, 1)


@helper
def _walk(table: int, thread: int) -> None:
    mode = system.swap_float_mode(FLUSHING_DENORMALS)
    clock = _nanoseconds(table) if thread == 0 else 0
    for index in range(read_int64(table + 8 * LENGTH)):
        row = table + ROW_BYTES * (1 + index)
        parts = read_int64(row + 8 * PARTS)
        if thread < parts:
            _offer_to_do(row, thread, parts)
        spins = 0
        while system.watch(row + 8 * FINISHED) < parts:
            if spins == SPINS_BEFORE_HELPING:
                for part in range(parts):
                    _offer_to_do(row, part, parts)
            spins = _spin(spins)
        if thread == 0:
            now = _nanoseconds(table)
            write_int64(row + 8 * NANOSECONDS, read_int64(row + 8 * NANOSECONDS) + now - clock)
            clock = now
    system.swap_float_mode(mode)


def chain(thread: int, threads: int, kernels: Matrix) -> None:
    """Kernels whose parts each read only what the same part wrote, and so need no barriers between them."""
    for row in range(kernels.rows):
        code, own_arguments = read_int64(at(kernels, row, CODE)), read_int64(at(kernels, row, ARGUMENTS))
        system.call_code(code, (thread, threads, own_arguments))


def _lead(_: int, threads: int, crew: int, table: int) -> None:
    """Run a program, or pass on DISMISSED. A helper that has not joined by the end is not waited for."""
    for thread in range(1, threads):
        seat = crew + ROW_BYTES * thread
        if system.exchange(seat + 8 * STATE, table) == ASLEEP:
            system.write(read_int64(seat + 8 * BELL_OUT), seat + 8 * BYTE, 1)
    if table == DISMISSED:
        return
    _walk(table, 0)
    for thread in range(1, threads):
        spins = 0
        while system.compare_exchange(crew + ROW_BYTES * thread + 8 * STATE, table, IDLE) == BUSY:
            spins = _spin(spins)
    for index in range(read_int64(table + 8 * LENGTH)):
        write_int64(table + ROW_BYTES * (1 + index) + 8 * CLAIMED, 0)
        write_int64(table + ROW_BYTES * (1 + index) + 8 * FINISHED, 0)


def _follow(thread: int, _: int, crew: int) -> None:
    """A helper's whole life. It lingers after a program, since the next often follows at once."""
    seat, spins = crew + ROW_BYTES * thread, 0
    while True:
        state = system.watch(seat + 8 * STATE)
        if state == DISMISSED:
            return
        if state > DISMISSED and system.compare_exchange(seat + 8 * STATE, state, BUSY) == state:
            _walk(state, thread)
            system.compare_exchange(seat + 8 * STATE, BUSY, IDLE)
            spins = 0
        elif spins < SPINS_BEFORE_RESTING:
            spins = _spin(spins)
            if spins % SPINS_BEFORE_HELPING == 0:
                system.sched_yield()  # the next program may be another back end's
        elif system.compare_exchange(seat + 8 * STATE, IDLE, ASLEEP) <= ASLEEP:
            system.read(read_int64(seat + 8 * BELL_IN), seat + 8 * BYTE, 1)
            spins = 0


def _new_table(rows: int) -> np.ndarray:
    """Zeros, with each row in a cache line of its own."""
    return aligned_zeros(rows * ROW_BYTES // 8, np.int64).reshape(rows, -1)


@functools.cache
def _without_gil(kernel: Kernel) -> Callable[[int, int, int], None]:
    return ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)(compiled(kernel))


class _Helpers:
    """Threads beside the caller's, which serve one program at a time."""

    def __init__(self) -> None:
        self.process, self.lock = os.getpid(), threading.Lock()
        self._seats = _new_table(MOST_PARTS)
        self._arguments = np.array([self._seats.ctypes.data, 0], np.int64)  # the seats, and a program's table
        self._address = self._arguments.ctypes.data
        self._threads: list[threading.Thread] = []

    def run(self, table: int, threads: int) -> None:
        while (number := len(self._threads) + 1) < threads:
            self._seats[number, [BELL_IN, BELL_OUT]] = os.pipe()
            thread = threading.Thread(
                target=_without_gil(_follow), args=(number, 0, self._address), daemon=True
            )
            thread.start()
            self._threads.append(thread)
        self._arguments[1] = table
        _without_gil(_lead)(0, threads, self._address)

    def dismiss(self) -> None:
        if self._threads and self.process == os.getpid():
            with self.lock:
                self.run(DISMISSED, len(self._threads) + 1)
            for number, thread in enumerate(self._threads, 1):
                thread.join()
                for descriptor in self._seats[number, [BELL_IN, BELL_OUT]]:
                    os.close(descriptor)
            self._threads.clear()


class Crew:
    """A back end's threads. They start when first needed, and end with it."""

    def __init__(self) -> None:
        self._hire()

    def _hire(self) -> None:
        self._helpers = _Helpers()
        weakref.finalize(self, self._helpers.dismiss)

    def run(self, table: int, threads: int) -> None:
        if self._helpers.process != os.getpid():  # threads do not survive a fork
            self._hire()
        with self._helpers.lock:
            self._helpers.run(table, threads)


class CompiledProgram(Program):
    def __init__(self, crew: Crew) -> None:
        super().__init__()
        self._crew = crew
        # By options: the table, its address, and the threads that it can use.
        self._tables: dict[tuple[str, ...], tuple[np.ndarray, int, int]] = {}

    def run(self, *options: str) -> None:
        if options not in self._tables:
            works = [launch.work for launch in self.chosen(options)]
            table = _new_table(1 + len(works))
            table[0, LENGTH] = len(works)
            for row, work in zip(table[1:], works, strict=True):
                row[[CODE, ARGUMENTS, PARTS]] = work.code, work.fields.ctypes.data, work.threads
            self._tables[options] = table, table.ctypes.data, max((work.threads for work in works), default=1)
        self._crew.run(*self._tables[options][1:])

    def seconds(self) -> Timings:
        spent = super().seconds()
        for options, (table, _, _) in self._tables.items():
            for launch, nanoseconds in zip(
                self.chosen(options), table[1:, NANOSECONDS].tolist(), strict=True
            ):
                spent[launch.section, launch.name] += nanoseconds / 1e9
        return spent
