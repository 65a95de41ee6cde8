"""Atomics and system calls, for compiled code."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from rnnlm.backend.cpu.linking import LONG
from rnnlm.backend.cpu.machine import X86
from rnnlm.backend.cpu.simd import ADDRESS, INT, call, pointer, primitive

sched_yield = types.ExternalFunction("sched_yield", types.int32())
clock_gettime = types.ExternalFunction("clock_gettime", types.int32(types.int32, ADDRESS))
read = types.ExternalFunction("read", types.int64(types.int32, ADDRESS, types.int64))
write = types.ExternalFunction("write", types.int64(types.int32, ADDRESS, types.int64))


def _call(builder: Any, code: Any, *values: Any) -> None:
    builder.call(pointer(builder, code, ir.FunctionType(ir.VoidType(), [LONG] * len(values))), values)


@primitive(types.void, ADDRESS, None)
def call_code(builder: Any, code: Any, arguments: Any) -> None:
    """Call a C function with a tuple of int64s."""
    _call(builder, code, *cgutils.unpack_tuple(builder, arguments))


@primitive(types.void, ADDRESS, types.int64, types.int64, None)
def call_kernel(builder: Any, code: Any, thread: Any, threads: Any, arguments: Any) -> None:
    """Call a compiled kernel with a tuple of its other arguments, which are Matrices and int64s."""
    _call(
        builder, code, thread, threads, builder.ptrtoint(cgutils.alloca_once_value(builder, arguments), LONG)
    )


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
