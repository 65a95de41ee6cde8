"""A vector type for Numba, with the few operations that the kernels need. Memory is reached by address.

LLVM's own vectoriser gives up on loops over many arrays, so the kernels say what they mean.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from rnnlm.backend.cpu.compiling import helper, register
from rnnlm.backend.cpu.machine import PANEL, WIDTH

Vec = Any
LOG2_E = 1.4426950408889634
ROUNDER = 1.5 * 2**23  # added to a float, it leaves the nearest whole number in the low bits
LINE = 64  # bytes in a cache line
FLOAT, INT, SHORT, BIT = ir.FloatType(), ir.IntType(32), ir.IntType(16), ir.IntType(1)


class Vector(types.Type):
    def __init__(self, element: ir.Type, width: int) -> None:
        self.llvm = ir.VectorType(element, width)
        super().__init__(f"vector{width}x{element}")

    def of(self, element: ir.Type) -> "Vector":
        return Vector(element, self.llvm.count)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


REALS, WHOLES = Vector(FLOAT, WIDTH), Vector(INT, WIDTH)
ADDRESS = COUNT = types.int64


def primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable from Numba. A parameter of None takes any vector. A result
    of None is of the last argument's type, and one of FLOAT or INT is a vector as wide as that."""

    def define(emit: Callable[..., Any]) -> Any:
        def name() -> None:
            raise NotImplementedError("only for compiled code")

        def signature_for(*given: Any) -> Any:
            taken = [
                actual if wanted is None else wanted for wanted, actual in zip(parameters, given, strict=True)
            ]
            return (taken[-1].of(result) if isinstance(result, ir.Type) else result or taken[-1])(*taken)

        def lower(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
            return emit(builder, *values) or context.get_dummy_value()

        register(name, signature_for, lower)
        name.emit = emit  # type: ignore[attr-defined]
        return name

    return define


def by_register(arity: int) -> Callable[[Callable[..., Any]], Any]:
    """A primitive over vectors of any width, from what it does to one register of each.

    Numba knows these vectors as floats, whatever their words hold.
    """

    def define(emit: Callable[..., Any]) -> Any:
        def emit_each(builder: Any, *vectors: Any) -> Any:
            parts = [
                emit(builder, *(shuffle(builder, x, x, range(start, start + WIDTH)) for x in vectors))
                for start in range(0, vectors[0].type.count, WIDTH)
            ]
            while len(parts) > 1:
                neighbours = zip(parts[::2], parts[1::2], strict=True)
                parts = [shuffle(builder, x, y, range(2 * x.type.count)) for x, y in neighbours]
            return builder.bitcast(parts[0], vectors[0].type)

        return primitive(None, *[None] * arity)(emit_each)

    return define


def recast(builder: Any, element: ir.Type, *registers: Any) -> list[Any]:
    """The registers as vectors of int32s, or of twice as many 16-bit numbers."""
    return [
        builder.bitcast(x, ir.VectorType(element, WIDTH if element == INT else 2 * WIDTH)) for x in registers
    ]


def call(builder: Any, name: str, result: ir.Type, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def pointer(builder: Any, address: Any, element: ir.Type) -> Any:
    return builder.inttoptr(address, element.as_pointer())


def shuffle(builder: Any, a: Any, b: Any, order: Sequence[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(INT, len(order)), list(order)))


def splat(builder: Any, scalar: Any, width: int) -> Any:
    single = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), ir.Undefined), scalar, INT(0))
    return shuffle(builder, single, single, [0] * width)


def _as_wide(element: ir.Type, x: Any) -> ir.VectorType:
    return ir.VectorType(element, x.type.count)


def _suffix(vector: Any) -> str:
    return f"v{vector.count}f32"


# By sign: Python's function, and LLVM's instruction for reals and for whole numbers, unless it compares.
OPERATORS: dict[str, tuple[Any, ...]] = {
    "+": (operator.add, "fadd", "add"),
    "-": (operator.sub, "fsub", "sub"),
    "*": (operator.mul, "fmul", "mul"),
    "/": (operator.truediv, "fdiv", None),
    "^": (operator.xor, None, "xor"),
    "&": (operator.and_, None, "and_"),
    ">>": (operator.rshift, None, "lshr"),
    "<<": (operator.lshift, None, "shl"),
    ">": (operator.gt,),
    ">=": (operator.ge,),
    "<": (operator.lt,),
    "==": (operator.eq,),
}


def emit_operator(builder: Any, sign: str, a: Any, b: Any) -> Any:
    instructions, whole = OPERATORS[sign][1:], a.type.element == INT
    if not instructions:
        return (builder.icmp_unsigned if whole else builder.fcmp_ordered)(sign, a, b)
    # Products may fuse with sums, but nothing is reordered.
    return getattr(builder, instructions[whole])(a, b, flags=[] if whole else ["contract"])


def _as_vectors(builder: Any, *values: Any) -> list[Any]:
    """A number among them stands for a vector like the others."""
    kind = next(x.type for x in values if isinstance(x.type, ir.VectorType))
    narrow = builder.fptrunc if kind.element == FLOAT else builder.trunc  # neither changes one of that type
    return [x if x.type == kind else splat(builder, narrow(x, kind.element), kind.count) for x in values]


def _define_operator(sign: str) -> None:
    function, *instructions = OPERATORS[sign]

    def typer(a: Any, b: Any) -> Any:
        vector = a if isinstance(a, Vector) else b
        if isinstance(vector, Vector) and all(x == vector or isinstance(x, types.Number) for x in (a, b)):
            return vector if instructions else vector.of(BIT)
        return None

    def lower(_: Any, builder: Any, __: Any, values: Sequence[Any]) -> Any:
        return emit_operator(builder, sign, *_as_vectors(builder, *values))

    type_callable(function)(lambda context: typer)
    for kinds in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *kinds)(lower)


for _sign in OPERATORS:
    _define_operator(_sign)

real = primitive(REALS, types.float32)(lambda builder, x: splat(builder, x, WIDTH))
whole = primitive(WHOLES, types.uint32)(lambda builder, x: splat(builder, x, WIDTH))
positions = primitive(WHOLES)(lambda builder: ir.Constant(WHOLES.llvm, list(range(WIDTH))))
as_whole = primitive(INT, None)(lambda builder, x: builder.bitcast(x, _as_wide(INT, x)))
as_real = primitive(FLOAT, None)(lambda builder, x: builder.bitcast(x, _as_wide(FLOAT, x)))
to_real = primitive(FLOAT, None)(lambda builder, x: builder.uitofp(x, _as_wide(FLOAT, x)))
to_whole = primitive(INT, None)(
    lambda builder, x: (builder.fptoui if x.type.element == FLOAT else builder.zext)(x, _as_wide(INT, x))
)
where = primitive(None, None, None, None)(
    lambda builder, condition, *choices: builder.select(condition, *_as_vectors(builder, *choices))
)
sqrt = primitive(None, None)(lambda builder, x: call(builder, f"llvm.sqrt.{_suffix(x.type)}", x.type, x))
# a + b * x. LLVM does not fuse a product that is used twice.
add_product = primitive(None, None, None, None)(
    lambda builder, a, b, x: call(
        builder, f"llvm.fmuladd.{_suffix(x.type)}", x.type, *_as_vectors(builder, b, x, a)
    )
)
evens = primitive(REALS, REALS, REALS)(lambda builder, a, b: shuffle(builder, a, b, range(0, 2 * WIDTH, 2)))
odds = primitive(REALS, REALS, REALS)(lambda builder, a, b: shuffle(builder, a, b, range(1, 2 * WIDTH, 2)))


def zeros(width: int) -> Any:
    """A function that gives so many zeros."""
    vector = Vector(FLOAT, width)
    return primitive(vector)(lambda builder: vector.llvm(None))


zero_panel, zero_half_panel = zeros(PANEL), zeros(PANEL // 2)


def _scalar_access(kind: Any, element: ir.Type) -> tuple[Any, Any]:
    def write(builder: Any, address: Any, value: Any) -> None:
        builder.store(value, pointer(builder, address, element))

    read = primitive(kind, ADDRESS)(lambda builder, address: builder.load(pointer(builder, address, element)))
    return read, primitive(types.void, ADDRESS, kind)(write)


read_float, write_float = _scalar_access(types.float32, FLOAT)
read_int32, write_int32 = _scalar_access(types.int32, INT)
read_int64, write_int64 = _scalar_access(types.int64, ir.IntType(64))


def first_elements(builder: Any, count: Any, width: int) -> Any:
    order = ir.Constant(ir.VectorType(INT, width), list(range(width)))
    return builder.icmp_signed("<", order, splat(builder, builder.trunc(count, INT), width))


@primitive(None, COUNT, None, None)
def first_from(builder: Any, count: Any, first: Any, rest: Any) -> Any:
    """`count` elements of one vector, and then the other's."""
    return builder.select(first_elements(builder, count, first.type.count), first, rest)


@primitive(None, ADDRESS, COUNT, None)
def load_like(builder: Any, address: Any, count: Any, example: Any) -> Any:
    """The first `count` floats, which may be more than fit or none, and then zeros."""
    kind, source = example.type, pointer(builder, address, example.type)
    result = cgutils.alloca_once(builder, kind)
    whole_vector = builder.icmp_signed(">=", count, count.type(kind.count))
    with builder.if_else(whole_vector, likely=True) as (full, partial):
        with full:
            builder.store(builder.load(source, align=4), result)
        with partial:
            arguments = source, INT(4), first_elements(builder, count, kind.count), ir.Constant(kind, None)
            builder.store(call(builder, f"llvm.masked.load.{_suffix(kind)}.p0", kind, *arguments), result)
    return builder.load(result)


load = primitive(REALS, ADDRESS, COUNT)(
    lambda builder, address, count: load_like.emit(builder, address, count, REALS.llvm(None))
)


@primitive(types.void, ADDRESS, COUNT, None)
def store(builder: Any, address: Any, count: Any, value: Any) -> None:
    kind, target = value.type, pointer(builder, address, value.type)
    with builder.if_else(builder.icmp_signed(">=", count, count.type(kind.count)), likely=True) as (
        full,
        partial,
    ):
        with full:
            builder.store(value, target, align=4)
        with partial:
            mask = first_elements(builder, count, kind.count)
            call(builder, f"llvm.masked.store.{_suffix(kind)}.p0", ir.VoidType(), value, target, INT(4), mask)


@primitive(types.void, ADDRESS)
def prefetch(builder: Any, address: Any) -> None:
    call(
        builder,
        "llvm.prefetch.p0",
        ir.VoidType(),
        pointer(builder, address, ir.IntType(8)),
        INT(0),
        INT(2),
        INT(1),
    )


@primitive(types.float32, None)
def total(builder: Any, x: Any) -> Any:
    while (half := x.type.count // 2) > 0:
        x = builder.fadd(shuffle(builder, x, x, range(half)), shuffle(builder, x, x, range(half, 2 * half)))
    return builder.extract_element(x, INT(0))


@primitive(types.float32, None)
def largest(builder: Any, x: Any) -> Any:
    while (half := x.type.count // 2) > 0:
        low, high = shuffle(builder, x, x, range(half)), shuffle(builder, x, x, range(half, 2 * half))
        x = builder.select(builder.fcmp_ordered(">", low, high), low, high)
    return builder.extract_element(x, INT(0))


@primitive(None, ADDRESS, None)
def spread_like(builder: Any, address: Any, example: Any) -> Any:
    """The word at the address, in every element."""
    return splat(builder, builder.load(pointer(builder, address, FLOAT)), example.type.count)


@primitive(types.void, ADDRESS, COUNT, ADDRESS, COUNT)
def transpose_square(builder: Any, source: Any, source_pitch: Any, target: Any, target_pitch: Any) -> None:
    """Copy WIDTH rows of WIDTH words to as many columns. Pitches are in bytes."""

    def row(address: Any, pitch: Any, index: int) -> Any:
        return pointer(builder, builder.add(address, builder.mul(pitch, pitch.type(index))), REALS.llvm)

    rows = [builder.load(row(source, source_pitch, i), align=4) for i in range(WIDTH)]
    span = WIDTH // 2
    while span:
        # Swap the off-diagonal blocks of this size, in every square twice as large.
        low = [j if not j & span else WIDTH + j - span for j in range(WIDTH)]
        high = [j + span for j in low]
        for i in (i for i in range(WIDTH) if not i & span):
            both = rows[i], rows[i + span]
            rows[i], rows[i + span] = shuffle(builder, *both, low), shuffle(builder, *both, high)
        span //= 2
    for i, value in enumerate(rows):
        builder.store(value, row(target, target_pitch, i), align=4)


@helper
def prefetch_floats(address: int, count: int) -> None:
    """Up to four cache lines of them."""
    prefetch(address)
    if 4 * count > LINE:
        prefetch(address + LINE)
    if 4 * count > 2 * LINE:
        prefetch(address + 2 * LINE)
        prefetch(address + 3 * LINE)


@helper
def maximum(a: Vec, b: Vec) -> Vec:
    """b where either is NaN."""
    return where(a > b, a, b)


@helper
def _exp_parts(x: Vec) -> tuple[Vec, Vec]:
    """(2^n, 2^f - 1) with e^x = 2^(n + f). For x up to 88; 2^n is 0 below -87.7."""
    x = maximum(-88.0, x)
    # The low bits get n plus the exponent's bias.
    shifted = add_product(ROUNDER + 127, LOG2_E, x)
    f = add_product((ROUNDER + 127) - shifted, LOG2_E, x)
    # The polynomial with the least relative error, 1e-8, for f within a half of zero.
    high = 0.00961823749 + f * (0.00133907356 + f * 0.000154035127)
    rest = f * (0.693147188 + f * (0.240226498 + f * (0.0555035743 + f * high)))
    return as_real(as_whole(shifted) << 23), rest


@helper
def exp(x: Vec) -> Vec:
    power, rest = _exp_parts(x)
    return power + power * rest


@helper
def sigmoid(x: Vec) -> Vec:
    return 1.0 / (1.0 + exp(0.0 - maximum(-80.0, x)))


@helper
def tanh(x: Vec) -> Vec:
    # Through e^y - 1, which keeps its precision near zero.
    power, rest = _exp_parts(maximum(-20.0, x) * -2.0)
    less_one = power * rest + (power - 1.0)
    return less_one / (-2.0 - less_one)
