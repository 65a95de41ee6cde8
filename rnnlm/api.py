"""Trained models on a device, and all that can be asked of them."""

import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, tee
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rnnlm import defaults
from rnnlm.backend.plain import Backend
from rnnlm.config.schema import Mode
from rnnlm.corpus.vocab import OOV
from rnnlm.decoding import prediction
from rnnlm.decoding.histories import WordScorer
from rnnlm.decoding.interpolation import Interpolation
from rnnlm.decoding.lattices.rescoring import LatticeRescorer, RescoredLattice
from rnnlm.decoding.lattices.search import Search
from rnnlm.decoding.lattices.tuning import ErrorCounter, tune_search
from rnnlm.decoding.pool import StatePool
from rnnlm.decoding.prediction import State
from rnnlm.decoding.sampling import Extent, Sampler, draw_texts
from rnnlm.decoding.scoring import Score, Scorer, Surprisal, by_word
from rnnlm.decoding.spelling import Speller
from rnnlm.errors import InputError
from rnnlm.evaluation.cache import Cache
from rnnlm.evaluation.dynamic import Dynamic
from rnnlm.evaluation.evaluator import Evaluator
from rnnlm.evaluation.held_out import Text
from rnnlm.evaluation.perplexity import Evaluation
from rnnlm.evaluation.scoring import Settings
from rnnlm.evaluation.text import evaluate_texts
from rnnlm.formats.arpa import ArpaModel
from rnnlm.formats.lattices.lattice import Lattice
from rnnlm.formats.nbest import References
from rnnlm.model.file import SavedModel
from rnnlm.model.layer import Shape
from rnnlm.model.parameters import Weights

SENTENCES_A_GROUP = 4096

_LATTICES = "this takes lattices from rnnlm.read_lattices"


class Ensemble:
    """Models whose probabilities are averaged, unit by unit. Get one from `rnnlm.load`.

    Threads may share it, and then take turns on the device.
    """

    def __init__(
        self, models: Sequence[SavedModel], backend: Backend, weights: Sequence[float] | None = None
    ) -> None:
        if len({(saved.vocabulary.unit, saved.vocabulary.sentencepiece_model) for saved in models}) != 1:
            raise InputError("to be mixed, models need the same data.unit, and the same pieces if any")
        if any(
            saved.vocabulary.markers.meanings != models[0].vocabulary.markers.meanings for saved in models
        ):
            raise InputError(
                "these models cannot be mixed: a spelling such as <UNK> or <eos> is a marker to one of them, "
                "and ordinary text to another"
            )
        self.backend, self.vocabulary = backend, models[0].vocabulary
        self.model_weights = None if weights is None else _shares(weights, len(models))
        self.members = [(saved, _uploaded(saved, backend)) for saved in models]
        self._lock = threading.RLock()
        self._pools = [StatePool(*member, self._lock) for member in self.members]

    def score(
        self,
        sentences: Iterable[str],
        *,
        mode: Mode = "sentence",
        unk_penalty: float = defaults.UNK_PENALTY,
        arpa: ArpaModel | None = None,
        arpa_weight: float = defaults.ARPA_WEIGHT,
    ) -> list[float]:
        """ln P of each sentence, with its </s>: from a fresh state, or in stream mode from the last one's."""
        remaining = iter(_not_a_string(sentences, "score takes a list of sentences"))
        groups = iter(lambda: [*islice(remaining, SENTENCES_A_GROUP)], [])
        scored = self.score_groups(
            groups, mode=mode, unk_penalty=unk_penalty, arpa=arpa, arpa_weight=arpa_weight
        )
        return [score.logprob for group in scored for score in group]

    def score_groups(
        self,
        groups: Iterable[Sequence[str]],
        *,
        mode: Mode = "sentence",
        unk_penalty: float = defaults.UNK_PENALTY,
        arpa: ArpaModel | None = None,
        arpa_weight: float = defaults.ARPA_WEIGHT,
    ) -> Iterator[list[Score]]:
        """`score`, unit by unit, for a stream: each group is answered before the next is asked for."""
        usage = "score_groups takes lists of sentences"
        scorer, in_a_row = Scorer(self.interpolation(unk_penalty, arpa, arpa_weight)), _is_stream(mode)
        return (
            scorer([*map(self.vocabulary.split, _not_a_string(sentences, usage))], in_a_row)
            for sentences in _not_a_string(groups, usage)
        )

    def surprisals(self, sentences: Iterable[str], **options: Any) -> list[list[Surprisal]]:
        """Each word's surprisal, and each </s>'s, with no penalty. The options are those of `score`."""
        return next(
            self.surprisal_groups([[*_not_a_string(sentences, "surprisals takes sentences")]], **options)
        )

    def surprisal_groups(
        self, groups: Iterable[Sequence[str]], **options: Any
    ) -> Iterator[list[list[Surprisal]]]:
        """`surprisals` for a stream, as `score_groups` is `score`."""
        speller, (scored, written) = Speller(self.vocabulary), tee(groups)
        for scores, sentences in zip(
            self.score_groups(scored, unk_penalty=0, **options), written, strict=True
        ):
            yield [
                by_word(score, speller.words(sentence), self.unknown(score.units))
                for score, sentence in zip(scores, sentences, strict=True)
            ]

    def unknown(self, units: Sequence[str]) -> list[bool]:
        """Whether each unit is outside the vocabulary, or in a mixture any one of the vocabularies."""
        return [
            OOV in ids for ids in zip(*(pool.vocabulary.lookup(units) for pool in self._pools), strict=True)
        ]

    def word_scorer(
        self,
        *,
        units: bool = False,
        unk_penalty: float = defaults.UNK_PENALTY,
        arpa: ArpaModel | None = None,
        arpa_weight: float = defaults.ARPA_WEIGHT,
    ) -> WordScorer:
        """For decoders that ask for one word at a time, or with `units` for one piece or character."""
        return WordScorer(self.interpolation(unk_penalty, arpa, arpa_weight), units)

    def rescore_lattices(
        self, lattices: Iterable[Lattice], search: Search | None = None, **options: Any
    ) -> Iterator[RescoredLattice]:
        """The result for each lattice from `read_lattices`, in order. The options are those of `score`."""
        batches = self.lattice_rescorer(**options).batches(
            _not_a_string(lattices, _LATTICES), search or Search()
        )
        return (result for batch in batches for result in batch.results())

    def tune_lattices(
        self,
        lattices: Iterable[Lattice],
        references: str | Path,
        search: Search | None = None,
        **options: Any,
    ) -> Search:
        """The search, with the weights that make the fewest errors on a file of references."""
        rescorer = self.lattice_rescorer(**options)
        counter = ErrorCounter(References(references, rescorer.markers), rescorer.markers)
        return tune_search(rescorer, [*_not_a_string(lattices, _LATTICES)], search or Search(), counter)

    def lattice_rescorer(self, *, mode: Mode = "sentence", **options: Any) -> LatticeRescorer:
        return LatticeRescorer(self.word_scorer(**options), self.vocabulary.markers, _is_stream(mode))

    def perplexity(
        self,
        text: Text,
        *,
        mode: Mode | None = None,
        ids: bool | None = False,
        temperature: float | None = None,
        dynamic: Dynamic | bool = False,
        cache: Cache | bool = False,
        arpa: ArpaModel | None = None,
        arpa_weight: float | None = defaults.ARPA_WEIGHT,
        tune: Text | None = None,
    ) -> Evaluation:
        """Evaluate a file, or a list of sentences, after choosing the numbers that are None on `tune`.

        Without `tune`, an `arpa_weight` of None finds the best for the text itself.
        """
        settings = Settings(
            mode=mode,
            ids=ids,
            temperature=temperature,
            dynamic=Dynamic() if dynamic is True else dynamic or None,
            cache=Cache() if cache is True else cache or None,
            model_weights=self.model_weights,
            arpa=arpa,
            arpa_weight=arpa_weight,
        )
        with self._lock:
            if tune is None and arpa is not None and arpa_weight is None:
                return next(evaluate_texts(self.members, [], settings, text, only_arpa_weight=True))
            return next(evaluate_texts(self.members, [text], settings, tune))

    def interpolation(self, unk_penalty: float, arpa: ArpaModel | None, arpa_weight: float) -> Interpolation:
        """What the scorers in `rnnlm.decoding` are made from."""
        if arpa is not None and not isinstance(arpa, ArpaModel):
            raise TypeError("arpa takes an ArpaModel, such as rnnlm.ArpaModel(path)")
        return Interpolation(self._pools, self.model_weights, unk_penalty, arpa, arpa_weight)


class Model(Ensemble):
    """One model, which can also give whole distributions and draw from them."""

    def __init__(self, saved: SavedModel, backend: Backend) -> None:
        super().__init__([saved], backend)
        self.saved, self._pool = saved, self._pools[0]

    def sample(
        self,
        count: int = 1,
        *,
        prompt: str = "",
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        max_length: int = defaults.SAMPLE_LENGTH,
        length: int | None = None,
    ) -> list[str]:
        """Draw sentences that begin with `prompt`, each to its </s> or for `max_length` more units.

        Given a `length`, draw passages of that many units, across line ends.
        """
        sampler = Sampler(temperature, top_k, top_p)
        return [*self.sample_stream(count, sampler, prompt, seed, max_length, length)]

    def sample_stream(
        self,
        count: int,
        sampler: Sampler,
        prompt: str,
        seed: int | None,
        max_length: int,
        length: int | None = None,
    ) -> Iterator[str]:
        """The texts of `sample`, each as soon as it is done."""
        extent = Extent(
            max_length if length is None else length, length is not None, self.saved.mode == "stream"
        )
        if count < 0 or extent.units < 1 or (seed or 0) < 0:
            raise InputError("sampling needs a count and a seed from 0 up, and a length from 1 up")
        return draw_texts(self._pool, sampler, prompt, count, extent, seed)

    def encode(self, sentence: str) -> list[int]:
        """The ids of a sentence's units, without </s>."""
        return self.vocabulary.encode(self.vocabulary.split(sentence))

    def start(self) -> tuple[np.ndarray, State]:
        """ln P of each first word, [1, V], and the state of that one empty hypothesis."""
        return prediction.start(self._pool)

    def step(self, ids: ArrayLike, state: State) -> tuple[np.ndarray, State]:
        """Extend each hypothesis by a word. Returns ln P of the next, [hypotheses, V], and the state."""
        return prediction.step(self._pool, ids, state)


def _uploaded(saved: SavedModel, backend: Backend) -> Weights:
    weights = Weights(backend, saved.graph.tensors)
    weights.upload(saved.tensors)
    if backend.xp is np:
        saved.tensors.update(weights.download(copy=False))  # which frees the copies that were read
    Evaluator(saved.graph, weights, Shape(4, 8)).verify()
    return weights


def _shares(weights: Sequence[float], models: int) -> tuple[float, ...]:
    if len(weights) != models:
        raise InputError(f"there must be one weight for each model, not {len(weights)} for {models}")
    if not (min(weights) >= 0 and 0 < sum(weights) < math.inf):
        raise InputError(f"the models' weights must be numbers from 0 up, and not all 0: {[*weights]}")
    return tuple(weight / sum(weights) for weight in weights)


def _is_stream(mode: Mode) -> bool:
    if mode not in ("sentence", "stream"):
        raise InputError(f"the mode must be sentence or stream, not {mode!r}")
    return mode == "stream"


def _not_a_string[Item](items: Iterable[Item], usage: str) -> Iterable[Item]:
    """A string would pass for a list of its letters."""
    if isinstance(items, str | bytes):
        raise TypeError(f"{usage}, not one string")
    return items
