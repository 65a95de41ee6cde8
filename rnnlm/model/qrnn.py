"""The quasi-recurrent layer (Bradbury and others, 2017), with fo-pooling.

Its gates read only the input, and with a kernel of 2 the input before it, so every product spans the whole
window. What is left in time is a scan: c = f ⊙ c + (1 - f) ⊙ z. The output is o ⊙ c.
"""

import numpy as np

from rnnlm.backend.formula import Value, multiply, same, sigmoid, tanh
from rnnlm.backend.program import Array
from rnnlm.backend.recurrence import kept
from rnnlm.model.dropout import dropper
from rnnlm.model.layer import Backward, Context, Layer, Phase
from rnnlm.model.parameters import ParameterSpec


def _activate(keep: Value, *gates: Value) -> tuple[Value, ...]:
    """-> (z, f, o, what the step adds to c, what it multiplies c by)"""
    z, f, o = (gate + bias for gate, bias in zip(gates[:3], gates[3:], strict=True))
    z, f = tanh(z), sigmoid(f)
    return z, f, sigmoid(o), (1 - f) * z, kept(keep, f)


def _activate_backward(
    keep: Value, d_h: Value, d_c: Value, c: Value, c_before: Value, z: Value, f: Value, o: Value
) -> tuple[Value, ...]:
    d_f = d_c * (kept(keep, c_before) - z) * f * (1 - f)
    return d_c * (1 - f) * (1 - z * z), d_f, d_h * c * o * (1 - o)


def _add_kept(total: Value, keep: Value, term: Value) -> Value:
    return total + kept(keep, term)


class Qrnn(Layer):
    keys = ("size", "kernel_size", "weight_dropout")
    required_keys = ("size",)
    multiplies_input = True

    def tensors(self) -> dict[str, ParameterSpec]:
        width = self.config.kernel_size * self.input_sizes[0]
        return {
            f"{self.name}.weight": ParameterSpec((3 * self.size, width), width**-0.5),
            f"{self.name}.bias": ParameterSpec((3 * self.size,), width**-0.5),
        }

    def forward(self, context: Context, *inputs: Array) -> tuple[Array, Backward]:
        backend, size, sequences = context.backend, self.size, context.shape.sequences
        name, bias = f"{self.name}.weight", f"{self.name}.bias"
        x, spread_backward = self._kernel_inputs(context, inputs[0])
        weight, transposed = context.weights.operands[name], context.transposed(name)
        if dropping := context.phase is Phase.TRAIN and self.config.weight_dropout > 0:
            rows = backend.array(np.arange(len(weight))[:, None], np.uint32)
            drop = dropper(context, name, self.config.weight_dropout, rows, weight.shape[1])
            weight = drop(
                backend.zeros(3 * size, weight.shape[1], backend.operand_type), context.weights[name]
            )
            transposed = weight.T

        def thirds(array: Array) -> list[Array]:
            return [array[:, start : start + size] for start in range(0, 3 * size, size)]

        # The first `sequences` rows of these are the step before the window.
        cells, factors = (backend.zeros(sequences + context.shape.rows, size) for _ in range(2))
        gates, output, c = context.zeros(3 * size), self.new_output(context), cells[sequences:]
        state = context.state[f"{self.name}.state0"] = backend.zeros(sequences, size)
        z, f, o = thirds(gates)
        backend.matmul(gates, x, transposed)
        backend.map(
            _activate,
            [z, f, o, c, factors[sequences:]],
            context.keep,
            z,
            f,
            o,
            *thirds(context.weights[bias]),
        )
        backend.map(same, cells[:sequences], state)
        backend.scan(cells, factors, sequences)
        backend.map(same, state, cells[-sequences:])
        backend.map(multiply, output, o, c)

        def backward(d_output: Array) -> list[Array]:
            d_c, d_gates, d_x = (
                context.zeros(size),
                context.zeros(3 * size, backend.operand_type),
                context.zeros(x.shape[1]),
            )
            backend.map(multiply, d_c, d_output, o)
            backend.scan(d_c, factors[sequences:], sequences, reverse=True)
            backend.map(
                _activate_backward,
                thirds(d_gates),
                context.keep,
                d_output,
                d_c,
                c,
                cells[:-sequences],
                z,
                f,
                o,
            )
            backend.matmul(d_x, d_gates, weight)
            d_weight = context.linear_gradients(name, bias, d_gates, x)
            if dropping:
                with backend.side_stream():
                    drop(d_weight, d_weight)
            return spread_backward(d_x)

        return output, backward

    def _kernel_inputs(self, context: Context, x: Array) -> tuple[Array, Backward]:
        """Each input, followed by the one before it if the kernel reads that too."""
        backend, sequences, width = context.backend, context.shape.sequences, x.shape[1]
        if self.config.kernel_size == 1:
            return backend.operand(x), lambda d_x: [d_x]
        both, keep, longer = (
            context.zeros(2 * width, backend.operand_type),
            context.keep,
            context.shape.steps > 1,
        )
        last = context.state[f"{self.name}.state1"] = backend.zeros(sequences, width)
        backend.map(same, both[:, :width], x)
        backend.map(kept, both[:sequences, width:], keep[:sequences], last)
        if longer:
            backend.map(kept, both[sequences:, width:], keep[sequences:], x[:-sequences])
        backend.map(same, last, x[-sequences:])

        def backward(d_both: Array) -> list[Array]:
            d_x = context.zeros(width)
            backend.map(same, d_x, d_both[:, :width])
            if longer:
                early = d_x[:-sequences]
                backend.map(_add_kept, early, early, keep[sequences:], d_both[sequences:, width:])
            return [d_x]

        return both, backward
