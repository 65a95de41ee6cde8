"""Element-wise formulas, written once.

A formula is a Python function over arithmetic, comparisons and the few operations below. Called on arrays
it computes. Called on symbols it records statements, which the tuned back ends turn into code.
"""

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Value = Any  # a NumPy or CuPy array, a number, or a Symbol
Formula = Callable[..., Any]


class Kind(enum.IntEnum):
    """An element's type. As in NumPy, an operation on two kinds works in the higher."""

    FLAG = 0
    WHOLE = 1  # a uint32, whose arithmetic wraps
    REAL = 2


class Statement(NamedTuple):
    name: str
    operation: str  # an operator's sign, a function's name, or "constant"
    operands: tuple[Any, ...]  # names, or the constant's 32 bits
    kind: Kind


def _operator(sign: str, least: Kind = Kind.WHOLE, reflected: bool = False) -> Callable[..., "Symbol"]:
    def apply(self: "Symbol", other: Value) -> "Symbol":
        kind = max(self.kind, _kind(other), least)
        if sign in ("^", ">>") and kind is Kind.REAL:
            raise TypeError(f"{sign} takes whole numbers")
        operands = [
            _convert(x, kind, self.statements) for x in ((other, self) if reflected else (self, other))
        ]
        return _record(self.statements, sign, Kind.FLAG if sign in (">", ">=", "==") else kind, *operands)

    return apply


class Symbol:
    """Stands for one element."""

    def __init__(self, name: str, kind: Kind, statements: list[Statement]) -> None:
        self.name, self.kind, self.statements = name, kind, statements

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on its values: use where()")

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/", Kind.REAL), _operator("/", Kind.REAL, reflected=True)
    __xor__, __rshift__ = _operator("^"), _operator(">>")
    __gt__, __lt__ = _operator(">"), _operator(">", reflected=True)
    __ge__, __le__ = _operator(">="), _operator(">=", reflected=True)
    __eq__ = _operator("==")  # type: ignore[assignment]


def _kind(value: Value) -> Kind:
    if isinstance(value, Symbol):
        return value.kind
    return Kind.WHOLE if isinstance(value, int | np.integer) and 0 <= value < 2**32 else Kind.REAL


def _record(statements: list[Statement], operation: str, kind: Kind, *operands: Symbol | int) -> Symbol:
    name = f"v{len(statements)}"
    names = tuple(x.name if isinstance(x, Symbol) else x for x in operands)
    statements.append(Statement(name, operation, names, kind))
    return Symbol(name, kind, statements)


def _convert(value: Value, kind: Kind, statements: list[Statement]) -> Symbol:
    if not isinstance(value, Symbol):
        bits = np.float32(value).view(np.uint32) if kind is Kind.REAL else value
        return _record(statements, "constant", kind, int(bits))
    return value if value.kind is kind else _record(statements, f"to_{kind.name.lower()}", kind, value)


def _function(name: str, on_arrays: Callable[[Value], Value]) -> Callable[[Value], Value]:
    def apply(x: Value) -> Value:
        if not isinstance(x, Symbol):
            return on_arrays(x)
        return _record(x.statements, name, Kind.REAL, _convert(x, Kind.REAL, x.statements))

    apply.__name__ = name
    return apply


tanh, sqrt = _function("tanh", np.tanh), _function("sqrt", np.sqrt)
sigmoid = _function("sigmoid", lambda x: 0.5 + 0.5 * np.tanh(0.5 * x))
exp = _function("exp", np.exp)  # for x up to 88


def where(condition: Value, chosen: Value, otherwise: Value) -> Value:
    if not isinstance(condition, Symbol):
        return np.where(condition, chosen, otherwise)
    if condition.kind is not Kind.FLAG:
        return where(condition == 0, otherwise, chosen)
    # Two plain numbers give a signed result in NumPy, which only a real can stand for.
    symbolic = isinstance(chosen, Symbol) or isinstance(otherwise, Symbol)
    kind = max(_kind(chosen), _kind(otherwise), Kind.WHOLE if symbolic else Kind.REAL)
    choices = [_convert(x, kind, condition.statements) for x in (chosen, otherwise)]
    return _record(condition.statements, "where", kind, condition, *choices)


def same(x: Value) -> Value:
    return x


def zero() -> Value:
    return 0.0


def add(x: Value, y: Value) -> Value:
    return x + y


def multiply(x: Value, y: Value) -> Value:
    return x * y


def square(x: Value) -> Value:
    return x * x


def as_tuple(results: Value) -> tuple[Value, ...]:
    return results if isinstance(results, tuple) else (results,)


@dataclass(frozen=True)
class Trace:
    """What a formula does to inputs named x0, x1, ... Whole numbers come and go as floats with their bits."""

    statements: tuple[Statement, ...]
    results: tuple[str, ...]


@functools.cache
def trace(formula: Formula, whole_inputs: tuple[bool, ...], whole_outputs: tuple[bool, ...] = ()) -> Trace:
    """Outputs that `whole_outputs` does not mention are real."""
    statements: list[Statement] = []
    inputs = [Symbol(f"x{index}", Kind.REAL, statements) for index in range(len(whole_inputs))]
    inputs = [
        _record(statements, "as_whole", Kind.WHOLE, x) if whole else x
        for x, whole in zip(inputs, whole_inputs, strict=True)
    ]
    results = []
    for index, result in enumerate(as_tuple(formula(*inputs))):
        if any(whole_outputs[index : index + 1]):
            results.append(
                _record(statements, "as_real", Kind.REAL, _convert(result, Kind.WHOLE, statements))
            )
        else:
            results.append(_convert(result, Kind.REAL, statements))
    return Trace(tuple(statements), tuple(result.name for result in results))
