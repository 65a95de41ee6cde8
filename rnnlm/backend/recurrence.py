"""The time loop of every recurrent cell: one product and one formula a step.

Shapes: T steps, B sequences, N = T * B rows in time order, H units, G gates.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from rnnlm.backend.formula import Formula, Value, where
from rnnlm.backend.program import Array

if TYPE_CHECKING:
    from rnnlm.backend.plain import Backend

Values = Sequence[Value]


@dataclass(frozen=True)
class Cell:
    """A recurrent cell, as formulas over one unit. The first state is the output, h."""

    gates: int
    states: int
    saved: int
    # (gates from the input, gates from h, state) -> (new state, saved)
    forward: Callable[[Values, Values, Values], tuple[Values, Values]]
    # (saved, gradient of the new state) -> (gradient of the gates, of the old state other than through them)
    backward: Callable[[Values, Values], tuple[Values, Values]]
    # A cell that does not just add the two sets of gates has a bias for each, and a gradient for each.
    separate: bool = False

    @property
    def gate_sets(self) -> int:
        return 2 if self.separate else 1


@dataclass
class Recurrence:
    """The buffers of one layer over one window."""

    cell: Cell
    sequences: int
    weight: Array  # [G H, H], an operand
    biases: list[Array]  # [1, G H] for each set of gates
    keep: Array  # [N, 1]: 0 where the state is reset before the step
    from_input: Array  # [N, G H]
    state: list[Array]  # [B, H] each, updated in place
    output: Array  # [N, H]
    previous: Array  # [N, H], an operand: the h that each step multiplies
    saved: Array | None  # [N, saved H], when there is a backward pass

    @property
    def size(self) -> int:
        return self.output.shape[1]

    @property
    def steps(self) -> int:
        return self.output.shape[0] // self.sequences

    def at(self, array: Array, step: int) -> Array:
        return array[step * self.sequences : (step + 1) * self.sequences]

    def parts(self, array: Array) -> list[Array]:
        return [array[:, start : start + self.size] for start in range(0, array.shape[1], self.size)]


def _kept(keep: Value, x: Value) -> Value:
    return where(keep > 0, x, 0.0)


@functools.cache
def forward_formula(cell: Cell, saving: bool) -> Formula:
    """(keep, next keep, from input, from h, biases, state) -> (output, next step's h, state, saved)."""
    gates = cell.gates

    def cell_forward(keep: Value, keep_next: Value, *values: Value) -> tuple[Value, ...]:
        from_input, from_h, biases = (
            values[:gates],
            values[gates : 2 * gates],
            values[2 * gates : -cell.states],
        )
        from_input = tuple(x + bias for x, bias in zip(from_input, biases[:gates], strict=True))
        if cell.separate:
            from_h = tuple(x + bias for x, bias in zip(from_h, biases[gates:], strict=True))
        state, saved = cell.forward(from_input, from_h, [_kept(keep, x) for x in values[-cell.states :]])
        return state[0], _kept(keep_next, state[0]), *state, *(saved if saving else ())

    return cell_forward


@functools.cache
def backward_formula(cell: Cell) -> Formula:
    """(next keep, d output, d h through the gates, d state, saved) -> (d state, d gates)."""

    def cell_backward(keep_next: Value, d_output: Value, d_h: Value, *values: Value) -> tuple[Value, ...]:
        d_state = [d_output + _kept(keep_next, d_h + values[0])]
        d_state += [_kept(keep_next, x) for x in values[1 : cell.states]]
        d_gates, d_before = cell.backward(values[cell.states :], d_state)
        return *d_before, *d_gates

    return cell_backward


def forward_by_steps(backend: "Backend", layer: Recurrence, transposed_weight: Any) -> None:
    formula = forward_formula(layer.cell, layer.saved is not None)
    from_h = backend.zeros(layer.sequences, layer.from_input.shape[1])
    biases = [part for bias in layer.biases for part in layer.parts(bias)]
    end_keep = backend.zeros(layer.sequences, 1, np.uint32)
    end_h = backend.zeros(layer.sequences, layer.size, layer.previous.dtype)
    backend.map(_kept, layer.at(layer.previous, 0), layer.at(layer.keep, 0), layer.state[0])
    for step in range(layer.steps):
        last = step + 1 == layer.steps
        backend.matmul(from_h, layer.at(layer.previous, step), transposed_weight)
        outputs = [layer.at(layer.output, step), end_h if last else layer.at(layer.previous, step + 1)]
        outputs += layer.state
        if layer.saved is not None:
            outputs += layer.parts(layer.at(layer.saved, step))
        keeps = layer.at(layer.keep, step), end_keep if last else layer.at(layer.keep, step + 1)
        gates = layer.parts(layer.at(layer.from_input, step)) + layer.parts(from_h)
        backend.map(formula, outputs, *keeps, *gates, *biases, *layer.state)


def backward_by_steps(
    backend: "Backend", layer: Recurrence, weight: Any, d_output: Array, d_gates: list[Array]
) -> None:
    formula = backward_formula(layer.cell)
    d_h = backend.zeros(layer.sequences, layer.size)
    d_state = [backend.zeros(layer.sequences, layer.size) for _ in layer.state]
    # No gradient comes from beyond the window, just as none crosses a reset.
    keep_next = backend.zeros(layer.sequences, 1, np.uint32)
    for step in reversed(range(layer.steps)):
        outputs = d_state + [part for gates in d_gates for part in layer.parts(layer.at(gates, step))]
        saved = layer.parts(layer.at(layer.saved, step))
        backend.map(formula, outputs, keep_next, layer.at(d_output, step), d_h, *d_state, *saved)
        if step:
            backend.matmul(d_h, layer.at(d_gates[-1], step), weight)
            keep_next = layer.at(layer.keep, step)
