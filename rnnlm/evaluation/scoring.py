"""How `eval` gets a token's probability.

Each network is tempered, and may learn as it goes. The networks are mixed with each other, then with their
caches, and last with an n-gram model.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from rnnlm import defaults
from rnnlm.arithmetic import ceil_div
from rnnlm.config.schema import Mode
from rnnlm.corpus.tokens import TokenFile
from rnnlm.corpus.vocab import OOV, Vocabulary
from rnnlm.errors import InputError
from rnnlm.evaluation.cache import Cache, NeuralCache
from rnnlm.evaluation.dynamic import Dynamic, DynamicScorer
from rnnlm.evaluation.evaluator import Scores
from rnnlm.evaluation.mixing import OnlineMixture, mix, mix_many
from rnnlm.evaluation.perplexity import PASSAGE_TOKENS, Passage
from rnnlm.evaluation.static import BATCH_TOKENS, StaticScorer
from rnnlm.formats.arpa import ArpaModel
from rnnlm.model.file import SavedModel, build_graph
from rnnlm.model.outputs.classes import ClassOutput
from rnnlm.model.outputs.softmax import WordLogits
from rnnlm.model.parameters import Weights

# A cache needs a vector for each token of a passage.
SHORT_PASSAGE_TOKENS = 2**16

Member = tuple[SavedModel, Weights]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A number that is None, here or in `dynamic` or `cache`, has its default, and tuning may choose it."""

    mode: Mode | None = None
    ids: bool | None = None
    temperature: float | None = None
    dynamic: Dynamic | None = None
    cache: Cache | None = None
    model_weights: tuple[float, ...] | None = None
    arpa: ArpaModel | None = None
    arpa_weight: float | None = None

    def __post_init__(self) -> None:
        if self.mode not in (None, "sentence", "stream"):
            raise InputError(f"the mode must be sentence or stream, not {self.mode!r}")
        if self.temperature is not None and not 0 < self.temperature < math.inf:
            raise InputError(f"the temperature must be a number above 0, not {self.temperature}")

    @property
    def ngram_share(self) -> float:
        return defaults.ARPA_WEIGHT if self.arpa_weight is None else self.arpa_weight

    @property
    def passage_tokens(self) -> int:
        if not (self.dynamic or self.cache):
            return PASSAGE_TOKENS
        multiple = math.lcm(BATCH_TOKENS, self.dynamic.window if self.dynamic else 1)
        return ceil_div(SHORT_PASSAGE_TOKENS, multiple) * multiple


class NetworkScorer:
    """One model's scores for the passages of a text, which has `vocabulary`'s ids."""

    def __init__(self, member: Member, vocabulary: Vocabulary, text: TokenFile, settings: Settings) -> None:
        saved, weights = _tempered(member, settings.temperature or 1.0)
        self._own_ids = np.arange(len(vocabulary), dtype=np.int32)
        if saved.vocabulary.words != vocabulary.words:
            self._own_ids[:] = saved.vocabulary.lookup(vocabulary.names)
            if OOV in self._own_ids or len(saved.vocabulary) != len(vocabulary):
                raise InputError("the models have different vocabularies, so their mixture has no perplexity")
        self.feature_size = saved.graph.output.input_sizes[0] if settings.cache else 0
        static = StaticScorer(saved.graph, weights, text, settings.mode or saved.mode)
        self._scorer = DynamicScorer(static, settings.dynamic) if settings.dynamic else static

    def __call__(self, passage: Passage) -> Scores:
        own = passage._replace(inputs=self._own_ids[passage.inputs], targets=self._own_ids[passage.targets])
        scores = Scores(own, self.feature_size)
        self._scorer.fill(scores)
        return scores


class Combiner:
    """From the networks' scores of each passage in turn to the final ones. `ngram` has the whole text's."""

    def __init__(self, settings: Settings, ngram: np.ndarray | None) -> None:
        self._settings, self._ngram = settings, ngram
        self._caches: list[NeuralCache] = []
        self._cache_mixture = OnlineMixture()

    def __call__(self, networks: Sequence[Scores]) -> np.ndarray:
        settings = self._settings
        logprobs = mix_many([scores.logprobs for scores in networks], settings.model_weights)
        if settings.cache:
            cached, weight = mix_many(self.cached(networks), settings.model_weights), settings.cache.weight
            logprobs = (
                self._cache_mixture(logprobs, cached) if weight is None else mix(logprobs, cached, weight)
            )
        if self._ngram is not None:
            ngram, self._ngram = np.split(self._ngram, [len(logprobs)])
            logprobs = mix(logprobs, ngram, settings.ngram_share)
        return logprobs

    def cached(self, networks: Sequence[Scores]) -> list[np.ndarray]:
        """ln P under each network's cache."""
        assert self._settings.cache
        if not self._caches:
            self._caches = [
                NeuralCache(self._settings.cache, scores.features.shape[1]) for scores in networks
            ]
        return [cache(scores) for cache, scores in zip(self._caches, networks, strict=True)]


def _tempered(member: Member, temperature: float) -> Member:
    """The model with its logits divided by the temperature. A tied output gets weights of its own."""
    if temperature == 1:
        return member
    saved, weights = member
    *body, last = saved.graph.configs
    graph = build_graph((*body, structs.replace(last, tied=False)), saved.vocabulary)
    before, after = saved.graph.output, graph.output
    assert isinstance(before, WordLogits) and isinstance(after, WordLogits)
    shared = before.class_names if isinstance(before, ClassOutput) else ()
    tensors = saved.tensors | {
        new: saved.tensors[old] / np.float32(temperature)
        for old, new in zip((*before.names, *shared), (*after.names, *shared), strict=True)
    }
    weights = Weights(weights.backend, graph.tensors)
    weights.upload(tensors)
    return replace(saved, graph=graph, tensors=tensors), weights
