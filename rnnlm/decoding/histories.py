"""Scores of chosen words after chosen histories, for searches that grow their hypotheses word by word."""

import math
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnlm.corpus.markers import EOS
from rnnlm.corpus.vocab import OOV
from rnnlm.decoding.interpolation import Interpolation
from rnnlm.decoding.pool import Slot
from rnnlm.decoding.spelling import Speller
from rnnlm.errors import InputError


class _Unit(NamedTuple):
    """A unit as each network, and the n-gram model, knows it."""

    scorer: object  # tells the histories of one scorer from another's
    text: str
    ids: tuple[int, ...]
    penalties: tuple[float, ...]
    ngram_key: int
    ngram_penalty: float


class History:
    """Some words. Their state stays on the device, and is freed with the last reference to them.

    The networks read a history's last unit only when a word after it is asked for, which is never for
    most of a search's hypotheses. Within a word of several units, each beginning is a history too.
    """

    __slots__ = (
        "__weakref__",
        "_before",
        "_inside",
        "_logprob",
        "_next",
        "_ngram",
        "_slots",
        "_unit",
        "_whole",
    )

    def __init__(self, before: Any, unit: _Unit, whole: bool = True) -> None:
        self._before = before  # the history without the last unit, until this one has its `_slots`
        self._unit, self._whole = unit, whole  # whether that unit ends a word
        self._slots: list[Slot] = []  # one for each network
        self._logprob = 0.0  # of the last word, or of as much of it as there is
        self._ngram: tuple[int, ...] = ()  # the keys that the n-gram model looks back on
        self._next: dict[str, weakref.ref[History]] = {}  # by word, for as long as the caller keeps them
        self._inside: dict[str, History] = {}  # by unit, within a word


class WordScorer:
    """Get one from `Model.word_scorer`."""

    def __init__(self, models: Interpolation, units: bool = False) -> None:
        self._models, self._pools = models, models.pools
        self._speller = None if units else Speller(self._pools[0].vocabulary)
        self._units: dict[str, _Unit] = {}
        self._spellings: tuple[dict[str, list[_Unit]], ...] = {}, {}  # of later words, and of first ones
        # Roughly how many states a word takes, for searches that bound their memory.
        self.states_a_word = 1 if units or self._pools[0].vocabulary.unit == "word" else 8
        self._mark = object()
        self._end = self._unit(EOS)

    def start(self) -> History:
        """The history before a sentence."""
        history = History(None, self._end)
        history._slots = [Slot(pool, pool.start) for pool in self._pools]
        history._ngram = self._models.arpa.start if self._models.arpa else ()
        return history

    def score(self, history: History, word: str) -> tuple[float, History]:
        """ln P of the word, and the history that ends in it. The word </s> ends the sentence."""
        (logprob,), (after,) = self._extend((history,), (word,))
        return logprob, after

    def score_many(
        self, histories: Sequence[History], words: Sequence[str]
    ) -> tuple[np.ndarray, list[History]]:
        """`score` for each history with its own word, as one batch."""
        if isinstance(words, str) or len(words) != len(histories):
            raise InputError(f"score_many needs a list with one word for each of {len(histories)} histories")
        logprobs, after = self._extend(histories, words)
        return np.array(logprobs, np.float64), after

    def unigram_costs(self, words: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """For look-aheads: each word's cost with no history, and whether that holds a penalty."""
        counts, start = self._pools[0].vocabulary.counts, self.start()
        costs = np.log(counts.sum() / counts)
        spellings = [self._spelling(word, start) for word in words]
        penalties = np.array([sum(min(unit.penalties) for unit in units) for units in spellings])
        self._models.warn_if_many(penalties > 0)
        return [
            sum(costs.item(unit.ids[0]) for unit in units) for units in spellings
        ] + penalties, penalties > 0

    def _extend(
        self, histories: Sequence[History], words: Sequence[str]
    ) -> tuple[list[float], list[History]]:
        with self._pools[0].lock:
            spellings = [*map(self._spelling, words, histories)]
            new: defaultdict[int, list[History]] = defaultdict(list)  # by their unit's place in the word
            results = []
            for history, word, spelling in zip(histories, words, spellings, strict=True):
                kept = history._next.get(word)
                after = kept and kept()
                if after is None and spelling:
                    before = history if len(spelling) == 1 else self._beginning(history, spelling[:-1], new)
                    after = History(before, spelling[-1])
                    history._next[word] = weakref.ref(after)
                    new[len(spelling) - 1].append(after)
                results.append(after or history)
            if new:
                self._score([new[place] for place in sorted(new)])
        pairs = zip(results, spellings, strict=True)
        return [after._logprob if spelling else 0.0 for after, spelling in pairs], results

    def _beginning(self, history: History, units: list[_Unit], new: dict[int, list[History]]) -> History:
        for place, unit in enumerate(units):
            if unit.text not in history._inside:
                history._inside[unit.text] = History(history, unit, whole=False)
                new[place].append(history._inside[unit.text])
            history = history._inside[unit.text]
        return history

    def _score(self, by_place: list[list[History]]) -> None:
        """Give new histories their probabilities. The networks step once for each place in a word."""
        befores = {history: history._before for histories in by_place for history in histories}
        networks = [self._network_logprobs(index, by_place) for index in range(len(self._pools))]
        logprobs, ngram = networks[0], self._ngram_logprobs(befores)
        # With nothing to mix or mend, a decoder's single word is spared NumPy's overhead.
        if len(networks) > 1 or ngram is not None or not math.isfinite(sum(logprobs)):
            logprobs = self._models.combine([*map(np.array, networks)], ngram).tolist()
        for (history, before), logprob in zip(befores.items(), logprobs, strict=True):
            history._logprob = logprob if before._whole else before._logprob + logprob
            before._before = None

    def _network_logprobs(self, index: int, by_place: list[list[History]]) -> list[float]:
        pool, found, others = self._pools[index], {}, []
        for histories in by_place:
            # A history gets its state along with the score of the first unit after it.
            firsts: dict[History, History] = {}
            for history in histories:
                if (
                    len(history._before._slots) > index
                    or firsts.setdefault(history._before, history) is not history
                ):
                    others.append(history)
            if firsts:
                slots, logprobs = pool.step_to_logprobs(
                    [before._before._slots[index].number for before in firsts],
                    [before._unit.ids[index] for before in firsts],
                    [history._unit.ids[index] for history in firsts.values()],
                )
                for (before, history), slot, logprob in zip(firsts.items(), slots, logprobs, strict=True):
                    before._slots.append(Slot(pool, slot))
                    found[history] = logprob
        if others:
            slots = [history._before._slots[index].number for history in others]
            logprobs = pool.logprobs(slots, [history._unit.ids[index] for history in others]).tolist()
            found.update(zip(others, logprobs, strict=True))
        return [
            found[history] - history._unit.penalties[index] for histories in by_place for history in histories
        ]

    def _ngram_logprobs(self, befores: dict[History, History]) -> np.ndarray | None:
        if (arpa := self._models.arpa) is None:
            return None
        ngrams = []
        for history, before in befores.items():
            ngrams.append((*before._ngram, history._unit.ngram_key))
            history._ngram = arpa.start if history._unit is self._end else ngrams[-1][1:]
        return arpa.logprobs(np.array(ngrams, np.uint64)) - [
            history._unit.ngram_penalty for history in befores
        ]

    def _spelling(self, word: str, history: History) -> list[_Unit]:
        if history._unit.scorer is not self._mark:
            raise InputError("this history comes from another scorer")
        first = history._unit is self._end
        spelling = self._spellings[first].get(word)
        if spelling is None:
            units = [word] if word == EOS or self._speller is None else self._speller.units(word, first)
            spelling = self._spellings[first][word] = [*map(self._unit, units)]
        return spelling

    def _unit(self, text: str) -> _Unit:
        if text not in self._units:
            models, ids, penalties = self._models, [], []
            for pool in self._pools:
                (number,) = pool.vocabulary.lookup([text])
                ids.append(pool.vocabulary.unk if number == OOV else number)
                penalties.append(models.unk_penalty * (number == OOV))
            (key,), (unknown,) = models.arpa.keys([text]) if models.arpa else ([0], [False])
            self._units[text] = _Unit(
                self._mark, text, (*ids,), (*penalties,), int(key), models.unk_penalty * unknown
            )
        return self._units[text]
