"""The score of each sentence, and of each of its units."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rnnlm.corpus.markers import EOS
from rnnlm.corpus.vocab import OOV
from rnnlm.decoding.interpolation import Interpolation
from rnnlm.decoding.pool import Slot, StatePool
from rnnlm.decoding.trie import sentence_logprobs, stream_logprobs

REMEMBERED_TOKENS = 2**20


class Score(NamedTuple):
    """Natural logs. `units` ends with </s>, and `logprobs` has an entry for each of them."""

    logprob: float
    units: list[str]
    logprobs: np.ndarray


class Surprisal(NamedTuple):
    word: str
    surprisal: float  # in bits, with a word's pieces added up
    oov: bool


def by_word(score: Score, words: list[tuple[str, int]], unknown: list[bool]) -> list[Surprisal]:
    """Each word comes with its number of units, and `unknown` has a flag for each unit."""
    bits, surprisals, end = (0.0 - score.logprobs / math.log(2)).tolist(), [], 0
    for word, size in words:
        start, end = end, end + size
        surprisals.append(Surprisal(word, math.fsum(bits[start:end]), any(unknown[start:end])))
    return surprisals


class _NetworkScorer:
    """One network's scores. Recent sentences are remembered, so a repeat is equal to the last digit."""

    def __init__(self, pool: StatePool) -> None:
        self.pool, self._start = pool, Slot(pool, pool.start)
        self._recent: dict[bytes, np.ndarray] = {}
        self._older: dict[bytes, np.ndarray] = {}
        self._recent_tokens = 0

    def side_by_side(self, sentences: list[bytes]) -> np.ndarray:
        if self._recent_tokens > REMEMBERED_TOKENS:
            self._older, self._recent, self._recent_tokens = self._recent, {}, 0
        wanted = {sentence for sentence in sentences if sentence not in self._recent}
        found = {sentence: self._older[sentence].copy() for sentence in wanted if sentence in self._older}
        found |= sentence_logprobs(self.pool, self._start.number, [*wanted.difference(found)])
        self._recent |= found
        self._recent_tokens += sum(map(len, found.values()))
        return np.concatenate([self._recent[sentence] for sentence in sentences])

    def in_a_row(self, ids: np.ndarray) -> np.ndarray:
        """Whatever is scored next starts from the state after these."""
        logprobs, after = stream_logprobs(self.pool, self._start.number, ids)
        self._start = Slot(self.pool, after)
        self._recent, self._older, self._recent_tokens = {}, {}, 0
        return logprobs


class Scorer:
    """Scores group after group of sentences. Each sentence is its words, as `Vocabulary.split` gives them."""

    def __init__(self, models: Interpolation) -> None:
        self._models, self._networks = models, [*map(_NetworkScorer, models.pools)]

    def __call__(self, sentences: Sequence[list[str]], in_a_row: bool = False) -> list[Score]:
        """Each from the present state, unless they come `in_a_row`, which also moves that state on."""
        if not sentences:
            return []
        models = self._models
        units = [[*models.pools[0].vocabulary.units(words), EOS] for words in sentences]
        ends = np.cumsum([*map(len, units)])
        spans = [*map(slice, [0, *ends[:-1].tolist()], ends.tolist())]
        networks = []
        for network in self._networks:
            vocabulary = network.pool.vocabulary
            ids = np.array(vocabulary.lookup(itertools.chain.from_iterable(units)), np.int32)
            unknown = ids == OOV
            ids[unknown] = vocabulary.unk
            models.warn_if_many(unknown)
            if in_a_row:
                logprobs = network.in_a_row(ids)
            else:
                logprobs = network.side_by_side([ids[span].tobytes() for span in spans])
            networks.append(logprobs - models.unk_penalty * unknown)
        ngram = None
        if models.arpa is not None:
            ngram, unknown = models.arpa.score([sentence[:-1] for sentence in units])
            ngram -= models.unk_penalty * unknown
        logprobs = models.combine(networks, ngram)
        totals = np.add.reduceat(logprobs, np.append(0, ends[:-1])).tolist()
        return [*map(Score, totals, units, map(logprobs.__getitem__, spans))]
