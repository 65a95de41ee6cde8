"""The score of each sentence: from a fresh state, less the penalty on unknown words, mixed with n-grams."""

import logging
import math
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from rnnlm.corpus.text import EOS
from rnnlm.corpus.vocab import OOV, Vocabulary
from rnnlm.decoding.trie import TrieScorer
from rnnlm.errors import InputError
from rnnlm.evaluation.mixing import check_mixture, mix
from rnnlm.formats.arpa import LOWEST_LOG10, ArpaModel

logger = logging.getLogger("rnnlm")

REMEMBERED_TOKENS = 2**20
_MANY_UNKNOWN = 50


class Score(NamedTuple):
    """Natural logs. `units` ends with </s>, and `logprobs` has an entry for each of them."""

    logprob: float
    units: list[str]
    logprobs: np.ndarray


class Scorer:
    """Scores group after group. Recent sentences are remembered, so a repeat is equal to the last digit."""

    def __init__(
        self,
        trie: TrieScorer,
        vocabulary: Vocabulary,
        unk_penalty: float,
        arpa: ArpaModel | None,
        arpa_weight: float,
    ) -> None:
        if not 0 <= unk_penalty <= 1e30:
            raise InputError(f"the penalty on unknown words must be a number from 0 up, not {unk_penalty}")
        if arpa is not None:
            check_mixture(vocabulary, arpa, arpa_weight)
        self._trie, self._vocabulary, self._unk_penalty = trie, vocabulary, unk_penalty
        self._arpa, self._arpa_weight = arpa, arpa_weight
        self._recent: dict[bytes, np.ndarray] = {}
        self._older: dict[bytes, np.ndarray] = {}
        self._recent_tokens = 0
        self._warned = False

    def __call__(self, sentences: Sequence[list[str]]) -> list[Score]:
        """Each sentence is its words, as `split_words` gives them."""
        if not sentences:
            return []
        units = [[*self._vocabulary.units(words), EOS] for words in sentences]
        ends = np.cumsum([*map(len, units)])
        spans = [*map(slice, [0, *ends[:-1].tolist()], ends.tolist())]
        ids = np.array(self._vocabulary.lookup(chain.from_iterable(units)), np.int32)
        unknown = ids == OOV
        ids[unknown] = self._vocabulary.unk
        if not self._warned and unknown.sum() > max(len(ids) / 2, _MANY_UNKNOWN):
            logger.warning("warning: the model knows few of these words: does their case match its text's?")
            self._warned = True

        logprobs = self._network_logprobs([ids[span].tobytes() for span in spans])
        logprobs -= self._unk_penalty * unknown
        if self._arpa is not None:
            ngram = self._arpa.score([sentence[:-1] for sentence in units])
            logprobs = mix(logprobs, ngram.logprobs - self._unk_penalty * ngram.unknown, self._arpa_weight)
        totals = np.add.reduceat(logprobs, np.append(0, ends[:-1])).tolist()
        return [*map(Score, totals, units, map(logprobs.__getitem__, spans))]

    def _network_logprobs(self, sentences: list[bytes]) -> np.ndarray:
        if self._recent_tokens > REMEMBERED_TOKENS:
            self._older, self._recent, self._recent_tokens = self._recent, {}, 0
        wanted = {sentence for sentence in sentences if sentence not in self._recent}
        found = {sentence: self._older[sentence].copy() for sentence in wanted if sentence in self._older}
        found |= self._trie.logprobs([*wanted.difference(found)])
        self._recent |= found
        self._recent_tokens += sum(map(len, found.values()))

        logprobs = np.concatenate([self._recent[sentence] for sentence in sentences], dtype=np.float64)
        if (overflowed := ~np.isfinite(logprobs)).any():
            logger.warning("warning: the model's state overflowed; those words get the lowest probability")
            logprobs[overflowed] = LOWEST_LOG10 * math.log(10)
        return logprobs
