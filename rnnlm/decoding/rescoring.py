"""Choosing each utterance's hypothesis by a weighted sum of costs, and finding good weights."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rnnlm.decoding.scoring import Scorer
from rnnlm.errors import InputError
from rnnlm.formats.nbest import NbestLists

_SENTENCES_AT_ONCE = 4096
# In units of the weight at which a cost counts for as much as the fixed one.
_COARSE = np.append(0, 2.0 ** np.arange(-7, 8))
_FINE = np.array([0.7, 0.85, 0.95, 1, 1.05, 1.2, 1.4])


@dataclass(frozen=True)
class Candidates:
    """Hypotheses in columns, utterance after utterance. The last of their costs is the number of words."""

    costs: np.ndarray  # [kinds of cost, hypotheses]
    sizes: np.ndarray  # each utterance's number of hypotheses

    @property
    def starts(self) -> np.ndarray:
        return self.sizes.cumsum() - self.sizes

    def choose(self, weights: Sequence[float]) -> np.ndarray:
        """Each utterance's hypothesis with the lowest total. Of equals, the earliest wins."""
        # Not a matrix product, whose rounding may differ between equal columns.
        with np.errstate(all="ignore"):
            totals = (np.array(weights)[:, None] * self.costs).sum(axis=0)
        if not np.isfinite(totals).all():
            raise InputError(f"the weighted costs are not finite under the weights {[*weights]}")
        starts = self.starts
        lowest = np.flatnonzero(totals == np.minimum.reduceat(totals, starts).repeat(self.sizes))
        return lowest[lowest.searchsorted(starts)]

    def spreads(self) -> np.ndarray:
        """How much each cost typically varies within an utterance."""
        starts = self.starts
        ranges = np.maximum.reduceat(self.costs, starts, 1) - np.minimum.reduceat(self.costs, starts, 1)
        return np.array([np.median(row[row > 0]) if row.any() else 1.0 for row in ranges])


def score_lists(
    scorer: Scorer, lists: NbestLists, first_pass: Sequence[np.ndarray], carrying: Sequence[float] | None
) -> Candidates:
    """The costs are the first pass's, -ln P and the number of words.

    With weights as `carrying`, each utterance starts from the state after the one before's winner under them.
    """
    costs = np.array([*first_pass, np.zeros(len(lists.words)), [*map(len, lists.spoken)]], np.float64)
    starts = lists.starts.tolist() if carrying else range(0, len(lists.words), _SENTENCES_AT_ONCE)
    for rows in itertools.starmap(slice, itertools.pairwise([*starts, len(lists.words)])):
        sentences = lists.words[rows]
        costs[-2, rows] = [-score.logprob for score in scorer(sentences)]
        if carrying:
            (winner,) = Candidates(costs[:, rows], np.array([len(sentences)])).choose(carrying)
            scorer([sentences[winner]], in_a_row=True)
    return Candidates(costs, lists.sizes)


def tune_weights(candidates: Candidates, errors: np.ndarray, start: Sequence[float]) -> list[float]:
    """Search grids over two weights at a time, since they trade off. Never worse than `start`.

    Only the weights' ratios matter, so the first stays as it is.
    """

    def wrong(weights: list[float]) -> int:
        return int(errors[candidates.choose(weights)].sum())

    best, spreads = [*start], candidates.spreads()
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
    return best
