"""A model's weights, and whatever else has their shapes, each set in one flat block of memory."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from rnnlm.arithmetic import round_up
from rnnlm.backend.formula import same, zero
from rnnlm.backend.plain import Backend
from rnnlm.backend.program import Array, Program
from rnnlm.model.input_table import InputTable

Kind = Literal["vector", "matrix", "table"]
KINDS: tuple[Kind, ...] = ("vector", "matrix", "table")
FLAT_WIDTH = 8192


@dataclass(frozen=True)
class ParameterSpec:
    """A parameter's shape, as in the model file, and how it starts."""

    shape: tuple[int, ...]
    spread: float = 0.0  # uniform within this distance of `centre`
    centre: float | np.ndarray = 0.0
    sparse: bool = False  # has a row for each word, and a training step uses only some

    @property
    def kind(self) -> Kind:
        return "vector" if len(self.shape) == 1 else "table" if self.sparse else "matrix"

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return (1, self.shape[0]) if len(self.shape) == 1 else (self.shape[0], self.shape[1])


def initial_values(tensors: Mapping[str, ParameterSpec], seed: int) -> dict[str, np.ndarray]:
    values = {}
    for name, tensor in tensors.items():
        drawn = np.random.default_rng([seed, zlib.crc32(name.encode())]).random(tensor.shape, np.float32)
        drawn *= 2 * tensor.spread
        drawn += tensor.centre - tensor.spread
        values[name] = drawn
    return values


class Arena:
    """One array for each tensor. `flat` spans them all, so an optimiser needs one pass."""

    def __init__(self, backend: Backend, tensors: Mapping[str, ParameterSpec], dtype: Any = None) -> None:
        self.backend, self.tensors = backend, tensors
        starts, end = {}, 0
        self._rows: dict[Kind, tuple[int, int]] = {}
        for kind in KINDS:
            first = end
            for name, tensor in tensors.items():
                if tensor.kind == kind:
                    starts[name] = end
                    end += backend.extent(*tensor.matrix_shape)
            end = round_up(end, FLAT_WIDTH)
            self._rows[kind] = first // FLAT_WIDTH, end // FLAT_WIDTH
        memory = backend.allocate(end, dtype or backend.real)
        self.flat = memory.reshape(-1, FLAT_WIDTH)
        self._arrays = {
            name: backend.carve(memory[starts[name] :], *tensors[name].matrix_shape) for name in tensors
        }

    def __getitem__(self, name: str) -> Array:
        return self._arrays[name]

    def span(self, kind: Kind) -> Array:
        """The rows of `flat` that hold the tensors of one kind."""
        return self.flat[slice(*self._rows[kind])]

    def download(self, copy: bool = True) -> dict[str, np.ndarray]:
        """Without `copy`, the arrays may be views, which change with the next step."""
        fetch = self.backend.download if copy or not isinstance(self.flat, np.ndarray) else np.asarray
        return {name: fetch(self[name]).reshape(tensor.shape) for name, tensor in self.tensors.items()}

    def upload(self, values: Mapping[str, np.ndarray]) -> None:
        for name, array in self._arrays.items():
            self.backend.upload(array, values[name].reshape(array.shape))


class Weights(Arena):
    """The weights, with the copies that products read."""

    def __init__(self, backend: Backend, tensors: Mapping[str, ParameterSpec]) -> None:
        super().__init__(backend, tensors)
        self._packed: dict[str, Any] = {}
        self._input_tables: dict[str, InputTable] = {}
        self._copiers: list[Program] = []
        self.operands: Arena = self
        if backend.operand_type != backend.real:
            self.operands = Arena(backend, tensors, backend.operand_type)
            with backend.record() as rounding:
                backend.map(same, self.operands.flat, self.flat)
            self._copiers.append(rounding)

    def packed_transpose(self, name: str) -> Any:
        """The tensor's transpose, packed once for programs that do not change the weights."""
        if name not in self._packed:
            with self.backend.record() as copier:
                self._packed[name] = self.backend.pack(self.operands[name].T)
            copier.run()
            self._copiers.append(copier)
        return self._packed[name]

    def input_table(self, embedding: str, name: str) -> InputTable:
        """Of embedding @ tensor.T, for such programs too."""
        if name not in self._input_tables:
            factors = self.operands[embedding], self.packed_transpose(name)
            self._input_tables[name] = InputTable(self.backend, *factors, len(self[name]))
        return self._input_tables[name]

    def refresh(self) -> None:
        """Bring the copies up to date after the weights have changed."""
        for copier in self._copiers:
            copier.run()
        for table in self._input_tables.values():
            table.clear()

    def upload(self, values: Mapping[str, np.ndarray]) -> None:
        super().upload(values)
        self.refresh()


class Gradients(Arena):
    """The first contribution to a tensor overwrites it, so that nothing has to be cleared between steps."""

    def __init__(self, backend: Backend, tensors: Mapping[str, ParameterSpec]) -> None:
        super().__init__(backend, tensors)
        self._written: set[str] = set()

    def target(self, name: str) -> tuple[Array, bool]:
        """Return where a contribution goes, and whether it must be added to what is there."""
        accumulate = name in self._written
        self._written.add(name)
        return self[name], accumulate

    def add_rows(self, name: str, ids: Array, rows: Array) -> None:
        """Contribute to the rows of a matrix, or the elements of a vector, that `ids` names."""
        kind = self.tensors[name].kind
        gradient, accumulate = self.target(name)
        if not accumulate:
            with self.backend.side_stream():
                self.backend.map(zero, gradient)
        self.backend.scatter(gradient.T if kind == "vector" else gradient, ids, rows, accumulate=True)

    def finish(self) -> None:
        """Follows the last contribution."""
