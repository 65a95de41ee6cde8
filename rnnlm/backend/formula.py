"""Element-wise formulas, written once.

A formula is a Python function over arithmetic, comparisons and the few operations below. Called on arrays
it computes. Called on symbols it records statements, which read the same in Numba and in CUDA C.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Value = Any  # a NumPy or CuPy array, or a Symbol
Formula = Callable[..., Any]


def _operator(sign: str, reflected: bool = False) -> Callable[["Symbol", Value], "Symbol"]:
    def apply(self: "Symbol", other: Value) -> "Symbol":
        left, right = self.name, _spell(other, self.integer)
        if reflected:
            left, right = right, left
        return self.derive(f"{left} {sign} {right}", self.integer)

    return apply


class Symbol:
    """Stands for one element: a float32, or a uint32 whose arithmetic wraps."""

    def __init__(self, name: str, integer: bool, statements: list[tuple[str, str]]) -> None:
        self.name, self.integer, self.statements = name, integer, statements

    def derive(self, expression: str, integer: bool) -> "Symbol":
        name = f"v{len(self.statements)}"
        self.statements.append((name, expression))
        return Symbol(name, integer, self.statements)

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on its values: use where()")

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __xor__, __rshift__ = _operator("^"), _operator(">>")
    __gt__, __ge__, __lt__ = _operator(">"), _operator(">="), _operator("<")
    __eq__ = _operator("==")  # type: ignore[assignment]


def _spell(value: Value, integer: bool) -> str:
    if isinstance(value, Symbol):
        return value.name
    return f"whole({int(value)})" if integer else f"real({float(value)!r})"


def tanh(x: Value) -> Value:
    return x.derive(f"tanh({x.name})", False) if isinstance(x, Symbol) else np.tanh(x)


def sigmoid(x: Value) -> Value:
    return x.derive(f"sigmoid({x.name})", False) if isinstance(x, Symbol) else 0.5 + 0.5 * np.tanh(0.5 * x)


def sqrt(x: Value) -> Value:
    return x.derive(f"sqrt({x.name})", False) if isinstance(x, Symbol) else np.sqrt(x)


def where(condition: Value, chosen: Value, otherwise: Value) -> Value:
    if not isinstance(condition, Symbol):
        return np.where(condition, chosen, otherwise)
    integer = any(isinstance(value, Symbol) and value.integer for value in (chosen, otherwise))
    choices = f"{_spell(chosen, integer)}, {_spell(otherwise, integer)}"
    return condition.derive(f"where({condition.name}, {choices})", integer)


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
    """What a formula does to inputs named x0, x1, ..."""

    statements: tuple[tuple[str, str], ...]  # (name, expression)
    results: tuple[str, ...]


@functools.cache
def trace(formula: Formula, integer_inputs: tuple[bool, ...]) -> Trace:
    statements: list[tuple[str, str]] = []
    results = formula(*(Symbol(f"x{i}", integer, statements) for i, integer in enumerate(integer_inputs)))
    return Trace(tuple(statements), tuple(_spell(result, False) for result in as_tuple(results)))
