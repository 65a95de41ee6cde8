"""What a layer is, and what it is told.

Shapes: T steps, B sequences, N = T * B rows in time order, V words.
"""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from rnnlm.backend.plain import Backend
from rnnlm.backend.program import Array
from rnnlm.config.schema import LayerConfig
from rnnlm.model.input_table import InputTable
from rnnlm.model.parameters import Gradients, ParameterSpec, Weights
from rnnlm.reader import Batch

Backward = Callable[[Array], list[Array]]  # from the output's gradient to each input's


class Phase(enum.Enum):
    TRAIN = "train"
    VALIDATION = "validation"
    TEST = "test"


@dataclass(frozen=True)
class Shape:
    """A window's size. A worker has `sequences` of the batch's `all_sequences`, from `first_sequence` on."""

    steps: int
    sequences: int
    first_sequence: int = 0
    other_sequences: int = 0

    @property
    def rows(self) -> int:
        return self.steps * self.sequences

    @property
    def all_sequences(self) -> int:
        return self.sequences + self.other_sequences


@dataclass
class Context:
    """The buffers that the layers share while one window's program is recorded."""

    backend: Backend
    weights: Weights
    gradients: Gradients | None
    phase: Phase
    shape: Shape
    fed: dict[str, Array]
    words: Array  # [N, 1]
    targets: Array  # [N, 1]
    keep: Array  # [N, 1]: 0 where the state is reset before the step
    mask: Array  # [N, 1]: 0 on padding
    logprob: Array  # [N, 1], out: ln P(target)
    precompute_inputs: bool  # fixed weights will score so much text that an InputTable pays
    input_tables: list[InputTable] = field(default_factory=list)  # those that the program reads
    state: dict[str, Array] = field(default_factory=dict)  # [B, size] each, carried from window to window
    values: dict[str, Array] = field(default_factory=dict)  # each layer's output

    def zeros(self, columns: int, dtype: Any = None) -> Array:
        return self.backend.zeros(self.shape.rows, columns, dtype)

    def transposed(self, name: str) -> Any:
        """A weight's transpose, as the right-hand side of a product."""
        return (
            self.weights.packed_transpose(name) if self.gradients is None else self.weights.operands[name].T
        )

    def gradient(self, name: str) -> tuple[Array, bool]:
        assert self.gradients is not None
        return self.gradients.target(name)

    def linear_gradients(self, weight: str, bias: str | None, d_y: Array, x: Array) -> Array:
        """Of the named tensors in y = x @ weight.T + bias, from operands. Returns the weight's."""
        d_weight, adding = self.gradient(weight)
        if bias is None:
            with self.backend.side_stream():
                self.backend.matmul(d_weight, d_y.T, x, adding)
        else:
            d_bias, adding_bias = self.gradient(bias)
            self.backend.linear_gradients(d_weight, d_bias, d_y, x, (adding, adding_bias))
        return d_weight

    def gate_gradients(self, layer: str, d_gates: Array, x: Array, h: Array) -> Array:
        """Of a layer whose gates are x @ weight_ih.T + h @ weight_hh.T + bias. Returns weight_hh's."""
        *d_weights, d_bias = (
            self.gradient(f"{layer}.{name}")[0] for name in ("weight_hh", "weight_ih", "bias")
        )
        self.backend.gate_gradients(d_weights, d_bias, d_gates, (h, x))
        return d_weights[0]

    def add_gradient_rows(self, name: str, ids: Array, rows: Array) -> None:
        assert self.gradients is not None
        self.gradients.add_rows(name, ids, rows)


@dataclass(frozen=True)
class Lexicon:
    """What layers need to know of the vocabulary."""

    counts: np.ndarray
    class_starts: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.counts)


class Layer:
    keys: ClassVar[tuple[str, ...]] = ()  # the optional config keys that this type takes
    required_keys: ClassVar[tuple[str, ...]] = ()
    many_inputs: ClassVar[bool] = False
    multiplies_input: ClassVar[bool] = False  # reads its input only as the operand of products

    def __init__(self, config: LayerConfig, input_sizes: Sequence[int], lexicon: Lexicon) -> None:
        self.config, self.name = config, config.name
        self.input_sizes, self.lexicon = input_sizes, lexicon
        self.size = config.size or input_sizes[0]
        self.table: str | None = None  # the tensor with a row for each word that it reads, if any
        self.only_multiplied = False  # set by the graph: the output may be rounded to an operand at once

    def tensors(self) -> dict[str, ParameterSpec]:
        """The layer's parameters, by their full names."""
        return {}

    def rows_used(self, batch: Batch, fed: dict[str, np.ndarray]) -> np.ndarray:
        """The rows of `table` that a training step uses. `fed` has the step's random choices."""
        raise NotImplementedError

    def most_rows_used(self, tokens: int) -> int | None:
        """For a batch of this size. None if the layer multiplies by the whole table."""
        return None

    def forward(self, context: Context, *inputs: Array) -> tuple[Array, Backward]:
        raise NotImplementedError

    def new_output(self, context: Context) -> Array:
        return context.zeros(self.size, context.backend.operand_type if self.only_multiplied else None)
