"""The whole distribution of the next word, a step at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from rnnlm.model.graph import Graph
from rnnlm.model.layer import Phase, Shape
from rnnlm.model.network import Network
from rnnlm.model.parameters import Weights


@dataclass(frozen=True)
class State:
    """The recurrent state of some hypotheses, a row each. `state[rows]` picks, repeats or reorders them."""

    arrays: dict[str, np.ndarray]
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, rows: ArrayLike | slice) -> "State":
        picked = np.atleast_1d(np.arange(self.count)[rows if isinstance(rows, slice) else np.asarray(rows)])
        return State({name: array[picked] for name, array in self.arrays.items()}, len(picked))

    @staticmethod
    def join(states: Sequence["State"]) -> "State":
        """The hypotheses of several states, one after another."""
        arrays = {name: np.concatenate([state.arrays[name] for state in states]) for name in states[0].arrays}
        return State(arrays, sum(map(len, states)))


class Predictor:
    """One step of some sequences, whose state stays on the device unless it is asked for."""

    def __init__(self, graph: Graph, weights: Weights, sequences: int) -> None:
        self.sequences, self._backend = sequences, weights.backend
        self._network = Network(graph, weights, Phase.TEST, Shape(1, sequences))
        with self._backend.record() as self._program:
            self._read = self._network.record_distribution()

    def advance(self, words: ArrayLike, continuing: ArrayLike) -> np.ndarray:
        """Feed each sequence a word, from a zero state unless it is `continuing`. Returns ln P, [B, V]."""
        self._network.batch.inputs[0], self._network.batch.keep[0] = words, continuing
        self._network.feed.send()
        self._program.run()
        return self._read()

    def step(self, words: np.ndarray, state: State | None) -> tuple[np.ndarray, State]:
        """`advance` for the first sequences, from a given state or else from zero."""
        held, used = self._network.context.state, len(words)
        for name, array in state.arrays.items() if state is not None else ():
            self._backend.upload(held[name][:used], array)
        continuing = np.arange(self.sequences) < (0 if state is None else used)
        logprobs = self.advance(np.resize(words, self.sequences), continuing)[:used]
        arrays = {name: self._backend.download(array)[:used] for name, array in held.items()}
        return logprobs, State(arrays, used)
