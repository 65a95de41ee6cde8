"""A recurrent layer, for any cell. Only the product with the previous h is inside the time loop."""

import numpy as np

from rnnlm.backend.program import Array
from rnnlm.backend.recurrence import Cell, Recurrence
from rnnlm.model.cells import CELLS
from rnnlm.model.dropout import dropper
from rnnlm.model.feedforward import project, sum_into_gradient
from rnnlm.model.layer import Backward, Context, Layer, Phase
from rnnlm.model.parameters import ParameterSpec

LARGEST_PROJECTED_TABLE = 2**25  # elements


class Recurrent(Layer):
    keys = ("size", "weight_dropout")
    required_keys = ("size",)
    multiplies_input = True
    input_table: str | None = None  # set by the graph: the tensor whose rows are the input, outside training

    @property
    def cell(self) -> Cell:
        return CELLS[self.config.type]

    @property
    def bias_names(self) -> list[str]:
        return [f"{self.name}.bias", f"{self.name}.bias_hh"][: self.cell.gate_sets]

    @property
    def state_names(self) -> list[str]:
        return [f"{self.name}.state{index}" for index in range(self.cell.states)]

    def tensors(self) -> dict[str, ParameterSpec]:
        gates, spread = self.cell.gates * self.size, self.size**-0.5
        return {
            f"{self.name}.weight_ih": ParameterSpec((gates, self.input_sizes[0]), spread),
            f"{self.name}.weight_hh": ParameterSpec((gates, self.size), spread),
        } | {name: ParameterSpec((gates,), spread) for name in self.bias_names}

    def _project(self, context: Context, x: Array) -> tuple[Array, Backward]:
        name, gates = f"{self.name}.weight_ih", self.cell.gates * self.size
        if (
            not (context.precompute_inputs and self.input_table)
            or len(self.lexicon) * gates > LARGEST_PROJECTED_TABLE
        ):
            return project(context, name, x)
        table = context.weights.projected_table(self.input_table, name)
        return context.backend.take(table, context.words), lambda d_rows: []

    def forward(self, context: Context, *inputs: Array) -> tuple[Array, Backward]:
        backend, cell, name = context.backend, self.cell, f"{self.name}.weight_hh"
        gates = cell.gates * self.size
        weight = context.weights.operands[name]
        dropping = context.phase is Phase.TRAIN and self.config.weight_dropout > 0
        if dropping:
            rows = backend.array(np.arange(gates)[:, None], np.uint32)
            drop = dropper(context, name, self.config.weight_dropout, rows, self.size)
            with backend.side_stream():
                weight = drop(backend.zeros(gates, self.size, backend.operand_type), context.weights[name])
        from_input, project_backward = self._project(context, inputs[0])
        for state in self.state_names:
            context.state[state] = backend.zeros(context.shape.sequences, self.size)
        recurrence = Recurrence(
            cell=cell,
            sequences=context.shape.sequences,
            weight=weight,
            biases=[context.weights[bias] for bias in self.bias_names],
            keep=context.keep,
            from_input=from_input,
            state=[context.state[state] for state in self.state_names],
            output=self.new_output(context),
            previous=context.zeros(self.size, backend.operand_type),
            saved=None if context.gradients is None else context.zeros(cell.saved * self.size),
        )
        weights_change = dropping or context.gradients is not None
        backend.recur(recurrence, backend.pack(weight.T) if weights_change else context.transposed(name))

        def backward(d_output: Array) -> list[Array]:
            d_gates = [context.zeros(gates, backend.operand_type) for _ in self.bias_names]
            backend.recur_backward(recurrence, d_output, d_gates)
            d_inputs = project_backward(d_gates[0])
            with backend.side_stream():
                d_weight, _ = context.gradient(name)
                backend.matmul(d_weight, d_gates[-1].T, recurrence.previous)
                if dropping:
                    drop(d_weight, d_weight)
            for bias, d_bias_rows in zip(self.bias_names, d_gates, strict=True):
                sum_into_gradient(context, bias, d_bias_rows)
            return d_inputs

        return recurrence.output, backward
