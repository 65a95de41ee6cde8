"""A trained model on a device, and all that can be asked of it."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
from numpy.typing import ArrayLike

from rnnlm import defaults
from rnnlm.backend.plain import Backend
from rnnlm.config.schema import Mode
from rnnlm.corpus.text import split_words
from rnnlm.decoding.prediction import Predictor, State
from rnnlm.decoding.sampling import Sampler, draw_sentences
from rnnlm.decoding.scoring import Score, Scorer
from rnnlm.decoding.trie import SLOTS, TrieScorer
from rnnlm.errors import InputError
from rnnlm.evaluation.dynamic import Dynamic
from rnnlm.evaluation.evaluator import Evaluator
from rnnlm.evaluation.mixing import check_mixture
from rnnlm.evaluation.text import Evaluation, Text, evaluate
from rnnlm.formats.arpa import ArpaModel
from rnnlm.model.file import SavedModel
from rnnlm.model.layer import Shape
from rnnlm.model.parameters import Weights

SAMPLING_SEQUENCES = 32
STEP_SEQUENCES = 256


class Model:
    """Get one from `rnnlm.load`. It reuses its buffers, so give each thread its own."""

    def __init__(self, saved: SavedModel, backend: Backend) -> None:
        self.saved, self.backend, self.vocabulary = saved, backend, saved.vocabulary
        self._weights = weights = Weights(backend, saved.graph.tensors)
        weights.upload(saved.tensors)
        Evaluator(saved.graph, weights, Shape(4, 8)).verify()
        self._trie = TrieScorer(saved, weights)
        self._predictors = functools.cache(lambda sequences: Predictor(saved.graph, weights, sequences))

    def score(
        self,
        sentences: Iterable[str],
        *,
        unk_penalty: float = defaults.UNK_PENALTY,
        arpa: ArpaModel | None = None,
        arpa_weight: float = defaults.ARPA_WEIGHT,
    ) -> list[float]:
        """ln P of each sentence, with its </s>, each from a fresh state."""
        if isinstance(sentences, str):
            raise TypeError("score takes a list of sentences, not one string")
        remaining = iter(sentences)
        groups = iter(lambda: [*islice(remaining, SLOTS)], [])
        scored = self.score_groups(groups, unk_penalty=unk_penalty, arpa=arpa, arpa_weight=arpa_weight)
        return [score.logprob for group in scored for score in group]

    def score_groups(
        self,
        groups: Iterable[Sequence[str]],
        *,
        unk_penalty: float = defaults.UNK_PENALTY,
        arpa: ArpaModel | None = None,
        arpa_weight: float = defaults.ARPA_WEIGHT,
    ) -> Iterator[list[Score]]:
        """`score`, word by word, for a stream: each group is answered before the next is asked for."""
        scorer = Scorer(self._trie, self.vocabulary, unk_penalty, arpa, arpa_weight)
        return (scorer([*map(split_words, sentences)]) for sentences in groups)

    def perplexity(
        self,
        text: Text,
        *,
        mode: Mode | None = None,
        dynamic: Dynamic | bool = False,
        arpa: ArpaModel | None = None,
        arpa_weight: float | None = defaults.ARPA_WEIGHT,
    ) -> Evaluation:
        """Evaluate a file, or a list of sentences. An `arpa_weight` of None finds the best for this text."""
        if mode not in (None, "sentence", "stream"):
            raise InputError(f"the mode must be sentence or stream, not {mode!r}")
        if arpa is not None:
            check_mixture(self.vocabulary, arpa, arpa_weight or 0.0)
        settings = Dynamic() if dynamic is True else dynamic or None
        return evaluate(self.saved, self._weights, text, mode or self.saved.mode, settings, arpa, arpa_weight)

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
    ) -> list[str]:
        """Draw sentences that begin with `prompt`, each to its </s> or for `max_length` more units."""
        return [*self.sample_stream(count, Sampler(temperature, top_k, top_p), prompt, seed, max_length)]

    def sample_stream(
        self, count: int, sampler: Sampler, prompt: str, seed: int | None, max_length: int
    ) -> Iterator[str]:
        """The sentences of `sample`, each as soon as it is done."""
        if count < 0 or max_length < 1 or (seed or 0) < 0:
            raise InputError("sampling needs a count and a seed from 0 up, and a length from 1 up")
        predictor = self._predictor(min(count, SAMPLING_SEQUENCES))
        words = split_words(prompt)
        return draw_sentences(predictor, self.vocabulary, sampler, words, count, max_length, seed)

    def encode(self, sentence: str) -> list[int]:
        """The ids of a sentence's units, without </s>."""
        return self.vocabulary.encode(split_words(sentence))

    def start(self) -> tuple[np.ndarray, State]:
        """ln P of each first word, [1, V], and the state of that one empty hypothesis."""
        return self._predictor(1).step(np.array([self.vocabulary.eos]), None)

    def step(self, ids: ArrayLike, state: State) -> tuple[np.ndarray, State]:
        """Extend each hypothesis by a word. Returns ln P of the next, [hypotheses, V], and the state."""
        words = np.atleast_1d(ids)
        if words.shape != (len(state),) or words.dtype.kind not in "iu":
            raise InputError(f"step needs one word id for each of the state's {len(state)} hypotheses")
        if words.min() < 0 or words.max() >= len(self.vocabulary):
            raise InputError(f"word ids must be from 0 to {len(self.vocabulary) - 1}")
        if len(words) <= STEP_SEQUENCES:
            return self._predictor(len(words)).step(words, state)
        parts = [slice(first, first + STEP_SEQUENCES) for first in range(0, len(words), STEP_SEQUENCES)]
        logprobs, states = zip(*(self.step(words[part], state[part]) for part in parts), strict=True)
        return np.concatenate(logprobs), State.join(states)

    def _predictor(self, sequences: int) -> Predictor:
        return self._predictors(1 << max(sequences - 1, 0).bit_length())
