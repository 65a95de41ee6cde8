"""A directed acyclic graph in arrays, worked on a level at a time, so that many lattices go at once."""

from collections.abc import Iterator

import numpy as np


class Dag:
    """A node's level is the number of arcs on the longest path to it, or -1 if a cycle leads to it."""

    def __init__(self, sources: np.ndarray, targets: np.ndarray, nodes: int) -> None:
        self.sources, self.targets = sources, targets
        self._by_source = sources.argsort(kind="stable")
        self.degrees = np.bincount(sources, minlength=nodes)
        self._firsts = self.degrees.cumsum() - self.degrees
        self.levels = np.full(nodes, -1)
        self._layers: list[tuple[np.ndarray, np.ndarray]] = []  # a level's nodes that have arcs, and those
        waiting = np.bincount(targets, minlength=nodes)
        ready = np.flatnonzero(waiting == 0)
        while len(ready):
            self.levels[ready] = len(self._layers)
            _, arcs = self.arcs_from(ready)
            self._layers.append((ready[self.degrees[ready] > 0], arcs))
            reached = targets[arcs]
            np.subtract.at(waiting, reached, 1)
            ready = np.unique(reached[waiting[reached] == 0])

    def arcs_from(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For all the arcs that leave some nodes: the place of each one's node in `nodes`, and the arcs."""
        degrees = self.degrees[nodes]
        places = np.arange(len(nodes)).repeat(degrees)
        shifts = self._firsts[nodes] - (degrees.cumsum() - degrees)
        return places, self._by_source[np.arange(len(places)) + shifts[places]]

    def backwards(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """From the last level to the first: nodes, their arcs, and where each node's begin among those."""
        for nodes, arcs in reversed(self._layers):
            if len(nodes):
                yield nodes, arcs, self.degrees[nodes].cumsum() - self.degrees[nodes]

    def costs_to_end(self, costs: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """The cost of each node's best path to one of the ends, or infinity."""
        remaining = np.full(len(self.levels), np.inf)
        remaining[ends] = 0
        for nodes, arcs, firsts in self.backwards():
            remaining[nodes] = np.minimum.reduceat(costs[arcs] + remaining[self.targets[arcs]], firsts)
        return remaining

    def best_paths(self, costs: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> list[list[int]]:
        """The arcs of the best path from each start, none if it has no path. Of equals, the earliest wins."""
        remaining = self.costs_to_end(costs, ends)
        through = costs + remaining[self.targets]
        on_best = np.flatnonzero((through == remaining[self.sources]) & np.isfinite(through))
        best_arc = np.full(len(remaining), len(costs))
        np.minimum.at(best_arc, self.sources[on_best], on_best)
        paths: list[list[int]] = []
        for node in starts.tolist():
            paths.append([])
            while (arc := best_arc.item(node)) < len(costs):
                paths[-1].append(arc)
                node = self.targets.item(arc)
        return paths
