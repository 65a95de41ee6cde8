"""What a score is made of: one or more networks, perhaps an n-gram model, and a penalty on unknown words."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rnnlm.decoding.pool import StatePool
from rnnlm.errors import InputError
from rnnlm.evaluation.mixing import check_mixture, mix
from rnnlm.formats.arpa import LOWEST_LOG10, ArpaModel

logger = logging.getLogger("rnnlm")

_MANY_UNKNOWN = 50


@dataclass
class Interpolation:
    pools: Sequence[StatePool]  # one for each network
    weights: Sequence[float] | None  # they add up to 1; None is even
    unk_penalty: float
    arpa: ArpaModel | None
    arpa_weight: float
    _warned: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.unk_penalty <= 1e30:
            raise InputError(
                f"the penalty on unknown words must be a number from 0 up, not {self.unk_penalty}"
            )
        if self.arpa is not None:
            check_mixture(self.pools[0].vocabulary, self.arpa, self.arpa_weight)

    def warn_if_many(self, unknown: np.ndarray) -> None:
        """Given a flag for each of some words. It warns only once."""
        if not self._warned and unknown.sum() > max(len(unknown) / 2, _MANY_UNKNOWN):
            logger.warning("warning: the model knows few of these words: does their case match its text's?")
            self._warned = True

    def combine(self, networks: Sequence[np.ndarray], ngram: np.ndarray | None) -> np.ndarray:
        """Each unit's ln P, from each model's own, whose penalties are already off."""
        finite = [*map(_finite, networks)]
        logprobs = finite[0]
        if len(finite) > 1:
            weights = self.weights or [1 / len(finite)] * len(finite)
            pairs = zip(finite, weights, strict=True)
            logprobs = np.logaddexp.reduce([own + math.log(weight) for own, weight in pairs if weight])
        return logprobs if ngram is None else mix(logprobs, ngram, self.arpa_weight)


def _finite(logprobs: np.ndarray) -> np.ndarray:
    if math.isfinite(logprobs.sum()):
        return logprobs
    logger.warning("warning: the model's state overflowed; those words get the lowest probability")
    return np.where(np.isfinite(logprobs), logprobs, LOWEST_LOG10 * math.log(10))
