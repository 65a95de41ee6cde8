"""Turns Python functions into LLVM IR, through Numba.

Left to itself, Numba optimises and assembles every helper on its own, again for each constant that it is
given, and once more in each caller. Here it only types and translates, and `linking` optimises a kernel once.
"""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, cast

from llvmlite import binding, ir
from numba import types
from numba.core import compiler, typed_passes, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_machinery import PassManager
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.typing.templates import AbstractTemplate, infer, infer_global
from numba.extending import lower_builtin

from rnnlm.arithmetic import ceil_div, round_up


class _Pipeline(compiler.CompilerBase):
    """Without Numba's rewriting passes, a variable keeps one type, and there are no closures."""

    def define_pipelines(self) -> list[PassManager]:
        passes = PassManager("kernel")
        for step in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            untyped_passes.IRProcessing,
            typed_passes.NopythonTypeInference,
            typed_passes.IRLegalization,
            typed_passes.AnnotateTypes,
            typed_passes.NativeLowering,
            typed_passes.NoPythonBackend,
        ):
            passes.add_pass(step)
        passes.finalize()
        return [passes]


class Library(JITCodeLibrary):
    """One function's IR as it was made, and the libraries that it calls."""

    def __init__(self, name: str) -> None:
        super().__init__(cpu_target.target_context.codegen(), name)

    def _optimize_functions(self, module: Any) -> None:
        pass

    def finalize(self) -> None:
        pass

    def linked(self) -> Any:
        """A module with all the code that this library needs."""
        module, libraries = binding.parse_assembly(""), [self]
        for library in libraries:
            if isinstance(library, Library):
                module.link_in(library._final_module, preserve=True)
                called = dict.fromkeys(library._linking_libraries)
                libraries += [x for x in called if x not in libraries and x is not rtsys.library]
            else:
                module.link_in(library._get_module_for_linking(), preserve=True)
        return module


@functools.cache
def translate(function: Callable[..., Any], argument_types: tuple[Any, ...]) -> Any:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.nrt, flags.error_model = False, "numpy"
    contexts = cpu_target.typing_context, cpu_target.target_context
    library = Library(function.__name__)
    return compiler.compile_extra(*contexts, function, argument_types, None, flags, {}, library, _Pipeline)


def emit_call(
    library: Library, builder: ir.IRBuilder, function: Callable[..., Any], kinds: Sequence[Any], values: Any
) -> Any:
    """Call a Python function from IR that belongs to `library`. `kinds` are the arguments' Numba types."""
    callee, context = translate(function, tuple(kinds)), cpu_target.target_context
    library.add_linking_library(callee.library)
    declared = context.declare_function(builder.module, callee.fndesc)
    return context.call_conv.call_function(builder, declared, callee.signature.return_type, kinds, values)[1]


def register(
    function: Callable[..., Any], signature_for: Callable[..., Any], lower: Callable[..., Any]
) -> None:
    """Teach Numba a function: its signature for the given argument types, and how to emit a call."""

    @infer
    class Template(AbstractTemplate):
        key = function

        def generic(self, given: Sequence[Any], keywords: Any) -> Any:
            return signature_for(*map(types.unliteral, given))

    infer_global(function, types.Function(Template))
    lower_builtin(function, types.VarArg(types.Any))(lower)


def _stand_in(name: Callable[..., Any], choose: Callable[[Sequence[Any]], Callable[..., Any]]) -> None:
    """A call of `name` becomes one of the function that is chosen for its argument types."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[Any]) -> Any:
        return emit_call(context.active_code_library, builder, choose(signature.args), signature.args, values)

    register(name, lambda *given: translate(choose(given), given).signature, lower)


def helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Let kernels call a function, which is then inlined. Python can still call it too."""
    _stand_in(function, lambda _: function)
    return function


def by_module[Function: Callable[..., Any]](choose: Callable[[ModuleType], Function]) -> Function:
    """A helper that is chosen by its last argument, a module. Only the one chosen is compiled."""

    def name(*arguments: Any) -> Any:
        return choose(arguments[-1])(*arguments)

    _stand_in(name, lambda kinds: choose(kinds[-1].pymod))
    return cast(Function, name)


helper(ceil_div)
helper(round_up)
