"""Mixing the network's probabilities with an n-gram model's, word by word."""

import logging

import numpy as np

from rnnlm.corpus.vocab import Vocabulary
from rnnlm.errors import InputError
from rnnlm.formats.arpa import ArpaModel

logger = logging.getLogger("rnnlm")

_UNITS_CHECKED = 1000
_BISECTIONS = 20


def mix(network: np.ndarray, ngram: np.ndarray, weight: float) -> np.ndarray:
    """ln((1 - weight) P_network + weight P_ngram), from natural logs."""
    with np.errstate(divide="ignore"):
        return np.logaddexp(network + np.log(1 - weight), ngram + np.log(weight))


def best_weight(network: np.ndarray, ngram: np.ndarray) -> float:
    """The weight that makes these tokens likeliest. The log likelihood is concave in it."""
    larger = np.maximum(network, ngram)
    network, ngram = np.exp(network - larger), np.exp(ngram - larger)
    gain = ngram - network
    low, high = 0.0, 1.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if (gain / (network + middle * gain)).sum() > 0 else (low, middle)
    return round((low + high) / 2, 4)


def check_mixture(vocabulary: Vocabulary, arpa: ArpaModel, weight: float) -> None:
    """Refuse a mixture that would mean nothing, and warn of a doubtful one."""
    if not 0 <= weight <= 1:
        raise InputError(f"the ARPA weight must be from 0 to 1, not {weight}")
    counts = vocabulary.counts.copy()
    counts[[vocabulary.eos, vocabulary.unk]] = 0
    common = np.argsort(-counts, kind="stable")[:_UNITS_CHECKED]
    unknown = arpa.score([[vocabulary.words[number] for number in common]]).unknown[:-1]
    share = counts[common[unknown]].sum() / max(counts[common].sum(), 1)
    if share <= (0.5 if vocabulary.unit == "word" else 0.1):
        return
    examples = " ".join(vocabulary.words[number] for number in common[unknown][:5])
    if vocabulary.unit != "word":
        raise InputError(
            f"{arpa.path} lacks the model's common units ({examples}): with data.unit = "
            f"{vocabulary.unit!r}, the n-gram model must be over the same units, not over words"
        )
    logger.warning("warning: %s lacks many of the model's common words (%s)", arpa.path, examples)
