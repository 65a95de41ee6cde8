"""Scoring under fixed weights. One sequence is slow, so a passage is laid out in many parallel ones.

Sentences are independent, and are dealt out evenly. A stream is cut into sequences that each start from a
wrong state. Each then runs on into the next one's text, and its scores replace that one's, until the two
have the same state to within rounding. From there on they would score alike.
"""

import heapq
import logging
from collections.abc import Callable

import numpy as np

from rnnlm.arithmetic import ceil_div
from rnnlm.config.schema import Mode
from rnnlm.corpus.tokens import TokenFile
from rnnlm.evaluation.evaluator import PADDING, Evaluator, Scores, consecutive
from rnnlm.evaluation.perplexity import Passage, is_stream
from rnnlm.evaluation.prefixes import PrefixEvaluator, repays_sharing
from rnnlm.model.graph import Graph
from rnnlm.model.input_table import FEWEST_TOKENS
from rnnlm.model.layer import Phase, Shape
from rnnlm.model.parameters import Weights

logger = logging.getLogger("rnnlm")

BATCH_TOKENS = 4096
# A CPU's cache holds a quarter of that. But a class output gains more from using each weight more often, and
# a GPU from being waited for less often.
SMALL_BATCH_SHARE = 4

FEW_STEPS, MOST_STEPS = 64, 256  # each takes time to record
BUSY_ROWS = 128  # with fewer, a product waits for its weights to come from memory
MANY_WORDS = 2**15  # their weights come from beyond any cache
MOST_SEQUENCES = 64
# Trained models take some hundreds of steps to forget how they started.
SHORTEST_JOINED_SEQUENCE = 8192
LONGEST_OVERRUN = 4096
STEPS_BETWEEN_CHECKS = 128
# A few times as far as two runs over the same text stay apart, because their products round differently.
STATE_TOLERANCE = {"int16": 5e-4, "bfloat16": 5e-3, "int8": 1e-1}
FLOAT32_TOLERANCE = 1e-5


class StaticScorer:
    """Scores the passages of a text in order, as one sequence would.

    All of a stream's passages but the last must be a multiple of BATCH_TOKENS long.
    """

    phase = Phase.TEST

    def __init__(self, graph: Graph, weights: Weights, text: TokenFile, mode: Mode) -> None:
        self.graph, self.weights, self._is_stream = graph, weights, is_stream(text, mode)
        self.between_batches: Callable[[], None] = lambda: None
        self._precompute_inputs = text.tokens >= FEWEST_TOKENS
        self._evaluators: dict[Shape, Evaluator] = {}
        self._state: np.ndarray | None = None  # where the passage before ended
        self._forgets = True

    def __call__(self, passage: Passage) -> np.ndarray:
        scores = Scores(passage)
        self.fill(scores)
        return scores.logprobs

    def fill(self, scores: Scores) -> None:
        if self._is_stream:
            self._score_stream(scores)
        else:
            starts = np.flatnonzero(scores.passage.keep == 0)
            self._score_positions(scores, _deal(starts, np.diff(starts, append=scores.tokens)))

    def _score_positions(self, scores: Scores, positions: np.ndarray) -> None:
        evaluator = self._evaluator(*positions.shape)
        steps = evaluator.network.context.shape.steps
        positions = np.pad(positions, ((0, -len(positions) % steps), (0, 0)), constant_values=PADDING)
        evaluator.begin(scores)
        for step in range(0, len(positions), steps):
            self.between_batches()
            evaluator.score_into(scores, positions[step : step + steps])
        evaluator.finish(scores)

    def _score_stream(self, scores: Scores) -> None:
        most = min(scores.tokens // SHORTEST_JOINED_SEQUENCE, MOST_SEQUENCES) if self._forgets else 1
        # A power of two divides BATCH_TOKENS, so the last sequence ends just where the next passage starts.
        if not self._score_joined(scores, sequences=2 ** (max(most, 1).bit_length() - 1)):
            logger.info("The model remembers too far back for parallel sequences, so this will take longer")
            self._forgets = False
            self._score_joined(scores, sequences=1)

    def _score_joined(self, scores: Scores, sequences: int) -> bool:
        """False if some sequence's wrong start still shows after the longest overrun."""
        evaluator = self._evaluator(ceil_div(scores.tokens, sequences), sequences)
        steps = evaluator.network.context.shape.steps
        length = ceil_div(scores.tokens, sequences * steps) * steps
        starts = np.arange(sequences) * length
        checks = range(0, LONGEST_OVERRUN, ceil_div(STEPS_BETWEEN_CHECKS, steps) * steps)
        tolerance = STATE_TOLERANCE.get(self.weights.backend.precision, FLOAT32_TOLERANCE)
        if self._state is not None:
            evaluator.set_states(self._state)

        early_states = {}
        for step in range(0, length, steps):
            evaluator.score_into(scores, consecutive(starts, scores.tokens, step, steps))
            if step in checks:
                early_states[step] = evaluator.states()[1:]
        last_state = evaluator.states()[-1:]

        joined, step = sequences == 1, 0
        while not joined and step <= checks[-1]:
            evaluator.score_into(scores, consecutive(starts, scores.tokens, length + step, steps))
            if step in checks:
                joined = np.allclose(evaluator.states()[:-1], early_states[step], tolerance, tolerance)
            step += steps
        if joined:
            self._state = last_state
        return joined

    def _evaluator(self, length: int, sequences: int) -> Evaluator:
        large = self.weights.backend.asynchronous or self.graph.output.prefers_large_batches
        steps = min(BATCH_TOKENS // sequences, MOST_STEPS)
        if not large:
            rows = BUSY_ROWS * (2 if self.graph.output.size > MANY_WORDS else 1)
            steps = min(BATCH_TOKENS // SMALL_BATCH_SHARE // sequences, max(FEW_STEPS, rows // sequences))
        # Even batches, so that a short text is not padded to twice its length.
        shape = Shape(ceil_div(length, ceil_div(length, steps)), sequences)
        if shape not in self._evaluators:
            sharing = not self._is_stream and repays_sharing(self.graph, self.weights)
            kind = PrefixEvaluator if sharing else Evaluator
            evaluator = kind(self.graph, self.weights, shape, self.phase, self._precompute_inputs)
            evaluator.verify()
            self._evaluators[shape] = evaluator
        return self._evaluators[shape]


def _deal(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The positions, [T, B], of whole sentences back to back. Dealing the longest first wastes the least."""
    tokens = int(lengths.sum())
    sequences = min(tokens // int(lengths.max()), MOST_SEQUENCES)
    queues = [(0, sequence) for sequence in range(sequences)]  # a heap of (steps taken, sequence)
    order = np.argsort(-lengths, kind="stable")
    places = np.empty((len(order), 2), np.int64)
    places[order] = [
        heapq.heapreplace(queues, (queues[0][0] + length, queues[0][1])) for length in lengths[order].tolist()
    ]
    first_steps, columns = places.T
    positions, every = np.full((max(queues)[0], sequences), PADDING), np.arange(tokens)
    positions[every + (first_steps - starts).repeat(lengths), columns.repeat(lengths)] = every
    return positions
