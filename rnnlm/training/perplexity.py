"""The perplexity of a text: one count for validation, the final test and `rnnlm eval`."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rnnlm.config import Mode
from rnnlm.corpus.reader import MASK, Reader
from rnnlm.corpus.tokens import ORDINARY, UNKNOWN, TokenFile
from rnnlm.corpus.vocab import Vocabulary
from rnnlm.model.layer import Shape

WINDOW_ROWS = 1024
MOST_LANES = 64
# Each lane starts from a zero state. Lanes this long keep the cost of that under 0.5%.
SHORTEST_LANE = 6000
_LARGEST_EXPONENT = 700.0


@dataclass(frozen=True)
class Perplexity:
    """`logprob` is a natural log, and `ppl_known` leaves the OOV tokens out."""

    file: str
    sentences: int
    words: int
    oovs: int
    tokens: int
    logprob: float
    ppl: float
    ppl_known: float


def perplexity(logprob: float, tokens: int) -> float:
    """Stops at about 1e304, so that it stays a number in JSON. NaN stays NaN."""
    return math.exp(min(-logprob / max(tokens, 1), _LARGEST_EXPONENT))


def evaluation_shape(tokens: TokenFile, mode: Mode, unbroken: bool) -> Shape:
    """The windows to read a text in. Unless `unbroken`, a stream may be cut into lanes for speed."""
    if mode == "sentence":
        lanes = min(tokens.sentences, MOST_LANES)
    else:
        lanes = 1 if unbroken else min(tokens.tokens // SHORTEST_LANE, MOST_LANES)
    lanes = max(lanes, 1)
    return Shape(min(WINDOW_ROWS // lanes, -(-tokens.tokens // lanes)), lanes)


def measure(
    logprobs: Callable[[np.ndarray], np.ndarray],
    tokens: TokenFile,
    vocabulary: Vocabulary,
    mode: Mode,
    shape: Shape,
    name: str,
) -> Perplexity:
    """`logprobs` gets each window's planes in turn, and returns ln P of its targets, [T, B]."""
    known = unknown = 0.0
    for batch in Reader(tokens, vocabulary, mode=mode, lanes=shape.lanes, window=shape.steps).batches():
        scores, mask = logprobs(batch.planes), batch.planes[MASK]
        known += float(scores[mask == ORDINARY].sum(dtype=np.float64))
        unknown += float(scores[mask == UNKNOWN].sum(dtype=np.float64))
    return Perplexity(
        file=name,
        sentences=tokens.sentences,
        words=tokens.words,
        oovs=tokens.oovs,
        tokens=tokens.tokens,
        logprob=known + unknown,
        ppl=perplexity(known + unknown, tokens.tokens),
        ppl_known=perplexity(known, tokens.tokens - tokens.oovs),
    )
