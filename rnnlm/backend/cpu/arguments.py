"""How a kernel gets its arguments: five int64s for each."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rnnlm.backend.cpu.compiling import KernelFunction, compiled, helper
from rnnlm.backend.cpu.simd import LINE, read_int64, write_int64
from rnnlm.backend.program import Array


def aligned_zeros(elements: int, dtype: Any) -> np.ndarray:
    """They start at a cache line."""
    size = elements * np.dtype(dtype).itemsize
    memory = np.zeros(size + LINE, np.uint8)
    return memory[-memory.ctypes.data % LINE :][:size].view(dtype)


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
def set_matrix(arguments: int, index: int, m: Matrix) -> None:
    for field in range(5):
        write_int64(arguments + 40 * index + 8 * field, m[field])


@helper
def number(arguments: int, index: int) -> int:
    return read_int64(arguments + 40 * index)


@helper
def at(m: Matrix, row: int, column: int) -> int:
    return m.address + row * m.row_stride + column * m.column_stride


@helper
def part(m: Matrix, row: int, end_row: int, column: int, end_column: int) -> Matrix:
    """m[row:end_row, column:end_column]"""
    rows, columns = min(end_row, m.rows) - row, min(end_column, m.columns) - column
    return Matrix(at(m, row, column), rows, columns, m.row_stride, m.column_stride)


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
    fields: np.ndarray
    threads: int
    alive: tuple[Any, ...]

    @classmethod
    def of(cls, kernel: KernelFunction, threads: int, *arguments: Array | int | None) -> "Work":
        """An argument of None has the address 0."""
        fields = np.zeros((len(arguments), 5), np.int64)
        for row, x in zip(fields, arguments, strict=True):
            if isinstance(x, np.ndarray):
                row[:] = (
                    x.ctypes.data,
                    *x.shape,
                    x.strides[0] * (x.shape[0] > 1),
                    x.strides[1] * (x.shape[1] > 1),
                )
            else:
                row[0] = x or 0
        return cls(compiled(kernel).address, fields, threads, arguments)
