"""The Mogrifier LSTM (Melis, Kočiský and Blunsom, 2020).

Before each step, x and h take turns to gate each other: x = x ⊙ 2 sigmoid(up @ down @ h + bias) in round 0,
h from x in round 1, and so on. An LSTM then reads the two, with its input gate capped:
c = f ⊙ c + min(1 - f, i) ⊙ g.
"""

from typing import Any, NamedTuple

import numpy as np

from rnnlm.backend.formula import Value, sigmoid, tanh, where
from rnnlm.backend.plain import Backend
from rnnlm.backend.program import Array
from rnnlm.backend.recurrence import Recurrence, Step, kept, room_to_save
from rnnlm.model.cells import CELLS
from rnnlm.model.dropout import dropper
from rnnlm.model.layer import Backward, Context, Layer, Phase
from rnnlm.model.parameters import ParameterSpec


class Mogrifier(Layer):
    keys = ("size", "rounds", "rank", "state_dropout")
    required_keys = ("size",)
    multiplies_input = True

    def round_names(self, number: int) -> list[str]:
        return [f"{self.name}.{part}{number}" for part in ("down", "up", "gate_bias")]

    def tensors(self) -> dict[str, ParameterSpec]:
        rank, spread = self.config.rank, self.size**-0.5
        tensors = {
            f"{self.name}.weight_ih": ParameterSpec((4 * self.size, self.input_sizes[0]), spread),
            f"{self.name}.weight_hh": ParameterSpec((4 * self.size, self.size), spread),
            f"{self.name}.bias": ParameterSpec((4 * self.size,), spread),
        }
        gated, read = self.input_sizes[0], self.size
        for down, up, bias in map(self.round_names, range(self.config.rounds)):
            tensors[down] = ParameterSpec((rank, read), read**-0.5)
            tensors[up], tensors[bias] = ParameterSpec((gated, rank), rank**-0.5), ParameterSpec((gated,))
            gated, read = read, gated
        return tensors

    def forward(self, context: Context, *inputs: Array) -> tuple[Array, Backward]:
        backend = context.backend
        steps = _Steps(self, context, backend.operand(inputs[0]))
        backend.recur(steps)

        def backward(d_output: Array) -> list[Array]:
            backend.recur_backward(steps, d_output, steps.new_gate_gradients(backend))
            return [steps.d_x]

        return steps.output, backward


def _gate(before: Value, logit: Value, bias: Value) -> tuple[Value, Value]:
    gate = 2 * sigmoid(logit + bias)
    return before * gate, gate


def _gate_backward(d_after: Value, before: Value, gate: Value) -> tuple[Value, Value]:
    return d_after * gate, d_after * before * gate * (1 - 0.5 * gate)


def _cell_saving(keep: Value, next_keep: Value, mask: Value, c: Value, *gates: Value) -> tuple[Value, ...]:
    """-> (output, h, the next step's h, c, saved)"""
    i, f, g, o = (gate + bias for gate, bias in zip(gates[:4], gates[4:], strict=True))
    i, f, g, o, c_before = sigmoid(i), sigmoid(f), tanh(g), sigmoid(o), kept(keep, c)
    c = f * c_before + where(i < 1 - f, i, 1 - f) * g
    squashed = tanh(c)
    h = o * squashed
    return h, h, kept(next_keep, h * mask), c, i, f, g, o, c_before, squashed


def _cell(*inputs: Value) -> tuple[Value, ...]:
    return _cell_saving(*inputs)[:4]


def _cell_backward(
    next_keep: Value, mask: Value, d_output: Value, d_next_h: Value, d_c: Value, *saved: Value
) -> tuple[Value, ...]:
    i, f, g, o, c_before, squashed = saved
    d_h = d_output + kept(next_keep, d_next_h * mask)
    d_c = kept(next_keep, d_c) + d_h * o * (1 - squashed * squashed)
    uncapped = i < 1 - f
    d_i = where(uncapped, d_c * g * i * (1 - i), 0.0)
    d_f = d_c * where(uncapped, c_before, c_before - g) * f * (1 - f)
    return d_c * f, d_i, d_f, d_c * where(uncapped, i, 1 - f) * (1 - g * g), d_h * squashed * o * (1 - o)


def _first_h(keep: Value, h: Value, mask: Value) -> Value:
    return kept(keep, h * mask)


class _Round(NamedTuple):
    """One round's buffers over the window: after = before ⊙ gate, and gate is worked out from `read`."""

    names: list[str]
    read: Array
    low: Array  # read @ down.T
    gate: Array
    before: Array
    after: Array


class _Steps(Recurrence):
    def __init__(self, layer: Mogrifier, context: Context, x: Array) -> None:
        backend, name, size = context.backend, layer.name, layer.size
        self.context, self.name, sequences = context, name, context.shape.sequences
        states = {f"{name}.state{index}": backend.zeros(sequences, size) for index in range(2)}
        context.state |= states
        gates = context.zeros(4 * size)
        super().__init__(
            cell=CELLS["lstm"],
            sequences=sequences,
            weight=context.weights.operands[f"{name}.weight_hh"],
            transposed_weight=self._transposed(f"{name}.weight_hh"),
            biases=[context.weights[f"{name}.bias"]],
            keep=context.keep,
            from_input=gates,  # here, from both x and h
            state=list(states.values()),
            output=layer.new_output(context),
            previous=context.zeros(size, backend.operand_type),
            saved=None if context.gradients is None else room_to_save(backend, CELLS["lstm"], gates),
        )
        self.mask = backend.array(np.ones((sequences, size)))
        if context.phase is Phase.TRAIN and layer.config.state_dropout:
            rows = backend.array(context.shape.first_sequence + np.arange(sequences)[:, None], np.uint32)
            drop = dropper(context, name, layer.config.state_dropout, rows, size)
            self.mask = drop(backend.zeros(sequences, size), self.mask)

        self.latest, self.rounds = [x, self.previous], []
        for number in range(layer.config.rounds):
            before, read = self.latest[number % 2], self.latest[1 - number % 2]
            low, after = (
                context.zeros(width, backend.operand_type) for width in (layer.config.rank, before.shape[1])
            )
            self.rounds.append(
                _Round(layer.round_names(number), read, low, context.zeros(before.shape[1]), before, after)
            )
            self.latest[number % 2] = after

    def start_forward(self, backend: Backend) -> Step:
        weight_ih, (h, c) = self._transposed(f"{self.name}.weight_ih"), self.state
        factors = [[*map(self._transposed, each.names[:2])] for each in self.rounds]
        logits = [backend.zeros(self.sequences, each.gate.shape[1]) for each in self.rounds]
        next_keep, next_h = self.by_next_step(backend, self.keep), self.by_next_step(backend, self.previous)
        formula = _cell if self.saved is None else _cell_saving
        backend.map(_first_h, self.at(self.previous, 0), self.at(self.keep, 0), h, self.mask)

        def step(t: int) -> None:
            for each, (down, up), logit in zip(self.rounds, factors, logits, strict=True):
                read, low, gate, before, after = (self.at(array, t) for array in each[1:])
                backend.matmul(low, read, down)
                backend.matmul(logit, low, up)
                backend.map(_gate, [after, gate], before, logit, self.context.weights[each.names[2]])
            gates = self.at(self.from_input, t)
            backend.matmul(gates, self.at(self.latest[0], t), weight_ih)
            backend.matmul(gates, self.at(self.latest[1], t), self.transposed_weight, accumulate=True)
            outputs = [self.at(self.output, t), h, next_h[t], c, *self.saved_parts(t)]
            keeps = self.at(self.keep, t), next_keep[t]
            backend.map(formula, outputs, *keeps, self.mask, c, *self.parts(gates, *self.biases))

        return step

    def start_backward(self, backend: Backend, d_output: Array, d_gates: list[Array]) -> Step:
        context, operands = self.context, self.context.weights.operands
        weights = [backend.pack(operands[f"{self.name}.{name}"]) for name in ("weight_ih", "weight_hh")]
        factors = [[backend.pack(operands[name]) for name in each.names[:2]] for each in self.rounds]
        self.d_gates, self.d_x = d_gates[0], context.zeros(self.latest[0].shape[1])
        self.d_lows = [context.zeros(each.low.shape[1], backend.operand_type) for each in self.rounds]
        self.d_logits = [context.zeros(each.gate.shape[1], backend.operand_type) for each in self.rounds]
        d_h, d_c = (backend.zeros(*state.shape) for state in self.state)
        next_keep = self.by_next_step(backend, self.keep)

        def step(t: int) -> None:
            d_step_gates, d_latest = self.at(self.d_gates, t), (self.at(self.d_x, t), d_h)
            inputs = next_keep[t], self.mask, self.at(d_output, t), d_h, d_c, *self.saved_parts(t)
            backend.map(_cell_backward, [d_c, *self.parts(d_step_gates)], *inputs)
            for d_input, weight in zip(d_latest, weights, strict=True):
                backend.matmul(d_input, d_step_gates, weight)
            for number, each in reversed(list(enumerate(self.rounds))):
                d_gated, d_read, (down, up) = d_latest[number % 2], d_latest[1 - number % 2], factors[number]
                d_low, d_logit = self.at(self.d_lows[number], t), self.at(self.d_logits[number], t)
                backend.map(
                    _gate_backward,
                    [d_gated, d_logit],
                    d_gated,
                    self.at(each.before, t),
                    self.at(each.gate, t),
                )
                backend.matmul(d_low, d_logit, up)
                backend.matmul(d_read, d_low, down, accumulate=True)

        return step

    def finish_backward(self, backend: Backend) -> None:
        context = self.context
        context.gate_gradients(self.name, self.d_gates, *self.latest)
        for each, d_low, d_logit in zip(self.rounds, self.d_lows, self.d_logits, strict=True):
            down, up, bias = each.names
            context.linear_gradients(up, bias, d_logit, each.low)
            context.linear_gradients(down, None, d_low, each.read)

    def at(self, array: Array, step: int) -> Array:
        return array[step * self.sequences : (step + 1) * self.sequences]

    def _transposed(self, name: str) -> Any:
        if self.context.gradients is None:
            return self.context.transposed(name)
        return self.context.backend.pack(self.context.weights.operands[name].T)
