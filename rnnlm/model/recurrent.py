"""A recurrent layer, for any cell."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rnnlm.backend.program import Array
from rnnlm.backend.recurrence import FusedRecurrence, Projection, Recurrence, room_to_save
from rnnlm.config.schema import LayerConfig
from rnnlm.errors import InputError
from rnnlm.model import input_table
from rnnlm.model.cells import CELLS
from rnnlm.model.dropout import dropper
from rnnlm.model.layer import Backward, Context, Layer, Lexicon, Phase
from rnnlm.model.parameters import ParameterSpec
from rnnlm.model.projected_lstm import ProjectedLstm


class Recurrent(Layer):
    """`units` is the number of cells, and `size` that of the output: the same, unless it is projected."""

    keys = ("size", "proj_size", "weight_dropout")
    required_keys = ("size",)
    multiplies_input = True
    embedding: str | None = None  # set by the graph: the tensor whose rows are the input, outside training

    def __init__(self, config: LayerConfig, input_sizes: Sequence[int], lexicon: Lexicon) -> None:
        super().__init__(config, input_sizes, lexicon)
        if config.proj_size and config.type != "lstm":
            raise InputError(
                f"layer '{self.name}': proj_size is for lstm cells, and this one is {config.type}"
            )
        self.cell = CELLS[config.type]
        self.units, self.size = self.size, config.proj_size or self.size

    @property
    def bias_names(self) -> list[str]:
        return [f"{self.name}.bias", f"{self.name}.bias_hh"][: self.cell.gate_sets]

    @property
    def state_names(self) -> list[str]:
        return [f"{self.name}.state{index}" for index in range(self.cell.states)]

    def tensors(self) -> dict[str, ParameterSpec]:
        gates, spread = self.cell.gates * self.units, self.units**-0.5
        shapes: dict[str, tuple[int, ...]] = {
            f"{self.name}.weight_ih": (gates, self.input_sizes[0]),
            f"{self.name}.weight_hh": (gates, self.size),
        }
        shapes |= dict.fromkeys(self.bias_names, (gates,))
        if self.config.proj_size:
            shapes[f"{self.name}.weight_hr"] = self.size, self.units
        return {name: ParameterSpec(shape, spread) for name, shape in shapes.items()}

    def _recurrence(self, context: Context, **buffers: Any) -> Recurrence:
        if self.config.proj_size:
            return ProjectedLstm(context, f"{self.name}.weight_hr", **buffers)
        return FusedRecurrence(**buffers)

    def _projection(self, context: Context, x: Array) -> tuple[Projection, Array]:
        """How to get the gates from the input, and the input as it is multiplied."""
        backend, name, gates = context.backend, f"{self.name}.weight_ih", self.cell.gates * self.units
        words = len(self.lexicon)
        has_room = input_table.capacity(words, gates) >= min(words, context.shape.rows)
        if not (context.precompute_inputs and self.embedding and has_room):
            x, weight = backend.operand(x), context.transposed(name)
            return lambda out, rows: backend.matmul(out, x[rows], weight), x
        context.input_tables.append(table := context.weights.input_table(self.embedding, name))
        places = backend.take(table.places, context.words)
        return lambda out, rows: backend.gather(out, table.rows, places[rows]), x

    def forward(self, context: Context, *inputs: Array) -> tuple[Array, Backward]:
        backend, cell, name = context.backend, self.cell, f"{self.name}.weight_hh"
        gates = cell.gates * self.units
        weight = context.weights.operands[name]
        dropping = context.phase is Phase.TRAIN and self.config.weight_dropout > 0
        if dropping:
            rows = backend.array(np.arange(gates)[:, None], np.uint32)
            drop = dropper(context, name, self.config.weight_dropout, rows, self.size)
            with backend.side_stream():
                weight = drop(backend.zeros(gates, self.size, backend.operand_type), context.weights[name])
        project, x = self._projection(context, inputs[0])
        sequences = context.shape.sequences
        by_step = context.gradients is None and backend.projects_by_step(sequences)
        from_input = backend.zeros(sequences if by_step else context.shape.rows, gates)
        if not by_step:
            project(from_input, slice(None))
        for index, state in enumerate(self.state_names):
            context.state[state] = backend.zeros(sequences, self.units if index else self.size)
        weights_change = dropping or context.gradients is not None
        recurrence = self._recurrence(
            context,
            cell=cell,
            sequences=sequences,
            weight=weight,
            transposed_weight=backend.pack(weight.T) if weights_change else context.transposed(name),
            biases=[context.weights[bias] for bias in self.bias_names],
            keep=context.keep,
            from_input=from_input,
            project=project if by_step else None,
            state=[context.state[state] for state in self.state_names],
            output=self.new_output(context),
            previous=context.zeros(self.size, backend.operand_type),
            saved=None if context.gradients is None else room_to_save(backend, cell, from_input),
        )
        backend.recur(recurrence)

        def backward(d_output: Array) -> list[Array]:
            d_gates = recurrence.new_gate_gradients(backend)
            backend.recur_backward(recurrence, d_output, d_gates)
            d_x, weight_ih, h = context.zeros(x.shape[1]), f"{self.name}.weight_ih", recurrence.previous
            backend.matmul(d_x, d_gates[0], context.weights.operands[weight_ih])
            if cell.separate:
                context.linear_gradients(weight_ih, self.bias_names[0], d_gates[0], x)
                d_weight = context.linear_gradients(name, self.bias_names[1], d_gates[1], h)
            else:
                d_weight = context.gate_gradients(self.name, d_gates[0], x, h)
            if dropping:
                with backend.side_stream():
                    drop(d_weight, d_weight)
            return [d_x]

        return recurrence.output, backward
