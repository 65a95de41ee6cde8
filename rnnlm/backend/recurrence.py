"""What a recurrent layer gives to the back end's time loop: its buffers, and how to record one step.

Shapes: T steps, B sequences, N = T * B rows in time order, H units, G gates, P the width of h.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rnnlm.backend.formula import Formula, Value, add, where
from rnnlm.backend.program import Array

if TYPE_CHECKING:
    from rnnlm.backend.plain import Backend

Values = Sequence[Value]
Step = Callable[[int], None]  # records the time step with this number
Projection = Callable[[Array, slice], None]  # records the gates from these rows of the input, into an array


@dataclass(frozen=True)
class Cell:
    """A recurrent cell, as formulas over one unit. The first state is the output, h."""

    gates: int
    states: int
    saved: int  # at least as many as the gates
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
class Recurrence(abc.ABC):
    """One layer over one window.

    A step may record any maps, products and sums along rows, provided that each has a row for every
    sequence and that no sequence reads another's. Threads can then take their own through the whole window.
    """

    cell: Cell
    sequences: int
    weight: Array  # [G H, P], an operand
    transposed_weight: Any  # pack(weight.T)
    biases: list[Array]  # [1, G H] for each set of gates
    keep: Array  # [N, 1]: 0 where the state is reset before the step
    from_input: Array  # [N, G H]
    state: list[Array]  # h, [B, P], and the others, [B, H]; updated in place
    output: Array  # [N, P]
    previous: Array  # [N, P], an operand: the h that each step multiplies
    # When there is a backward pass: [N, saved H] in all. The first array is `from_input`, once that is read.
    saved: list[Array] | None
    # If this is given, `from_input` is [B, G H], and is filled at each step.
    project: Projection | None = None

    @abc.abstractmethod
    def start_forward(self, backend: "Backend") -> Step:
        """Record what comes before the first step."""

    @abc.abstractmethod
    def start_backward(self, backend: "Backend", d_output: Array, d_gates: list[Array]) -> Step:
        """The steps, taken from last to first, fill the gradient of each set of gates: operands [N, G H]."""

    def new_gate_gradients(self, backend: "Backend") -> list[Array]:
        """For `start_backward`. The first replace the saved gates where they can, which are then in cache."""
        d_gates = [self.from_input] if self.from_input.dtype == backend.operand_type else []
        while len(d_gates) < self.cell.gate_sets:
            d_gates.append(backend.zeros(len(self.keep), self.from_input.shape[1], backend.operand_type))
        return d_gates

    def finish_backward(self, backend: "Backend") -> None:  # noqa: B027
        """Record the gradients of any weights but `weight` and the biases, for the whole window at once."""

    @property
    def units(self) -> int:
        return self.from_input.shape[1] // self.cell.gates

    @property
    def steps(self) -> int:
        return len(self.keep) // self.sequences

    def by_step(self, array: Array) -> list[Array]:
        return [array[start : start + self.sequences] for start in range(0, len(array), self.sequences)]

    def by_next_step(self, backend: "Backend", array: Array) -> list[Array]:
        """Beyond the window there are zeros, so its end acts as a reset, which no gradient crosses."""
        return [*self.by_step(array)[1:], backend.zeros(self.sequences, array.shape[1], array.dtype)]

    def parts(self, *arrays: Array) -> list[Array]:
        """Their columns, H at a time."""
        return [
            x[:, start : start + self.units] for x in arrays for start in range(0, x.shape[1], self.units)
        ]

    def rows(self, step: int) -> slice:
        return slice(step * self.sequences, (step + 1) * self.sequences)

    def gates_from_input(self, step: int) -> Array:
        """Call it once in each step, since it may record."""
        if self.project is None:
            return self.from_input[self.rows(step)]
        self.project(self.from_input, self.rows(step))
        return self.from_input

    def saved_rows(self, step: int) -> list[Array]:
        return [x[self.rows(step)] for x in self.saved or ()]

    def saved_parts(self, step: int) -> list[Array]:
        return self.parts(*self.saved_rows(step))


class FusedRecurrence(Recurrence):
    """One product and one formula a step, with P = H. A GPU runs the whole window in one kernel."""

    def start_forward(self, backend: "Backend") -> Step:
        summed = not self.cell.separate
        formula, biases = forward_formula(self.cell, self.saved is not None, summed), self.parts(*self.biases)
        keep, output, h = map(self.by_step, (self.keep, self.output, self.previous))
        next_keep, next_h = self.by_next_step(backend, self.keep), self.by_next_step(backend, self.previous)
        from_h = [] if summed else [backend.zeros(self.sequences, self.from_input.shape[1])]
        backend.map(kept, h[0], keep[0], self.state[0])

        def step(t: int) -> None:
            gates = [self.gates_from_input(t), *from_h]
            backend.expect(*gates[:-1], *self.saved_rows(t)[1:], output[t], next_h[t])
            backend.matmul(gates[-1], h[t], self.transposed_weight, accumulate=summed)
            outputs = [output[t], next_h[t], *self.state, *self.saved_parts(t)]
            backend.map(formula, outputs, keep[t], next_keep[t], *self.parts(*gates), *biases, *self.state)

        return step

    def start_backward(self, backend: "Backend", d_output: Array, d_gates: list[Array]) -> Step:
        formula, weight = backward_formula(self.cell), backend.pack(self.weight)
        next_keep, d_outputs = self.by_next_step(backend, self.keep), self.by_step(d_output)
        d_sets = list(zip(*map(self.by_step, d_gates), strict=True))
        d_h, *d_state = (backend.zeros(self.sequences, self.units) for _ in range(1 + self.cell.states))

        def step(t: int) -> None:
            outputs = d_state + self.parts(*d_sets[t])
            backend.map(formula, outputs, next_keep[t], d_outputs[t], d_h, *d_state, *self.saved_parts(t))
            if t:
                backend.expect(*self.saved_rows(t - 1), d_outputs[t - 1])
                backend.matmul(d_h, d_sets[t][-1], weight)

        return step


def room_to_save(backend: "Backend", cell: Cell, from_input: Array) -> list[Array]:
    more = from_input.shape[1] // cell.gates * (cell.saved - cell.gates)
    return [from_input, backend.zeros(len(from_input), more)] if more else [from_input]


def kept(keep: Value, x: Value) -> Value:
    return where(keep > 0, x, 0.0)


@functools.cache
def forward_formula(cell: Cell, saving: bool, summed: bool = False) -> Formula:
    """(keep, next keep, from input, from h, biases, state) -> (output, next step's h, state, saved).

    If they are `summed`, the two sets of gates come as one.
    """
    gates = cell.gates

    def cell_forward(keep: Value, keep_next: Value, *values: Value) -> tuple[Value, ...]:
        from_input, from_h, *biases = (
            values[first : first + gates] for first in range(0, len(values) - cell.states, gates)
        )
        if not summed:  # or else these two are the sum and its bias, which the cell adds up
            from_input = tuple(map(add, from_input, biases[0]))
        if cell.separate:
            from_h = tuple(map(add, from_h, biases[1]))
        state, saved = cell.forward(from_input, from_h, [kept(keep, x) for x in values[-cell.states :]])
        return state[0], kept(keep_next, state[0]), *state, *(saved if saving else ())

    return cell_forward


@functools.cache
def backward_formula(cell: Cell) -> Formula:
    """(next keep, d output, d h through the gates, d state, saved) -> (d state, d gates)."""

    def cell_backward(keep_next: Value, d_output: Value, d_h: Value, *values: Value) -> tuple[Value, ...]:
        d_state = [d_output + kept(keep_next, d_h + values[0])]
        d_state += [kept(keep_next, x) for x in values[1 : cell.states]]
        d_gates, d_before = cell.backward(values[cell.states :], d_state)
        return *d_before, *d_gates

    return cell_backward
