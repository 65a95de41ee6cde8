"""What the trainer measures: validation after each epoch, and the test at the end."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from rnnlm.backend.plain import Backend
from rnnlm.config.schema import Mode
from rnnlm.corpus.tokens import TokenFile
from rnnlm.corpus.vocab import Vocabulary
from rnnlm.evaluation.evaluator import Scores, consecutive
from rnnlm.evaluation.perplexity import Evaluation, measure, read_passages
from rnnlm.evaluation.static import MOST_SEQUENCES, StaticScorer
from rnnlm.model.file import SavedModel
from rnnlm.model.graph import Graph
from rnnlm.model.layer import Phase
from rnnlm.model.parameters import Weights

# Each sequence of a stream starts from a zero state. Sequences this long keep the cost of that under 0.5%.
SHORTEST_SEQUENCE = 6000


class _ValidationScorer(StaticScorer):
    """Leaves a stream's sequences unjoined, which takes the same time in every epoch, whatever the model."""

    phase = Phase.VALIDATION

    def _score_stream(self, scores: Scores) -> None:
        sequences = min(max(scores.tokens // SHORTEST_SEQUENCE, 1), MOST_SEQUENCES)
        length, longer = divmod(scores.tokens, sequences)
        cuts = np.arange(sequences + 1) * length + np.arange(sequences + 1).clip(max=longer)
        scores.passage.keep[cuts[:-1]] = 0
        self._score_positions(scores, consecutive(cuts[:-1], cuts[1:], 0, cuts[1]))


class _Prepared(Exception):
    pass


class Validator:
    def __init__(self, graph: Graph, vocabulary: Vocabulary, text: TokenFile, mode: Mode) -> None:
        self._graph, self._vocabulary, self._text, self._mode = graph, vocabulary, text, mode
        self._scorer: _ValidationScorer | None = None

    def prepare(self, weights: Weights) -> None:
        """Compile and allocate now, so that a failure comes before the first epoch and not after it."""

        def stop() -> None:
            raise _Prepared

        with suppress(_Prepared):
            self.validate(weights, stop)

    def validate(self, weights: Weights, between_batches: Callable[[], None]) -> Evaluation:
        # A scorer is tied to its weights, which change only when averaging starts.
        if self._scorer is None or self._scorer.weights is not weights:
            self._scorer = _ValidationScorer(self._graph, weights, self._text, self._mode)
        self._scorer.between_batches = between_batches
        passages = read_passages(self._text, self._vocabulary, self._mode)
        return measure(self._scorer, passages, self._text, self._vocabulary.unit, "validation")


def score_test_text(model: SavedModel, backend: Backend, text: TokenFile, name: str) -> Evaluation:
    """The figure that `rnnlm eval` gives."""
    weights = Weights(backend, model.graph.tensors)
    weights.upload(model.tensors)
    scorer = StaticScorer(model.graph, weights, text, model.mode)
    return measure(
        scorer, read_passages(text, model.vocabulary, model.mode), text, model.vocabulary.unit, name
    )
