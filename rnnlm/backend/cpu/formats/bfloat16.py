"""Operands rounded to bfloat16, two to a word, with float32 sums. Without AVX-512 BF16 it is emulated."""

from typing import Any

from llvmlite import ir

from rnnlm.backend.cpu import amx
from rnnlm.backend.cpu.compiling import helper
from rnnlm.backend.cpu.formats.float32 import finish, pack  # noqa: F401
from rnnlm.backend.cpu.machine import AMX, NATIVE_BFLOAT16, PANEL, WIDTH
from rnnlm.backend.cpu.simd import (
    REALS,
    SHORT,
    WHOLES,
    Vec,
    by_register,
    call,
    load_like,
    primitive,
    recast,
    shuffle,
    spread_like,
)

PER_WORD, HEADER_WORDS, FETCHES_AHEAD = 2, 0, True
STEP, TILE_ROWS = (amx.SIDE, 2 * amx.SIDE) if AMX else (1, 6)
TILE_DEPTH = amx.SIDE
add_to_square, add_to_band = amx.multipliers("tdpbf16ps")


class _BFloat(ir.Type):
    """llvmlite does not know this LLVM type."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


def _rounded(builder: Any, first: Any, second: Any) -> Any:
    """The floats of both vectors, one after the other, to nearest with ties to even."""
    shorts = ir.VectorType(SHORT, 2 * WIDTH)
    if NATIVE_BFLOAT16:
        result = ir.VectorType(_BFloat(), 2 * WIDTH)
        return builder.bitcast(
            call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", result, second, first), shorts
        )
    parts = []
    for floats in (first, second):
        bits = builder.bitcast(floats, WHOLES.llvm)
        odd = builder.and_(builder.lshr(bits, WHOLES.llvm([16] * WIDTH)), WHOLES.llvm([1] * WIDTH))
        parts.append(
            builder.bitcast(builder.add(builder.add(bits, odd), WHOLES.llvm([0x7FFF] * WIDTH)), shorts)
        )
    return shuffle(builder, parts[0], parts[1], range(1, 4 * WIDTH, 2))


@primitive(REALS, REALS, REALS)
def _one_after_the_other(builder: Any, first: Any, second: Any) -> Any:
    return builder.bitcast(_rounded(builder, first, second), REALS.llvm)


@primitive(REALS, REALS, REALS)
def _interleaved(builder: Any, first: Any, second: Any) -> Any:
    both, order = _rounded(builder, first, second), [i // 2 + i % 2 * WIDTH for i in range(2 * WIDTH)]
    return builder.bitcast(shuffle(builder, both, both, order), REALS.llvm)


@helper
def join_neighbours(numbers: Vec, gains: Vec, of_b: bool) -> Vec:
    return _one_after_the_other(numbers[0], numbers[1])


@helper
def join_rows(numbers: Vec, gains: Vec, of_b: bool) -> Vec:
    return _interleaved(numbers[0], numbers[1])


@by_register(3)
def _dot(builder: Any, sums: Any, *factors: Any) -> Any:
    if NATIVE_BFLOAT16:
        operands = recast(builder, _BFloat(), *factors)
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, *operands)
    words = [builder.bitcast(x, WHOLES.llvm) for x in factors]
    for operation, constant in ((builder.and_, -65536), (builder.shl, 16)):
        floats = [builder.bitcast(operation(x, WHOLES.llvm([constant] * WIDTH)), sums.type) for x in words]
        sums = builder.fadd(sums, builder.fmul(*floats, flags=["contract"]), flags=["contract"])
    return sums


@helper
def add_products(sums: Vec, a: int, b: int) -> Vec:
    return _dot(sums, load_like(b, PANEL, sums), spread_like(a, sums))
