"""Atomics and system calls, for compiled code."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from rnnlm.backend.cpu.machine import X86
from rnnlm.backend.cpu.simd import ADDRESS, INT, call, pointer, primitive

LONG = ir.IntType(64)

sched_yield = types.ExternalFunction("sched_yield", types.int32())
clock_gettime = types.ExternalFunction("clock_gettime", types.int32(types.int32, ADDRESS))
read = types.ExternalFunction("read", types.int64(types.int32, ADDRESS, types.int64))
write = types.ExternalFunction("write", types.int64(types.int32, ADDRESS, types.int64))


@intrinsic
def call_kernel(typing: Any, code: Any, arguments: Any, thread: Any, threads: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.call(pointer(builder, values[0], ir.FunctionType(ir.VoidType(), [LONG] * 3)), values[1:])

    return types.void(*[types.int64] * 4), lower


def _atomic(operation: str) -> Any:
    return primitive(types.int64, ADDRESS, types.int64)(
        lambda builder, address, x: builder.atomic_rmw(
            operation, pointer(builder, address, LONG), x, "acq_rel"
        )
    )


fetch_add, fetch_or, exchange = _atomic("add"), _atomic("or"), _atomic("xchg")


@primitive(types.int64, ADDRESS, types.int64, types.int64)
def compare_exchange(builder: Any, address: Any, expected: Any, new: Any) -> Any:
    """Returns what was there."""
    result = builder.cmpxchg(pointer(builder, address, LONG), expected, new, "acq_rel", "acquire")
    return builder.extract_value(result, 0)


@primitive(types.int64, ADDRESS)
def watch(builder: Any, address: Any) -> Any:
    return builder.load_atomic(pointer(builder, address, LONG), "acquire", 8, typ=LONG)


@primitive(types.void)
def pause(builder: Any) -> None:
    if X86:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@primitive(types.int32, types.int32)
def swap_float_mode(builder: Any, mode: Any) -> Any:
    if not X86:
        return mode
    slot = cgutils.alloca_once(builder, INT)
    call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), slot)
    previous = builder.load(slot)
    builder.store(mode, slot)
    call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), slot)
    return previous
