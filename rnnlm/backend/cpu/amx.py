"""Intel's AMX instructions, for compiled code. Each of eight tile registers holds 16 rows of 16 words.

Four of them hold sums, as a square of 32 rows by half a panel, or as a band of 16 rows by a whole panel.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from rnnlm.backend.cpu.linking import LONG
from rnnlm.backend.cpu.simd import ADDRESS, COUNT, LINE, call, pointer, primitive

SIDE = 16
PANEL_PITCH = 4 * LINE  # from one word of B to the next, and from one row of stored sums to the next
SUMS_BYTES = 2 * SIDE * PANEL_PITCH
_BYTE = ir.IntType(8)
# The palette, the bytes in each register's rows, and its number of rows.
_CONFIGURATION = [1] + [0] * 15 + [LINE, 0] * 8 + [0] * 16 + [SIDE] * 8 + [0] * 8


def emit_instruction(builder: Any, name: str, *operands: Any) -> None:
    call(builder, f"llvm.x86.{name}", ir.VoidType(), *operands)


def _emit(builder: Any, name: str, *registers: int) -> None:
    emit_instruction(builder, name, *map(_BYTE, registers))


def _move(builder: Any, name: str, register: int, address: Any, offset: Any, pitch: Any) -> None:
    emit_instruction(
        builder, name, _BYTE(register), pointer(builder, builder.add(address, offset), _BYTE), pitch
    )


def _leave_gap(builder: Any) -> None:
    builder.asm(ir.FunctionType(ir.VoidType(), []), "nop\n" * 8, "", [], side_effect=True)


def _clear(builder: Any, registers: Sequence[int]) -> None:
    for register in registers:
        _emit(builder, "tilezero", register)


def _load_a(builder: Any, register: int, a: Any, pitch: Any, down: int, deep: int) -> None:
    offset = builder.add(builder.mul(pitch, LONG(SIDE * down)), LONG(LINE * deep))
    _move(builder, "tileloaddt164", register, a, offset, pitch)
    _leave_gap(builder)


def _load_b(builder: Any, register: int, b: Any, across: int, deep: int) -> None:
    _move(
        builder,
        "tileloaddt164",
        register,
        b,
        LONG(LINE * across + SIDE * PANEL_PITCH * deep),
        LONG(PANEL_PITCH),
    )
    _leave_gap(builder)


@primitive(types.void)
def configure(builder: Any) -> None:
    configuration = ir.VectorType(_BYTE, LINE)(_CONFIGURATION)
    emit_instruction(builder, "ldtilecfg", cgutils.alloca_once_value(builder, configuration))


@primitive(types.void)
def release(builder: Any) -> None:
    _emit(builder, "tilerelease")


@primitive(types.void)
def clear_sums(builder: Any) -> None:
    _clear(builder, range(4))


@primitive(ADDRESS)
def room_for_sums(builder: Any) -> Any:
    """On the stack, for 32 rows of a panel."""
    with builder.goto_entry_block():  # Numba's own way would clear it, which takes LLVM a minute to compile
        room = builder.alloca(ir.ArrayType(_BYTE, SUMS_BYTES))
    room.align = LINE
    return builder.ptrtoint(room, LONG)


def _sum_storer(across: int) -> Any:
    def emit(builder: Any, target: Any) -> None:
        for register in range(4):
            offset = register // across * SIDE * PANEL_PITCH + register % across * LINE
            _move(builder, "tilestored64", register, target, LONG(offset), LONG(PANEL_PITCH))

    return primitive(types.void, ADDRESS)(emit)


store_square, store_band = _sum_storer(2), _sum_storer(4)


def multipliers(instruction: str, pairs: Sequence[tuple[int, int]] = ((0, 0),)) -> tuple[Any, Any]:
    """Functions of (A, its pitch, B) that add products to a square, and to a band.

    Each pair names the 16 words of A and the 16 of B that make a product, counted in sixteens.
    The gaps, and clearing registers before they are loaded, change no result. They nearly double the speed
    while the core's other hardware thread is busy, and cost nothing while it is idle.
    """

    @primitive(types.void, ADDRESS, COUNT, ADDRESS)
    def add_to_square(builder: Any, a: Any, pitch: Any, b: Any) -> None:
        for before, (of_a, of_b) in itertools.pairwise([(-1, -1), *pairs]):
            new_a, new_b = of_a != before[0], of_b != before[1]
            _clear(builder, [4, 5] * new_a + [6, 7] * new_b)
            for down, across in itertools.product(range(2), repeat=2):
                if new_a and across == 0:
                    _load_a(builder, 4 + down, a, pitch, down, of_a)
                if new_b and down == 0:
                    _load_b(builder, 6 + across, b, across, of_b)
                _emit(builder, instruction, 2 * down + across, 4 + down, 6 + across)
                _leave_gap(builder)

    @primitive(types.void, ADDRESS, COUNT, ADDRESS)
    def add_to_band(builder: Any, a: Any, pitch: Any, b: Any) -> None:
        for of_a, of_b in pairs:
            _clear(builder, range(4, 8))
            _load_a(builder, 4, a, pitch, 0, of_a)
            for across in range(4):
                _load_b(builder, 5 + across % 3, b, across, of_b)
                _emit(builder, instruction, across, 4, 5 + across % 3)
                _leave_gap(builder)

    return add_to_square, add_to_band
