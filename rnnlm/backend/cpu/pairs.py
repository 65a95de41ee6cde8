"""Arithmetic on vectors of 32-bit words that each hold a pair of bfloat16s or of int16s.

Numba knows these vectors, and their int32 sums, as floats.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from rnnlm.backend.cpu.compiling import helper
from rnnlm.backend.cpu.machine import FAST_INT16, NATIVE_BFLOAT16, WIDTH
from rnnlm.backend.cpu.simd import (
    INT,
    ROUNDER,
    WHOLES,
    Vec,
    as_real,
    as_whole,
    call,
    primitive,
    real,
    shuffle,
    whole,
)

SHORT = ir.IntType(16)


class _BFloat(ir.Type):
    """llvmlite does not know this LLVM type."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


def _by_register(arity: int) -> Callable[[Callable[..., Any]], Any]:
    """A primitive over vectors of any width, from what it does to one register of each."""

    def define(emit: Callable[..., Any]) -> Any:
        def emit_each(builder: Any, *vectors: Any) -> Any:
            parts = [
                emit(builder, *(shuffle(builder, x, x, range(start, start + WIDTH)) for x in vectors))
                for start in range(0, vectors[0].type.count, WIDTH)
            ]
            while len(parts) > 1:
                halves = zip(parts[::2], parts[1::2], strict=True)
                parts = [shuffle(builder, x, y, range(2 * x.type.count)) for x, y in halves]
            return builder.bitcast(parts[0], vectors[0].type)

        return primitive(None, *[None] * arity)(emit_each)

    return define


def _halves(builder: Any, element: ir.Type, *registers: Any) -> list[Any]:
    return [builder.bitcast(x, ir.VectorType(element, 2 * WIDTH)) for x in registers]


@_by_register(3)
def add_bfloat16_products(builder: Any, sums: Any, *factors: Any) -> Any:
    if NATIVE_BFLOAT16:
        pairs = _halves(builder, _BFloat(), *factors)
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, *pairs)
    words = [builder.bitcast(x, WHOLES.llvm) for x in factors]
    for operation, constant in ((builder.and_, -65536), (builder.shl, 16)):
        halves = [builder.bitcast(operation(x, WHOLES.llvm([constant] * WIDTH)), sums.type) for x in words]
        sums = builder.fadd(sums, builder.fmul(*halves, flags=["contract"]), flags=["contract"])
    return sums


@_by_register(3)
def add_int16_products(builder: Any, sums: Any, *factors: Any) -> Any:
    sums, pairs = builder.bitcast(sums, WHOLES.llvm), _halves(builder, SHORT, *factors)
    if FAST_INT16 and WIDTH == 8:
        return builder.add(sums, call(builder, "llvm.x86.avx2.pmadd.wd", sums.type, *pairs))
    products = builder.mul(*(builder.sext(x, ir.VectorType(INT, 2 * WIDTH)) for x in pairs))
    low, high = (shuffle(builder, products, products, range(half, 2 * WIDTH, 2)) for half in (0, 1))
    return builder.add(sums, builder.add(low, high))


@_by_register(2)
def add_int16s(builder: Any, *terms: Any) -> Any:
    return builder.add(*_halves(builder, SHORT, *terms))


@_by_register(3)
def difference_as_float(builder: Any, *terms: Any) -> Any:
    """The first int32 less the other two, as a float."""
    whole, first, second = (builder.bitcast(x, WHOLES.llvm) for x in terms)
    return builder.sitofp(builder.sub(builder.sub(whole, first), second), terms[0].type)


@helper
def bfloat16_pair(low: Vec, high: Vec) -> Vec:
    """Round both to nearest, with ties to even, and join them."""
    a, b = as_whole(low), as_whole(high)
    a = a + whole(0x7FFF) + ((a >> whole(16)) & whole(1))
    b = b + whole(0x7FFF) + ((b >> whole(16)) & whole(1))
    return as_real((a >> whole(16)) ^ (b & whole(0xFFFF0000)))


@helper
def int16_pair(low: Vec, high: Vec, gain: Vec) -> Vec:
    """Round both, times the gain, to whole numbers, and join them."""
    a, b = as_whole(low * gain + real(ROUNDER)), as_whole(high * gain + real(ROUNDER))
    return as_real((a & whole(0xFFFF)) ^ (b << whole(16)))
