"""The perplexity of a text: one count for validation, the final test and `rnnlm eval`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rnnlm.config.schema import Mode
from rnnlm.corpus.tokens import ORDINARY, UNKNOWN, TokenFile
from rnnlm.corpus.vocab import Vocabulary
from rnnlm.model.layer import Shape
from rnnlm.reader import Batch, Reader

WINDOW_ROWS = 1024
MOST_SEQUENCES = 64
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


def evaluation_shape(tokens: TokenFile, mode: Mode = "stream", shortest_sequence: float = math.inf) -> Shape:
    """A stream is cut only into sequences of at least `shortest_sequence` tokens."""
    sequences = tokens.sentences if mode == "sentence" else int(tokens.tokens / shortest_sequence)
    sequences = min(max(sequences, 1), MOST_SEQUENCES)
    return Shape(min(WINDOW_ROWS // sequences, -(-tokens.tokens // sequences)), sequences)


def totals(logprobs: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The log probability of the known words and that of the OOVs."""
    return np.array([logprobs[mask == kind].sum(dtype=np.float64) for kind in (ORDINARY, UNKNOWN)])


def measure(
    logprobs: Callable[[Batch], np.ndarray],
    tokens: TokenFile,
    vocabulary: Vocabulary,
    mode: Mode,
    shape: Shape,
    name: str,
) -> Perplexity:
    """`logprobs` gets each batch in turn, and returns ln P of its targets, [T, B]."""
    batches = Reader(tokens, vocabulary, mode=mode, sequences=shape.sequences, window=shape.steps).batches()
    return summarise(sum(totals(logprobs(batch), batch.mask) for batch in batches), tokens, name)


def summarise(text_totals: Any, tokens: TokenFile, name: str) -> Perplexity:
    known, unknown = text_totals.tolist()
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
