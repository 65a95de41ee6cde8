"""Word errors on lattices, and the weights that make the fewest."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from msgspec.structs import asdict

from rnnlm.corpus.markers import Markers
from rnnlm.decoding.lattices.batch import SENTENCE_END, LatticeBatch
from rnnlm.decoding.lattices.rescoring import LatticeRescorer, SearchedBatch
from rnnlm.decoding.lattices.search import Search
from rnnlm.decoding.rescoring import Candidates, tune_weights
from rnnlm.decoding.word_errors import edit_distance
from rnnlm.errors import InputError
from rnnlm.formats.lattices.lattice import Lattice
from rnnlm.formats.nbest import References, spoken_words
from rnnlm.formats.weights import LatticeWeights

MOST_SEARCHES = 4
# Around the present weights: factors on the acoustic scale and the LM weight, and steps of the word penalty.
_NEIGHBOURS = [*itertools.product((0.6, 1, 1.6), (0.5, 1, 1.6), (-1.5, 0, 1.5))]


class ErrorCounter:
    def __init__(self, references: References, markers: Markers) -> None:
        self._references, self._markers = references, markers

    def errors(self, lattice: Lattice, words: list[str]) -> int:
        return edit_distance(self._reference(lattice), spoken_words(" ".join(words).split(), self._markers))

    def totals(self, searched: SearchedBatch, rescored: Sequence[list[str]]) -> Counter[str]:
        lattices = searched.batch.lattices
        return Counter(
            {
                "first pass": sum(map(self.errors, lattices, searched.first_pass_words())),
                "rescored": sum(map(self.errors, lattices, rescored)),
                "oracle": self._oracle_errors(searched.batch),
            }
        )

    def _reference(self, lattice: Lattice) -> list[str]:
        return self._references.of([lattice.utterance], lattice.file)[0]

    def _oracle_errors(self, batch: LatticeBatch) -> int:
        """Levenshtein's table, from each node to the end against each number of a reference's last words."""
        references, dag = [*map(self._reference, batch.lattices)], batch.dag
        numbers: dict[str, int] = {}
        spoken = np.array(
            [numbers.setdefault(word, len(numbers)) for word in self._markers.canonical([*batch.spellings])]
        )
        lengths = np.array([*map(len, references)])
        backwards = np.full((len(references), lengths.max()), -1)
        for row, reference in zip(backwards, references, strict=True):
            row[: len(reference)] = [numbers.get(word, -1) for word in reversed(reference)]

        columns = np.arange(lengths.max() + 1, dtype=np.float32)
        table = np.full((len(dag.levels), len(columns)), np.inf, np.float32)
        table[batch.ends] = columns
        for nodes, arcs, firsts in dag.backwards():
            after, words = table[dag.targets[arcs]], batch.words[arcs, None]
            after[np.isinf(batch.graph[arcs]) | np.isinf(batch.acoustic[arcs])] = np.inf
            through = after + (words > SENTENCE_END)
            matched = after[:, :-1] + (spoken[words] != backwards[batch.lattice_of_arc[arcs]])
            np.minimum(through[:, 1:], matched, out=through[:, 1:])
            # Less its column, a deletion costs nothing, so deletions are a running minimum.
            table[nodes] = (
                np.minimum.accumulate(np.minimum.reduceat(through, firsts) - columns, axis=1) + columns
            )
        fewest = table[batch.starts, lengths]
        return int(np.where(np.isinf(fewest), lengths, fewest).sum())


def tune_search(
    rescorer: LatticeRescorer, lattices: Sequence[Lattice], search: Search, counter: ErrorCounter
) -> Search:
    """Tune on the paths that win near the present weights, and search again, since pruning depends on them.

    Only the errors of real searches decide, so the result is never worse than the start.
    """
    if not lattices:
        raise InputError("there is no lattice to tune on")
    weights = search.weights(next((x for x in lattices if len(x.arcs)), lattices[0]))
    has_lm_scores = any(lattice.has_lm_scores for lattice in lattices)
    paths: dict[Lattice, dict[tuple[float, ...], int]] = {lattice: {} for lattice in lattices}
    tried: dict[LatticeWeights, int] = {}
    while weights not in tried and len(tried) < MOST_SEARCHES:
        tried[weights] = 0
        for searched in rescorer.batches(lattices, replace(search, **asdict(weights))):
            tried[weights] += sum(
                counter.errors(result.lattice, result.words) for result in searched.results()
            )
            _collect_paths(searched, weights, counter, paths)
        weights = _best_weights([found for found in paths.values() if found], weights, has_lm_scores)
    return replace(search, **asdict(min(tried, key=tried.__getitem__)))


def _collect_paths(
    searched: SearchedBatch,
    weights: LatticeWeights,
    counter: ErrorCounter,
    paths: dict[Lattice, dict[tuple[float, ...], int]],
) -> None:
    """Add each lattice's winners under neighbouring weights: from a path's four costs to its errors."""
    batch, origins = searched.batch, searched.expanded.origins
    costs = np.array(
        [
            batch.graph[origins],
            searched.expanded.changes,
            batch.acoustic[origins],
            batch.words[origins] > SENTENCE_END,
        ]
    )
    for scale, lm_factor, step in _NEIGHBOURS:
        near = [1, weights.lm_weight * lm_factor, weights.acoustic_scale * scale, weights.word_penalty + step]
        for lattice, path in zip(batch.lattices, searched.best_paths(near @ costs), strict=True):
            if path and (totals := tuple(costs[:, path].sum(axis=1).tolist())) not in paths[lattice]:
                paths[lattice][totals] = counter.errors(lattice, batch.path_words(origins[path]))


def _best_weights(
    paths: list[dict[tuple[float, ...], int]], start: LatticeWeights, has_lm_scores: bool
) -> LatticeWeights:
    if not paths:
        return start
    # Without graph costs, it is the LM weight that stays as it is.
    first = 0 if has_lm_scores else 1
    costs = np.array([totals for found in paths for totals in found]).T
    errors = np.array([count for found in paths for count in found.values()])
    weights = [1.0, start.lm_weight, start.acoustic_scale, start.word_penalty]
    weights[first:] = tune_weights(
        Candidates(costs[first:], np.array([*map(len, paths)])), errors, weights[first:]
    )
    return LatticeWeights(acoustic_scale=weights[2], lm_weight=weights[1], word_penalty=weights[3])
