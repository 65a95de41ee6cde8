"""Runs a program's kernels on several threads, with no Python between them.

A time step takes microseconds, too little to wake a thread pool for, so threads spin between kernels. Each
does its own part of a kernel, which keeps its data in its cache, and then any part that is still unclaimed,
so a thread that has lost its core to another job holds nobody up.
"""

import os
import queue
import threading
import time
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
from rnnlm.backend.program import Array, Program, Timings

LONG = ir.IntType(64)
MONOTONIC = time.CLOCK_MONOTONIC
FLUSH_DENORMALS = 0x8040
SPINS_BEFORE_HELPING = 200
SPINS_BEFORE_YIELDING = 20_000
# A table has a header row, then a row for each kernel. A row is a cache line, and these are its columns.
ROW_BYTES = 64
LENGTH, CLOCK = 0, 1
CODE, ARGUMENTS, PARTS, CLAIMED, FINISHED, NANOSECONDS = range(6)
MOST_PARTS = 63  # CLAIMED has a bit for each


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


def _atomic(operation: str) -> Any:
    return primitive(types.int64, ADDRESS, types.int64)(
        lambda builder, address, x: builder.atomic_rmw(
            operation, pointer(builder, address, LONG), x, "acq_rel"
        )
    )


_fetch_add, _fetch_or = _atomic("add"), _atomic("or")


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


@helper
def _offer_to_do(row: int, part: int, parts: int) -> None:
    if not _fetch_or(row + 8 * CLAIMED, 1 << part) & 1 << part:
        _call_kernel(read_int64(row + 8 * CODE), read_int64(row + 8 * ARGUMENTS), part, parts)
        _fetch_add(row + 8 * FINISHED, 1)


def _run_table(table: int, thread: int, threads: int) -> None:
    mode = _swap_float_mode(0x1F80 | FLUSH_DENORMALS)
    clock = _nanoseconds(table) if thread == 0 else 0
    for index in range(read_int64(table + 8 * LENGTH)):
        row = table + ROW_BYTES * (1 + index)
        parts = read_int64(row + 8 * PARTS)
        if thread < parts:
            _offer_to_do(row, thread, parts)
        spins = 0
        while _watch(row + 8 * FINISHED) < parts:
            if spins == SPINS_BEFORE_HELPING:
                for part in range(parts):
                    _offer_to_do(row, part, parts)
            elif spins > SPINS_BEFORE_YIELDING:
                _sched_yield()  # the thread that we wait for may need this core
            spins += 1
            _pause()
        if thread == 0:
            now = _nanoseconds(table)
            write_int64(row + 8 * NANOSECONDS, now - clock)
            clock = now
    _swap_float_mode(mode)


class _Crew:
    """The process's helper threads, which sleep between programs."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inboxes: list[queue.SimpleQueue[tuple[np.ndarray, int]]] = []

    def run(self, table: np.ndarray, threads: int) -> None:
        """A helper that comes too late finds every part claimed, so nobody waits for it."""
        run_table, address = callable_without_gil(_run_table), table.ctypes.data
        with self._lock:
            while len(self._inboxes) + 1 < threads:
                self._inboxes.append(queue.SimpleQueue())
                job = self._inboxes[-1], len(self._inboxes), run_table
                threading.Thread(target=self._serve, args=job, daemon=True).start()
            try:
                for inbox in self._inboxes[: threads - 1]:
                    inbox.put((table, address))
            finally:
                # Even after Ctrl-C: the program must not outlive its buffers.
                run_table(address, 0, threads)

    @staticmethod
    def _serve(
        inbox: "queue.SimpleQueue[tuple[np.ndarray, int]]", thread: int, run_table: KernelFunction
    ) -> None:
        while True:
            _table, address = inbox.get()
            run_table(address, thread, 0)


_crew = _Crew()
os.register_at_fork(after_in_child=_crew.__init__)  # type: ignore[misc]


class CompiledProgram(Program):
    def __init__(self) -> None:
        super().__init__()
        # By options: the table, the threads that it can use, and each kernel's nanoseconds so far.
        self._tables: dict[tuple[str, ...], tuple[np.ndarray, int, np.ndarray]] = {}

    def run(self, *options: str) -> None:
        if options not in self._tables:
            works = [launch.work for launch in self.chosen(options)]
            table = np.zeros((1 + len(works), ROW_BYTES // 8), np.int64)
            table[0, LENGTH] = len(works)
            for row, work in zip(table[1:], works, strict=True):
                row[[CODE, ARGUMENTS, PARTS]] = work.code, work.words.ctypes.data, work.threads
            threads = max((work.threads for work in works), default=1)
            self._tables[options] = table, threads, np.zeros(len(works), np.int64)
        blank, threads, nanoseconds = self._tables[options]
        table = blank.copy()
        _crew.run(table, threads)
        nanoseconds += table[1:, NANOSECONDS]

    def seconds(self) -> Timings:
        spent = super().seconds()
        for options, (_, _, totals) in self._tables.items():
            for launch, nanoseconds in zip(self.chosen(options), totals.tolist(), strict=True):
                spent[launch.section, launch.name] += nanoseconds / 1e9
        return spent
