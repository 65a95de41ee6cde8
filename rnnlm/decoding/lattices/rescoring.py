"""From a stream of lattices to their best paths and their rescored forms."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from rnnlm.corpus.markers import Markers
from rnnlm.decoding.histories import History, WordScorer
from rnnlm.decoding.lattices.batch import SENTENCE_END, LatticeBatch
from rnnlm.decoding.lattices.dag import Dag
from rnnlm.decoding.lattices.search import PushForward, Search
from rnnlm.formats.lattices.lattice import END, Expansion, Lattice
from rnnlm.formats.weights import LatticeWeights

# A batch ends at whichever it reaches first.
LATTICES_A_BATCH = 128
ARCS_A_BATCH = 2**19


@dataclass(frozen=True)
class RescoredLattice:
    """`words` are the best path's, and `cost` is its total: infinite if the lattice has no path."""

    utterance: str
    words: list[str]
    cost: float
    weights: LatticeWeights
    lattice: Lattice = field(repr=False)
    expansion: Expansion = field(repr=False)

    def encode(self) -> bytes:
        """The rescored lattice, in the format that it came in."""
        return self.lattice.encode(self.expansion, self.weights)


class SearchedBatch:
    """A batch after its search: a graph of states, whose arcs have the new model's costs."""

    def __init__(self, batch: LatticeBatch, search: Search, scorer: WordScorer, start: History) -> None:
        walk = PushForward(batch, search, scorer)
        self.batch, self.expanded = batch, walk.run(start)
        self.weights, self.last_history, self._first_pass = walk.weights, walk.last_history, walk.first_pass
        sources, targets, origins, changes, nodes = self.expanded
        self._dag = Dag(sources, targets, len(nodes))
        self._ends = np.flatnonzero(np.isin(nodes, batch.ends))
        self._added = walk.lm_weights[origins] * changes

    def best_paths(self, costs: np.ndarray) -> list[list[int]]:
        """Each lattice's best path under some costs of the expanded arcs."""
        return self._dag.best_paths(costs, np.arange(len(self.weights)), self._ends)

    def first_pass_words(self) -> list[list[str]]:
        batch = self.batch
        return [*map(batch.path_words, batch.dag.best_paths(self._first_pass, batch.starts, batch.ends))]

    def results(self) -> list[RescoredLattice]:
        batch, origins = self.batch, self.expanded.origins
        costs = self._first_pass[origins] + self._added
        # Pruning leaves dead ends.
        alive = np.flatnonzero(np.isfinite(self._dag.costs_to_end(costs, self._ends))[self.expanded.targets])
        alive = alive[
            np.lexsort((origins[alive], self.expanded.sources[alive], batch.lattice_of_arc[origins[alive]]))
        ]
        by_lattice = np.split(
            alive, np.bincount(batch.lattice_of_arc[origins[alive]], minlength=len(self.weights)).cumsum()
        )
        results = []
        for number, (lattice, path) in enumerate(zip(batch.lattices, self.best_paths(costs), strict=True)):
            words, cost = batch.path_words(origins[path]), float(costs[path].sum()) if path else np.inf
            expansion = self._expansion(number, by_lattice[number])
            results.append(
                RescoredLattice(lattice.utterance, words, cost, self.weights[number], lattice, expansion)
            )
        return results

    def _expansion(self, number: int, arcs: np.ndarray) -> Expansion:
        batch, origins = self.batch, self.expanded.origins[arcs]
        states, sources = np.unique(self.expanded.sources[arcs], return_inverse=True)
        targets = np.where(
            batch.words[origins] == SENTENCE_END, END, states.searchsorted(self.expanded.targets[arcs])
        )
        return Expansion(
            sources, targets, origins - batch.first_arcs[number], batch.graph[origins] + self._added[arcs]
        )


@dataclass(frozen=True)
class LatticeRescorer:
    scorer: WordScorer
    markers: Markers
    in_a_row: bool  # each lattice starts from the state after the one before's best path

    def batches(self, lattices: Iterable[Lattice], search: Search) -> Iterator[SearchedBatch]:
        start = self.scorer.start()
        most = 1 if self.in_a_row or search.exact else LATTICES_A_BATCH // self.scorer.states_a_word
        for group in _groups(lattices, most):
            searched = SearchedBatch(
                LatticeBatch(group, self.markers, search.ignore), search, self.scorer, start
            )
            start = (searched.last_history or start) if self.in_a_row else self.scorer.start()
            yield searched


def _groups(lattices: Iterable[Lattice], most: int) -> Iterator[list[Lattice]]:
    group, arcs = [], 0
    for lattice in lattices:
        group.append(lattice)
        arcs += len(lattice.arcs)
        if len(group) == most or arcs >= ARCS_A_BATCH:
            yield group
            group, arcs = [], 0
    if group:
        yield group
