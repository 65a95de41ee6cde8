"""Mixing models' probabilities word by word, and finding the weights to mix them with. Logs are natural."""

import logging
from collections.abc import Sequence

import numpy as np

from rnnlm.corpus.vocab import Vocabulary
from rnnlm.errors import InputError
from rnnlm.formats.arpa import ArpaModel

logger = logging.getLogger("rnnlm")

_UNITS_CHECKED = 1000
_BISECTIONS = 20
_MOST_EM_STEPS = 1000
_ONLINE_WEIGHTS = np.array([0, 0.01, 0.02, 0.04, 0.07, 0.1, 0.15, 0.2, 0.3, 0.45, 0.6, 0.75, 0.9, 0.99])


def mix(first: np.ndarray, second: np.ndarray, weight: float | np.ndarray) -> np.ndarray:
    """ln((1 - weight) P_first + weight P_second)."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.logaddexp(first + np.log(1 - weight), second + np.log(weight))


def mix_many(logprobs: Sequence[np.ndarray], weights: Sequence[float] | None) -> np.ndarray:
    """The log of the weighted mean. None stands for equal weights."""
    shares = np.array(weights or [1.0] * len(logprobs))
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.logaddexp.reduce(np.array(logprobs) + np.log(shares / shares.sum())[:, None])


class OnlineMixture:
    """Mixes a second model in, with a weight that it learns from the tokens already scored.

    It is the Bayesian average of several fixed weights, so it is exactly normalised. Half of the prior is on
    weight 0, so a whole text's ln P is never more than ln 2 below the first model's.
    """

    def __init__(self) -> None:
        self._log_posterior = np.log(np.where(_ONLINE_WEIGHTS == 0, 0.5, 0.5 / (len(_ONLINE_WEIGHTS) - 1)))

    def __call__(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        so_far = self._log_posterior + mix(first[:, None], second[:, None], _ONLINE_WEIGHTS).cumsum(axis=0)
        with np.errstate(invalid="ignore"):
            totals = np.logaddexp.reduce(so_far, axis=1)
            self._log_posterior = so_far[-1] - totals[-1]
            return np.diff(totals, prepend=0.0)


def best_weight(first: np.ndarray, second: np.ndarray) -> float:
    """The weight for `mix` that makes these tokens likeliest. The log likelihood is concave in it."""
    larger = np.maximum(first, second)
    first, second = np.exp(first - larger), np.exp(second - larger)
    gain = second - first
    low, high = 0.0, 1.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if (gain / (first + middle * gain)).sum() > 0 else (low, middle)
    return round((low + high) / 2, 4)


def best_weights(logprobs: Sequence[np.ndarray]) -> np.ndarray:
    """The same for `mix_many`, by expectation maximisation."""
    odds = np.exp(np.array(logprobs) - np.max(logprobs, axis=0), dtype=np.float64)
    weights = np.full(len(odds), 1 / len(odds))
    for _ in range(_MOST_EM_STEPS):
        growth = (odds / (weights @ odds)).mean(axis=1)
        weights *= growth
        if growth.max() < 1 + 1e-6:  # which bounds the perplexity's ratio to the best
            break
    return weights


def check_mixture(vocabulary: Vocabulary, arpa: ArpaModel, weight: float) -> None:
    """Refuse a mixture that would mean nothing, and warn of a doubtful one."""
    if not 0 <= weight <= 1:
        raise InputError(f"the ARPA weight must be from 0 to 1, not {weight}")
    if vocabulary.unit == "byte":
        raise InputError("a model of bytes cannot be mixed with an n-gram model")
    counts = vocabulary.counts.copy()
    counts[[vocabulary.eos, vocabulary.unk, *vocabulary.reserved]] = 0
    common = np.argsort(-counts, kind="stable")[:_UNITS_CHECKED]
    unknown = arpa.score([[vocabulary.names[number] for number in common]]).unknown[:-1]
    share = counts[common[unknown]].sum() / max(counts[common].sum(), 1)
    if share <= (0.5 if vocabulary.unit == "word" else 0.1):
        return
    examples = " ".join(vocabulary.names[number] for number in common[unknown][:5])
    if vocabulary.unit != "word":
        raise InputError(
            f"{arpa.path} lacks the model's common units ({examples}): with data.unit = "
            f"{vocabulary.unit!r}, the n-gram model must be over the same units, not over words"
        )
    logger.warning("warning: %s lacks many of the model's common words (%s)", arpa.path, examples)
