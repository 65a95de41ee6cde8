"""Choosing each utterance's hypothesis by a weighted sum of costs, and finding good weights."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rnnlm.decoding.word_errors import WordErrors
from rnnlm.errors import InputError
from rnnlm.formats.nbest import NbestLists

# In units of the weight at which a cost counts for as much as the fixed one.
_COARSE = np.append(0, 2.0 ** np.arange(-7, 8))
_FINE = np.array([0.7, 0.85, 0.95, 1, 1.05, 1.2, 1.4])


class Weights(NamedTuple):
    costs: tuple[float, ...]
    lm: float
    word_penalty: float

    def flat(self) -> list[float]:
        return [*self.costs, self.lm, self.word_penalty]


class Rescorer:
    def __init__(self, lists: NbestLists, costs: Sequence[np.ndarray], logprobs: Sequence[float]) -> None:
        self.lists = lists
        words = [len(sentence.split()) for sentence in lists.sentences]
        self.costs = np.array([*costs, np.negative(logprobs), words], np.float64)

    def choose(self, weights: Weights) -> np.ndarray:
        """Each utterance's row with the lowest total. Of equals, the first pass's earliest wins."""
        # Not a matrix product, whose rounding may differ between equal columns.
        with np.errstate(all="ignore"):
            totals = (np.array(weights.flat())[:, None] * self.costs).sum(axis=0)
        if not np.isfinite(totals).all():
            raise InputError(f"the weighted costs are not finite under the weights {weights.flat()}")
        starts = self.lists.starts
        lowest = np.flatnonzero(totals == np.minimum.reduceat(totals, starts).repeat(self.lists.sizes))
        return lowest[lowest.searchsorted(starts)]

    def spreads(self) -> np.ndarray:
        """How much each cost typically varies within an utterance."""
        starts = self.lists.starts
        ranges = np.maximum.reduceat(self.costs, starts, 1) - np.minimum.reduceat(self.costs, starts, 1)
        return np.array([np.median(row[row > 0]) if row.any() else 1.0 for row in ranges])


def total_errors(rescorer: Rescorer, errors: WordErrors, weights: Weights) -> dict[str, int]:
    starts = rescorer.lists.starts
    return {
        "first pass": int(errors.counts[starts].sum()),
        "rescored": int(errors.counts[rescorer.choose(weights)].sum()),
        "oracle": int(np.minimum.reduceat(errors.counts, starts).sum()),
    }


def tune_weights(rescorer: Rescorer, errors: WordErrors, start: Weights) -> Weights:
    """Search grids over two weights at a time, since they trade off. Never worse than `start`.

    Only the weights' ratios matter, so the first stays as it is.
    """

    def weights_of(values: list[float]) -> Weights:
        return Weights(tuple(values[:-2]), *values[-2:])

    def wrong(values: list[float]) -> int:
        return int(errors.counts[rescorer.choose(weights_of(values))].sum())

    best, spreads = start.flat(), rescorer.spreads()
    coarse = [_COARSE * (abs(best[0]) or 1) * spreads[0] / spread for spread in spreads]
    # A file whose weight is negative holds scores, not costs. The word penalty may have either sign.
    coarse = [np.copysign(grid, weight) for grid, weight in zip(coarse, best, strict=True)]
    coarse[-1] = np.append(coarse[-1], -coarse[-1][1:])
    free = range(1, len(best))
    fewest, before = wrong(best), None
    while fewest != before:
        before = fewest
        for chosen in itertools.combinations(free, min(2, len(free))):
            for fine in (False, True):
                grids = [best[index] * _FINE if fine else coarse[index] for index in chosen]
                for point in itertools.product(*grids):
                    trial = best.copy()
                    for index, value in zip(chosen, point, strict=True):
                        # Short enough to print exactly.
                        trial[index] = float(f"{value + 0.0:.3g}")
                    if (count := wrong(trial)) < fewest:
                        best, fewest = trial, count
    return weights_of(best)
