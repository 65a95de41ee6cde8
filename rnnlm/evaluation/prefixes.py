"""Sentences that begin alike share their first distributions, so each of those is normalised only once.

Under a large vocabulary, normalising is nearly all the work. In prose this spares about a sixth of it.
"""

import numpy as np

from rnnlm.arithmetic import round_up
from rnnlm.backend.feed import Fields
from rnnlm.backend.formula import same
from rnnlm.backend.program import Program
from rnnlm.evaluation.evaluator import PADDING, Evaluator, Scores
from rnnlm.evaluation.perplexity import Passage
from rnnlm.model.graph import Graph
from rnnlm.model.layer import Phase, Shape
from rnnlm.model.network import Network
from rnnlm.model.outputs.softmax import target_logits
from rnnlm.model.parameters import Weights

FEWEST_WORDS = 8192
LAST_BATCH_MULTIPLE = 96  # rows


def repays_sharing(graph: Graph, weights: Weights) -> bool:
    """Not on a device that the host has to wait for, since this waits twice as often."""
    output = graph.output
    return (
        output.size >= FEWEST_WORDS and output.logit_tensors is not None and not weights.backend.asynchronous
    )


class PrefixEvaluator(Evaluator):
    """Call `begin`, `score_into` for each batch, and `finish`.

    A batch gives only its targets' logits. The first token with each history joins a queue, which goes
    through the whole output layer whenever it can fill a batch of its own.
    """

    def __init__(
        self, graph: Graph, weights: Weights, shape: Shape, phase: Phase, precompute_inputs: bool
    ) -> None:
        backend, output, rows = weights.backend, graph.output, shape.rows
        assert output.logit_tensors is not None
        self.network = Network(graph, weights, phase, shape, None, _places(rows), precompute_inputs)
        # The queue is a ring. The row after it takes the tokens that do not join.
        self._rows, self._ring_size = rows, 2 * rows
        self._ring = ring = backend.zeros(self._ring_size + 1, output.input_sizes[0])
        with backend.record() as self.program:
            context = self.network.context
            x = context.zeros(ring.shape[1])
            backend.map(same, x, self.network.record_body())
            backend.scatter(ring, context.fed["places"], x)
            backend.map(
                same, context.logprob, target_logits(context, backend.operand(x), output.logit_tensors)
            )
        self._outputs = {rows: self._record_output(rows)}

    def begin(self, scores: Scores) -> None:
        self._first = first_with_history(scores.passage)
        self._normalised = np.empty(scores.tokens, np.float32)
        self._queue, self._head = np.empty(0, np.int64), 0  # positions, and the first one's place in the ring

    def score_into(self, scores: Scores, positions: np.ndarray) -> None:
        flat = positions.ravel()
        joins = (flat != PADDING) & (self._first[flat] == flat)
        places = (self._head + len(self._queue) + joins.cumsum() - 1) % self._ring_size
        self.network.feed.host["places"][:, 0] = np.where(joins, places, self._ring_size)
        super().score_into(scores, positions)
        self._queue = np.append(self._queue, flat[joins])
        if len(self._queue) >= self._rows:
            self._normalise(scores)

    def finish(self, scores: Scores) -> None:
        if len(self._queue):
            self._normalise(scores)
        logits = scores.logprobs
        with np.errstate(invalid="ignore"):
            scores.logprobs = self._normalised[self._first] + (logits - logits[self._first])

    def _normalise(self, scores: Scores) -> None:
        positions, self._queue = np.split(self._queue, [self._rows])
        rows = min(self._rows, round_up(len(positions), LAST_BATCH_MULTIPLE))
        output, program = self._outputs.get(rows) or self._outputs.setdefault(rows, self._record_output(rows))
        output.feed.host["places"][:, 0] = self._head + np.arange(rows)
        output.batch.targets[: len(positions), 0] = scores.passage.targets[positions]
        output.send()
        program.run()
        self._normalised[positions] = output.context.backend.download(output.context.logprob)[
            : len(positions), 0
        ]
        self._head = (self._head + self._rows) % self._ring_size

    def _record_output(self, rows: int) -> tuple[Network, Program]:
        graph, body = self.network.graph, self.network.context
        output = Network(graph, body.weights, body.phase, Shape(rows, 1), None, _places(rows))
        backend, context = body.backend, output.context
        with backend.record() as program:
            graph.output.predict(
                context, backend.operand(backend.take(self._ring, context.fed["places"])), None
            )
        return output, program


def _places(rows: int) -> Fields:
    return {"places": ((rows, 1), np.uint32)}


def first_with_history(passage: Passage) -> np.ndarray:
    """For each token, the position of the first one that has the same words before it in its sentence."""
    first, goes_on = np.arange(len(passage.keep)), np.append(passage.keep, 0) > 0
    positions = np.flatnonzero(passage.keep == 0)
    histories = passage.inputs[positions]
    while len(positions):
        _, earliest, which, counts = np.unique(histories, True, True, True)
        first[positions] = positions[earliest[which]]
        positions = positions[(counts[which] > 1) & goes_on[positions + 1]] + 1
        histories = first[positions - 1] << 32 | passage.inputs[positions]
    return first
