"""A recurrent layer, for any cell. Only the product with the previous h is inside the time loop."""

import numpy as np

from rnnlm.backend.program import Array
from rnnlm.backend.recurrence import Cell, Recurrence
from rnnlm.model.cells import CELLS
from rnnlm.model.dropout import dropper
from rnnlm.model.feedforward import project, sum_into_gradient
from rnnlm.model.layer import Backward, Layer, Phase, Window
from rnnlm.model.parameters import Tensor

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

    def tensors(self) -> dict[str, Tensor]:
        gates, spread = self.cell.gates * self.size, self.size**-0.5
        return {
            f"{self.name}.weight_ih": Tensor((gates, self.input_sizes[0]), spread),
            f"{self.name}.weight_hh": Tensor((gates, self.size), spread),
        } | {name: Tensor((gates,), spread) for name in self.bias_names}

    def _project(self, window: Window, x: Array) -> tuple[Array, Backward]:
        name, gates = f"{self.name}.weight_ih", self.cell.gates * self.size
        if not (window.bulk and self.input_table) or len(self.lexicon) * gates > LARGEST_PROJECTED_TABLE:
            return project(window, name, x)
        table = window.weights.projected_table(self.input_table, name)
        return window.backend.take(table, window.words), lambda d_rows: []

    def forward(self, window: Window, *inputs: Array) -> tuple[Array, Backward]:
        backend, cell, name = window.backend, self.cell, f"{self.name}.weight_hh"
        gates = cell.gates * self.size
        weight = window.weights.operands[name]
        dropping = window.phase is Phase.TRAIN and self.config.weight_dropout > 0
        if dropping:
            rows = backend.array(np.arange(gates)[:, None], np.uint32)
            drop = dropper(window, name, self.config.weight_dropout, rows, self.size)
            with backend.aside():
                weight = drop(backend.zeros(gates, self.size, backend.operand_type), window.weights[name])
        from_input, project_backward = self._project(window, inputs[0])
        for state in self.state_names:
            window.state[state] = backend.zeros(window.shape.lanes, self.size)
        recurrence = Recurrence(
            cell=cell,
            lanes=window.shape.lanes,
            weight=weight,
            biases=[window.weights[bias] for bias in self.bias_names],
            keep=window.keep,
            from_input=from_input,
            state=[window.state[state] for state in self.state_names],
            output=self.new_output(window),
            previous=window.zeros(self.size, backend.operand_type),
            saved=None if window.gradients is None else window.zeros(cell.saved * self.size),
        )
        weights_change = dropping or window.gradients is not None
        backend.recur(recurrence, backend.pack(weight.T) if weights_change else window.transposed(name))

        def backward(d_output: Array) -> list[Array]:
            d_gates = [window.zeros(gates, backend.operand_type) for _ in self.bias_names]
            backend.recur_backward(recurrence, d_output, d_gates)
            d_inputs = project_backward(d_gates[0])
            with backend.aside():
                d_weight, _ = window.gradient(name)
                backend.matmul(d_weight, d_gates[-1].T, recurrence.previous)
                if dropping:
                    drop(d_weight, d_weight)
            for bias, d_bias_rows in zip(self.bias_names, d_gates, strict=True):
                sum_into_gradient(window, bias, d_bias_rows)
            return d_inputs

        return recurrence.output, backward
