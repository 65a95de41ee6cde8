"""Turns LLVM IR into machine code, which is cached on disk, and loads it."""

import functools
import gc
import hashlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite
import numba
from llvmlite import binding, ir
from numba.core.compiler_lock import global_compiler_lock

from rnnlm.backend import cache
from rnnlm.backend.cpu import machine
from rnnlm.backend.cpu.compiling import Library
from rnnlm.files import source_digest

LONG = ir.IntType(64)
# emit(library, builder, *the function's int64 parameters)
Emitter = Callable[..., None]

_addresses: dict[str, int] = {}


def code_address(description: str, parameters: int, emit: Emitter) -> int:
    """The address of a C function of int64s with no result. `description` must say all that `emit` does."""
    with global_compiler_lock:
        if description not in _addresses:
            key = repr((description, _build()))
            symbol = "rnnlm_" + hashlib.sha256(key.encode()).hexdigest()[:24]
            if (code := cache.recall("cpu", key)) is None:
                cache.announce_compiling("processor")
                with _without_collecting():
                    code = target_machine().emit_object(optimised_module(symbol, parameters, emit))
                cache.remember("cpu", key, code)
            _engine().add_object_file(binding.ObjectFileRef.from_data(code))
            _engine().finalize_object()
            _addresses[description] = _engine().get_function_address(symbol)
        return _addresses[description]


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Numba makes a great many objects and keeps them, so looking for garbage only takes time."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def optimised_module(symbol: str, parameters: int, emit: Emitter) -> Any:
    library = Library(symbol)
    source = library.create_ir_module(symbol)
    entry = ir.Function(source, ir.FunctionType(ir.VoidType(), [LONG] * parameters), symbol)
    builder = ir.IRBuilder(entry.append_basic_block())
    emit(library, builder, *entry.args)
    builder.ret_void()
    library.add_ir_module(source)

    module = library.linked()
    module.triple, module.data_layout = source.triple, source.data_layout
    for value in (*module.functions, *module.global_variables):
        if value.name != symbol and not value.is_declaration:
            value.linkage = "internal"
    # The kernels vectorise and unroll for themselves.
    options = binding.PipelineTuningOptions(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = binding.create_pass_builder(target_machine(), options)
    passes.getModulePassManager().run(module, passes)
    return module


def _new_target_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    return binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        cpu=machine.NAME,
        features=machine.FEATURE_LIST,
        reloc="static" if machine.X86 else "default",
        jit=True,
    )


target_machine = functools.cache(_new_target_machine)


@functools.cache
def _engine() -> Any:
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _new_target_machine())


@functools.cache
def _build() -> tuple[object, ...]:
    """All else that shapes the code. Jobs on unlike processors may share a cache."""
    target = binding.get_process_triple(), machine.NAME, machine.FEATURE_LIST, machine.WIDTH, machine.PANEL
    return (
        source_digest("backend/cpu"),
        target,
        machine.AMX,
        numba.__version__,
        llvmlite.__version__,
        sys.version,
    )
