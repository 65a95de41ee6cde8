"""What a kernel is, and how it gets its arguments.

A kernel is a function `kernel(thread, threads, ...)` that does one thread's part of the work. Each further
parameter is annotated: a Matrix or an int, given for each launch, or a ModuleType, fixed when it is compiled.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target

from rnnlm.arithmetic import ceil_div
from rnnlm.backend.cpu.compiling import Library, emit_call, helper
from rnnlm.backend.cpu.linking import LONG, Emitter, code_address
from rnnlm.backend.cpu.simd import LINE, pointer

Kernel = Callable[..., None]


def aligned_zeros(elements: int, dtype: Any) -> np.ndarray:
    """They start at a cache line."""
    size = elements * np.dtype(dtype).itemsize
    memory = np.zeros(size + LINE, np.uint8)
    return memory[-memory.ctypes.data % LINE :][:size].view(dtype)


class Matrix(NamedTuple):
    """A kernel's view of an array. Strides are in bytes, and 0 along an axis of length 1."""

    address: int  # 0 for an array that is left out
    rows: int
    columns: int
    row_stride: int
    column_stride: int


def address_of(x: np.ndarray) -> int:
    return x.ctypes.data


def matrix_of(x: np.ndarray | None) -> Matrix:
    if x is None:
        return Matrix(0, 0, 0, 0, 0)
    rows, columns = x.shape
    return Matrix(address_of(x), rows, columns, x.strides[0] * (rows > 1), x.strides[1] * (columns > 1))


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
    pieces = ceil_div(count, multiple)
    first, end = pieces * thread // threads, pieces * (thread + 1) // threads
    return min(count, first * multiple), min(count, end * multiple)


@functools.cache
def _parameters(kernel: Kernel) -> dict[str, type]:
    return {name: given.annotation for name, given in list(inspect.signature(kernel).parameters.items())[2:]}


def entry_point(kernel: Kernel, module: ModuleType | None = None) -> Emitter:
    """A function of (thread, threads, the address of the other arguments, as int64s in order)."""

    def emit(library: Library, builder: ir.IRBuilder, thread: Any, threads: Any, address: Any) -> None:
        context, kinds, values = cpu_target.target_context, [types.int64] * 2, [thread, threads]
        for annotation in _parameters(kernel).values():
            if annotation is ModuleType:
                kinds.append(types.Module(module))
                values.append(context.get_dummy_value())
                continue
            count = len(Matrix._fields) if annotation is Matrix else 1
            kinds.append(types.NamedUniTuple(types.int64, count, Matrix) if count > 1 else types.int64)
            values.append(builder.load(pointer(builder, address, context.get_value_type(kinds[-1]))))
            address = builder.add(address, LONG(8 * count))
        emit_call(library, builder, kernel, kinds, values)

    return emit


@functools.cache
def compiled(kernel: Kernel, module: ModuleType | None = None) -> int:
    """The address of the kernel's entry point."""
    description = f"{kernel.__module__}.{kernel.__name__} {module and module.__name__}"
    return code_address(description, 3, entry_point(kernel, module))


@dataclass(frozen=True)
class Work:
    """A kernel with its arguments."""

    code: int
    fields: np.ndarray
    threads: int
    alive: object  # what the fields point into

    @classmethod
    def of(cls, kernel: Kernel, threads: int, alive: object = None, **arguments: Any) -> "Work":
        assert arguments.keys() == _parameters(kernel).keys()
        module, fields = None, list[int]()
        for name, annotation in _parameters(kernel).items():
            if annotation is ModuleType:
                module = arguments[name]
            else:
                fields += matrix_of(arguments[name]) if annotation is Matrix else [arguments[name]]
        return cls(compiled(kernel, module), np.array(fields, np.int64), threads, (arguments, alive))
