"""The LSTM with a projection (Sak, Senior and Beaufays, 2014): h = (o ⊙ tanh c) @ weight_hr.T.

It has two products a step and a state wider than its output, so it records its own steps.
"""

from typing import Any

from rnnlm.backend.formula import Value
from rnnlm.backend.plain import Backend
from rnnlm.backend.program import Array
from rnnlm.backend.recurrence import Recurrence, Step, kept
from rnnlm.model.cells import CELLS
from rnnlm.model.layer import Context

LSTM = CELLS["lstm"]


def _lstm_saving(keep: Value, c: Value, *gates: Value) -> tuple[Value, ...]:
    from_input = [x + bias for x, bias in zip(gates[:4], gates[8:], strict=True)]
    state, saved = LSTM.forward(from_input, gates[4:8], (None, kept(keep, c)))
    return *state, *saved


def _lstm(*inputs: Value) -> tuple[Value, ...]:
    return _lstm_saving(*inputs)[:2]


def _lstm_backward(next_keep: Value, d_wide: Value, d_c: Value, *saved: Value) -> tuple[Value, ...]:
    d_gates, (_, d_c) = LSTM.backward(saved, (d_wide, kept(next_keep, d_c)))
    return d_c, *d_gates


def _pass_on(next_keep: Value, h: Value) -> tuple[Value, Value]:
    return h, kept(next_keep, h)


def _pass_back(next_keep: Value, d_output: Value, d_next_h: Value) -> Value:
    return d_output + kept(next_keep, d_next_h)


class ProjectedLstm(Recurrence):
    def __init__(self, context: Context, projection: str, **buffers: Any) -> None:
        super().__init__(**buffers)
        self.context, self.projection = context, projection
        self.wide = context.zeros(self.units, context.backend.operand_type)  # [N, H]: what is projected

    def start_forward(self, backend: Backend) -> Step:
        weights, learning = self.context.weights, self.saved is not None
        projection = (
            backend.pack(weights.operands[self.projection].T)
            if learning
            else weights.packed_transpose(self.projection)
        )
        keep, wide = self.by_step(self.keep), self.by_step(self.wide)
        output, previous = self.by_step(self.output), self.by_step(self.previous)
        next_keep, next_h = self.by_next_step(backend, self.keep), self.by_next_step(backend, self.previous)
        (h, c), from_h = self.state, backend.zeros(self.sequences, self.from_input.shape[1])
        formula = _lstm_saving if learning else _lstm
        backend.map(kept, previous[0], keep[0], h)

        def step(t: int) -> None:
            backend.matmul(from_h, previous[t], self.transposed_weight)
            gates = self.parts(self.gates_from_input(t), from_h, *self.biases)
            backend.map(formula, [wide[t], c, *self.saved_parts(t)], keep[t], c, *gates)
            backend.matmul(h, wide[t], projection)
            backend.map(_pass_on, [output[t], next_h[t]], next_keep[t], h)

        return step

    def start_backward(self, backend: Backend, d_output: Array, d_gates: list[Array]) -> Step:
        weight, projection = map(backend.pack, (self.weight, self.context.weights.operands[self.projection]))
        self.d_h = self.context.zeros(d_output.shape[1], backend.operand_type)
        d_outputs, d_h, d_step_gates = map(self.by_step, (d_output, self.d_h, d_gates[0]))
        d_next_h, d_c, d_wide = (backend.zeros(*x.shape) for x in (*self.state, self.state[1]))
        next_keep = self.by_next_step(backend, self.keep)

        def step(t: int) -> None:
            backend.map(_pass_back, d_h[t], next_keep[t], d_outputs[t], d_next_h)
            backend.matmul(d_wide, d_h[t], projection)
            outputs = [d_c, *self.parts(d_step_gates[t])]
            backend.map(_lstm_backward, outputs, next_keep[t], d_wide, d_c, *self.saved_parts(t))
            if t:
                backend.matmul(d_next_h, d_step_gates[t], weight)

        return step

    def finish_backward(self, backend: Backend) -> None:
        with backend.side_stream():
            d_projection, accumulate = self.context.gradient(self.projection)
            backend.matmul(d_projection, self.d_h.T, self.wide, accumulate)
