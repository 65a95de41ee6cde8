"""Scoring held-out text: validation after each epoch, and the test at the end."""

from collections.abc import Callable

import numpy as np

from rnnlm.backend.plain import Backend
from rnnlm.config.schema import Mode
from rnnlm.corpus.tokens import TokenFile
from rnnlm.corpus.vocab import Vocabulary
from rnnlm.evaluation.evaluator import Evaluator, text_evaluator
from rnnlm.evaluation.exact import exact_perplexity
from rnnlm.evaluation.perplexity import Perplexity, evaluation_shape, measure
from rnnlm.model.file import SavedModel
from rnnlm.model.graph import Graph
from rnnlm.model.layer import Phase
from rnnlm.model.parameters import Weights
from rnnlm.reader import Batch

# Each sequence of a stream starts from a zero state. Sequences this long keep the cost of that under 0.5%.
SHORTEST_SEQUENCE = 6000


class Validator:
    def __init__(self, graph: Graph, vocabulary: Vocabulary, text: TokenFile, mode: Mode) -> None:
        self._graph, self._vocabulary, self._text, self._mode = graph, vocabulary, text, mode
        self._shape = evaluation_shape(text, mode, SHORTEST_SEQUENCE)
        self._evaluator: Evaluator | None = None

    def prepare(self, weights: Weights) -> Evaluator:
        """An evaluator is tied to its weights, which change only when averaging starts."""
        if self._evaluator is None or self._evaluator.network.context.weights is not weights:
            self._evaluator = text_evaluator(
                self._graph, weights, self._shape, self._text.tokens, Phase.VALIDATION
            )
        return self._evaluator

    def validate(self, weights: Weights, between_windows: Callable[[], None]) -> Perplexity:
        evaluator = self.prepare(weights)

        def logprobs(batch: Batch) -> np.ndarray:
            between_windows()
            return evaluator.logprobs(batch)

        return measure(logprobs, self._text, self._vocabulary, self._mode, self._shape, "validation")


def score_test_text(model: SavedModel, backend: Backend, text: TokenFile, name: str) -> Perplexity:
    weights = Weights(backend, model.graph.tensors)
    weights.upload(model.tensors)
    return exact_perplexity(model.graph, weights, text, model.vocabulary, model.mode, name)
