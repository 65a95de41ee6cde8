"""A text's exact perplexity: sentence by sentence, or as one unbroken stream.

A single sequence is slow, so a long stream is cut into sequences that each start from a zero state.
Each then runs on into the next one's text, and its scores replace that sequence's,
until the two have the same state to
within rounding. From there on they would score alike. A model that does not forget so soon gets one sequence.
"""

import functools
import logging
import math
from collections.abc import Callable, Generator
from contextlib import closing

import numpy as np

from rnnlm.config.schema import Mode
from rnnlm.corpus.tokens import TokenFile
from rnnlm.corpus.vocab import Vocabulary
from rnnlm.evaluation.evaluator import Evaluator, text_evaluator
from rnnlm.evaluation.perplexity import Perplexity, evaluation_shape, measure, summarise, totals
from rnnlm.model.graph import Graph
from rnnlm.model.parameters import Weights
from rnnlm.reader import Batch, Reader

logger = logging.getLogger("rnnlm")

# Trained models take some hundreds of steps to forget how they started.
SHORTEST_JOINED_SEQUENCE = 10_000
LONGEST_OVERRUN = 4096
STEPS_BETWEEN_CHECKS = 128
TOLERANCE = 1e-5


def exact_perplexity(
    graph: Graph, weights: Weights, tokens: TokenFile, vocabulary: Vocabulary, mode: Mode, name: str
) -> Perplexity:
    # In 16 bits, rounding would hide a difference that adds up from sequence to sequence.
    joinable = weights.backend.precision == "float32"
    shape = evaluation_shape(tokens, mode, SHORTEST_JOINED_SEQUENCE if joinable else math.inf)
    evaluator = functools.partial(text_evaluator, graph, weights, tokens=tokens.tokens)
    if mode == "stream" and shape.sequences > 1:
        reader = Reader(
            tokens, vocabulary, mode=mode, sequences=shape.sequences, window=shape.steps, whole_windows=True
        )
        if (joined := _join_sequences(evaluator(shape), reader.batches)) is not None:
            return summarise(joined, tokens, name)
        logger.info(
            f"{name}: the model remembers too far back to be run in sequences, so this will take longer"
        )
        shape = evaluation_shape(tokens)
    return measure(evaluator(shape).logprobs, tokens, vocabulary, mode, shape, name)


def _join_sequences(evaluator: Evaluator, batches: Callable[[], Generator[Batch]]) -> np.ndarray | None:
    """The stream's totals, or None if some sequence's start still shows after the longest overrun."""
    steps, total = evaluator.network.context.shape.steps, np.zeros(2)
    checks = range(0, LONGEST_OVERRUN // steps, -(-STEPS_BETWEEN_CHECKS // steps))
    first_totals, first_states = [], {}
    for number, batch in enumerate(batches()):
        logprobs = evaluator.logprobs(batch)
        total += totals(logprobs, batch.mask)
        if number <= checks[-1]:
            first_totals.append(totals(logprobs[:, 1:], batch.mask[:, 1:]))
        if number in checks:
            first_states[number] = evaluator.states()[1:]

    with closing(batches()) as again:
        for number, (replaced, batch) in enumerate(zip(first_totals, again, strict=False)):
            following = Batch(*np.roll(batch, -1, axis=2))
            following.keep.fill(1)
            total += totals(evaluator.logprobs(following)[:, :-1], following.mask[:, :-1]) - replaced
            if number in checks and np.allclose(
                evaluator.states()[:-1], first_states[number], TOLERANCE, TOLERANCE
            ):
                return total if np.isfinite(total).all() else None
    return None
