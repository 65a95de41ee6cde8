"""Choosing the settings that the user left open, one after another, for the best validation perplexity."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rnnlm.defaults import CACHE_SHARPNESS, CACHE_SIZE, DYNAMIC_DECAY
from rnnlm.evaluation.cache import MOST_SHARPNESS
from rnnlm.evaluation.dynamic import Dynamic
from rnnlm.evaluation.evaluator import Scores
from rnnlm.evaluation.held_out import HeldOutText
from rnnlm.evaluation.mixing import best_weight, best_weights, mix, mix_many
from rnnlm.evaluation.perplexity import Evaluation, Passage
from rnnlm.evaluation.scoring import Combiner, Member, NetworkScorer, Settings

# Each trial of dynamic evaluation is a training pass, so it gets only the start of the text.
DYNAMIC_TRIAL_TOKENS = 20_000
MOST_CACHE_SIZE = 16_000

Loss = Callable[[Settings], float]


class Tuner:
    """`settings` holds the choices so far, and `chosen` has them by the names of `eval`'s options."""

    def __init__(self, members: Sequence[Member], text: HeldOutText, settings: Settings) -> None:
        self.settings = settings
        self.chosen: dict[str, Any] = {}
        self._members, self._text = members, text
        (self._passage,) = text.passages(text.file.tokens)
        self._latest: dict[tuple[float, Dynamic | None, int], list[Scores]] = {}

    def tune_all(self) -> None:
        given = self.settings
        if given.temperature is None:
            self._search(
                "temperature", 1.0, 1.06, 0.5, 2.0, lambda each: self._loss(replace(each, dynamic=None))
            )
        if given.dynamic:
            self._tune_dynamic(given.dynamic)
        if given.cache and given.cache.sharpness is None:
            self._search("cache_sharpness", CACHE_SHARPNESS, 1.4, 1.0, MOST_SHARPNESS)
        if given.cache and given.cache.size is None:
            self._search("cache_size", CACHE_SIZE, 2.0, 50, MOST_CACHE_SIZE)
        if given.model_weights is None and len(self._members) > 1:
            self._tune_model_weights()
        if given.cache and given.cache.weight is None:
            self._tune_cache_weight()
        if given.arpa and given.arpa_weight is None:
            self.tune_arpa_weight()

    def tune_arpa_weight(self) -> None:
        assert self._text.ngram_logprobs is not None
        alone = Combiner(self.settings, None)(self._networks(self.settings))
        self._adopt("arpa_weight", best_weight(alone, self._text.ngram_logprobs))

    def result(self) -> Evaluation:
        return self._text.measure(lambda _: self._logprobs(self.settings), [self._passage], self.settings)

    def _tune_dynamic(self, given: Dynamic) -> None:
        def pooled(settings: Settings) -> np.ndarray:
            networks = self._networks(settings, DYNAMIC_TRIAL_TOKENS)
            return mix_many([scores.logprobs for scores in networks], settings.model_weights)

        static = pooled(replace(self.settings, dynamic=None))

        @functools.cache
        def trial(settings: Settings) -> tuple[float, float]:
            """The loss, and the weight that gives it."""
            adapted = pooled(_with(settings, "dynamic_weight", 1.0))
            weight = best_weight(static, adapted) if given.weight is None else given.weight
            return -float(mix(static, adapted, weight).sum()), weight

        if given.rate is None:
            self._search("dynamic_rate", 1e-3, 2.5, 1e-6, 0.1, lambda each: trial(each)[0])
        if given.decay is None:
            self._search("dynamic_decay", DYNAMIC_DECAY, 3.0, 1e-4, 0.2, lambda each: trial(each)[0])
        if given.weight is None:
            self._adopt("dynamic_weight", trial(self.settings)[1])

    def _tune_model_weights(self) -> None:
        settings, ngram = self.settings, self._text.ngram_logprobs
        open_ngram = ngram is not None and settings.arpa_weight is None
        each = [Combiner(settings, None if open_ngram else ngram)([own]) for own in self._networks(settings)]
        weights = best_weights([*each, ngram] if open_ngram and ngram is not None else each)[: len(each)]
        self._adopt("model_weights", tuple((weights / weights.sum()).round(4).tolist()))

    def _tune_cache_weight(self) -> None:
        settings, networks = self.settings, self._networks(self.settings)
        alone = mix_many([scores.logprobs for scores in networks], settings.model_weights)
        cached = mix_many(Combiner(settings, None).cached(networks), settings.model_weights)
        if (ngram := self._text.ngram_logprobs) is not None:
            share = best_weight(alone, ngram) if settings.arpa_weight is None else settings.arpa_weight
            alone, cached = mix(alone, ngram, share), mix(cached, ngram, share)
        # The cache alone gives a new word no probability.
        self._adopt("cache_weight", min(best_weight(alone, cached), 0.99))

    def _search(
        self,
        option: str,
        start: float,
        factor: float,
        lowest: float,
        highest: float,
        loss: Loss | None = None,
    ) -> None:
        def rounded(value: float) -> float:
            return type(start)(float(f"{value:.3g}"))

        def loss_at(value: float) -> float:
            return (loss or self._loss)(_with(self.settings, option, rounded(value)))

        self._adopt(option, rounded(minimise(loss_at, start, factor, lowest, highest)))

    def _loss(self, settings: Settings) -> float:
        return -float(self._logprobs(settings).sum())

    def _adopt(self, option: str, value: Any) -> None:
        self.settings, self.chosen[option] = _with(self.settings, option, value), value

    def _logprobs(self, settings: Settings) -> np.ndarray:
        return Combiner(settings, self._text.ngram_logprobs)(self._networks(settings))

    def _networks(self, settings: Settings, tokens: int | None = None) -> list[Scores]:
        """The networks' scores for the text's first `tokens`, which many trials in a row can share."""
        passage = Passage(*(field[:tokens] for field in self._passage))
        key = settings.temperature or 1.0, settings.dynamic, len(passage.targets)
        if key not in self._latest:
            self._latest.clear()
            self._latest[key] = [
                NetworkScorer(member, self._text.vocabulary, self._text.file, settings)(passage)
                for member in self._members
            ]
        return self._latest[key]


def _with(settings: Settings, option: str, value: Any) -> Settings:
    group, _, name = option.partition("_")
    if group in ("dynamic", "cache"):
        option, value = group, replace(getattr(settings, group), **{name: value})
    return replace(settings, **{option: value})


def minimise(
    loss: Callable[[float], float], start: float, factor: float, lowest: float, highest: float
) -> float:
    """Walk downhill from `start` in steps of `factor`, then try the vertex of the parabola there."""

    @functools.cache
    def height(step: float) -> float:
        value = start * factor**step
        found = loss(value) if lowest <= value <= highest else math.inf
        return math.inf if math.isnan(found) else found

    best = 0.0
    for direction in (1, -1):
        while height(best) > height(best + direction):
            best += direction
    below, here, above = height(best - 1), height(best), height(best + 1)
    if 0 < (curvature := below + above - 2 * here) < math.inf:
        best = min(best, best + (below - above) / (2 * curvature), key=height)
    return start * factor**best
