"""Runs a program's kernels on every thread, with a spinning barrier between them and no Python.

A time step takes microseconds, too little for a thread pool to be woken for each.
"""

import os
import queue
import threading
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rnnlm.backend.cpu.compiling import KernelFunction, callable_without_gil, compiled, helper
from rnnlm.backend.cpu.machine import X86
from rnnlm.backend.cpu.simd import ADDRESS, INT, call, pointer, primitive, read_int64, write_int64
from rnnlm.backend.program import Array, Program

LONG = ir.IntType(64)
MONOTONIC = time.CLOCK_MONOTONIC
FLUSH_DENORMALS = 0x8040
SPINS_BEFORE_YIELDING = 2000
# A table has a header, then a row for each kernel. These are their columns.
ROW_BYTES = 64
LENGTH, ABANDONED, ARRIVALS, CLOCK = 0, 1, 8, 16
HEADER_ROWS = 3
CODE, ARGUMENTS, THREADS, NANOSECONDS = range(4)


class Matrix(NamedTuple):
    """A kernel's view of an argument. Strides are in bytes, and 0 along an axis of length 1."""

    address: int
    rows: int
    columns: int
    row_stride: int
    column_stride: int


@helper
def matrix(arguments: int, index: int) -> Matrix:
    at = arguments + 40 * index
    return Matrix(
        read_int64(at), read_int64(at + 8), read_int64(at + 16), read_int64(at + 24), read_int64(at + 32)
    )


@helper
def number(arguments: int, index: int) -> int:
    return read_int64(arguments + 40 * index)


@helper
def at(m: Matrix, row: int, column: int) -> int:
    return m.address + row * m.row_stride + column * m.column_stride


@helper
def share(count: int, multiple: int, thread: int, threads: int) -> tuple[int, int]:
    """A thread's part of range(count), cut at multiples."""
    pieces = (count + multiple - 1) // multiple
    return min(count, pieces * thread // threads * multiple), min(
        count, pieces * (thread + 1) // threads * multiple
    )


@dataclass(frozen=True)
class Work:
    code: int
    words: np.ndarray
    threads: int
    alive: tuple[Any, ...]

    @classmethod
    def of(cls, kernel: KernelFunction, threads: int, *arguments: Array | int | None) -> "Work":
        """An argument of None has the address 0."""
        words = np.zeros((len(arguments), 5), np.int64)
        for row, x in zip(words, arguments, strict=True):
            if isinstance(x, np.ndarray):
                row[:] = (
                    x.ctypes.data,
                    *x.shape,
                    x.strides[0] * (x.shape[0] > 1),
                    x.strides[1] * (x.shape[1] > 1),
                )
            else:
                row[0] = x or 0
        return cls(compiled(kernel).address, words, threads, arguments)


@intrinsic
def _call_kernel(typing: Any, code: Any, arguments: Any, thread: Any, threads: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.call(pointer(builder, values[0], ir.FunctionType(ir.VoidType(), [LONG] * 3)), values[1:])

    return types.void(*[types.int64] * 4), lower


@primitive(types.int64, ADDRESS)
def _arrive(builder: Any, address: Any) -> Any:
    return builder.atomic_rmw("add", pointer(builder, address, LONG), LONG(1), "acq_rel")


@primitive(types.int64, ADDRESS)
def _watch(builder: Any, address: Any) -> Any:
    return builder.load_atomic(pointer(builder, address, LONG), "acquire", 8, typ=LONG)


@primitive(types.void)
def _pause(builder: Any) -> None:
    if X86:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@primitive(types.int32, types.int32)
def _swap_float_mode(builder: Any, mode: Any) -> Any:
    if not X86:
        return mode
    slot = cgutils.alloca_once(builder, INT)
    call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), slot)
    previous = builder.load(slot)
    builder.store(mode, slot)
    call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), slot)
    return previous


_sched_yield = types.ExternalFunction("sched_yield", types.int32())
_clock_gettime = types.ExternalFunction("clock_gettime", types.int32(types.int32, types.int64))


@helper
def _nanoseconds(table: int) -> int:
    _clock_gettime(MONOTONIC, table + 8 * CLOCK)
    return read_int64(table + 8 * CLOCK) * 1_000_000_000 + read_int64(table + 8 * CLOCK + 8)


def _run_table(table: int, thread: int, threads: int) -> None:
    mode = _swap_float_mode(0x1F80 | FLUSH_DENORMALS)
    length = read_int64(table + 8 * LENGTH)
    clock = _nanoseconds(table) if thread == 0 else 0
    goal = 0
    for index in range(length):
        row = table + ROW_BYTES * (HEADER_ROWS + index)
        wanted = read_int64(row + 8 * THREADS)
        if thread < wanted:
            _call_kernel(read_int64(row + 8 * CODE), read_int64(row + 8 * ARGUMENTS), thread, wanted)
        if wanted > 1 or (index + 1 < length and read_int64(row + ROW_BYTES + 8 * THREADS) > 1):
            goal += threads
            _arrive(table + 8 * ARRIVALS)
            spins = 0
            while _watch(table + 8 * ARRIVALS) < goal and not _watch(table + 8 * ABANDONED):
                spins += 1
                _pause()
                if spins > SPINS_BEFORE_YIELDING:
                    _sched_yield()  # the thread that we wait for may need this core
            if _watch(table + 8 * ABANDONED):
                break
        if thread == 0:
            now = _nanoseconds(table)
            write_int64(row + 8 * NANOSECONDS, read_int64(row + 8 * NANOSECONDS) + now - clock)
            clock = now
    _swap_float_mode(mode)


class _Crew:
    """Threads that sleep between programs. They are shared by the process, one program at a time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inboxes: list[queue.SimpleQueue[Any]] = []

    def run(self, table: np.ndarray, threads: int) -> None:
        run_table, address = callable_without_gil(_run_table), table.ctypes.data
        with self._lock:
            while len(self._inboxes) + 1 < threads:
                self._inboxes.append(queue.SimpleQueue())
                threading.Thread(target=self._serve, args=(self._inboxes[-1], run_table), daemon=True).start()
            table.flat[[ABANDONED, ARRIVALS]] = 0
            done: queue.SimpleQueue[None] = queue.SimpleQueue()
            started = 0
            try:
                for inbox in self._inboxes[: threads - 1]:
                    started += 1
                    inbox.put((address, started, threads, done))
                run_table(address, 0, threads)
            finally:
                # After a KeyboardInterrupt, the others would wait at the first barrier for ever.
                table.flat[ABANDONED] = 1
                for _ in range(started):
                    done.get()

    @staticmethod
    def _serve(inbox: "queue.SimpleQueue[Any]", run_table: KernelFunction) -> None:
        while True:
            *arguments, done = inbox.get()
            run_table(*arguments)
            done.put(None)


_crew = _Crew()
os.register_at_fork(after_in_child=_crew.__init__)  # type: ignore[misc]


class CompiledProgram(Program):
    def __init__(self) -> None:
        super().__init__()
        self._tables: dict[tuple[str, ...], tuple[np.ndarray, int]] = {}

    def run(self, *options: str) -> None:
        if options not in self._tables:
            works = [launch.work for launch in self.chosen(options)]
            table = np.zeros((HEADER_ROWS + len(works), ROW_BYTES // 8), np.int64)
            table.flat[LENGTH] = len(works)
            for row, work in zip(table[HEADER_ROWS:], works, strict=True):
                row[[CODE, ARGUMENTS, THREADS]] = work.code, work.words.ctypes.data, work.threads
            self._tables[options] = table, max((work.threads for work in works), default=1)
        _crew.run(*self._tables[options])

    def seconds(self) -> Counter[tuple[str, str]]:
        spent = super().seconds()
        for options, (table, _) in self._tables.items():
            for launch, nanoseconds in zip(
                self.chosen(options), table[HEADER_ROWS:, NANOSECONDS].tolist(), strict=True
            ):
                spent[launch.section, launch.name] += nanoseconds / 1e9
        return spent
