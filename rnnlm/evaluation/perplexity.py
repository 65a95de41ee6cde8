"""Perplexity: one count and one result for validation, the final test and `rnnlm eval`.

A text is scored a passage at a time, so that memory does not grow with it.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from rnnlm.config.schema import Mode, Unit
from rnnlm.corpus.tokens import END_BIT, ID_SHIFT, KIND_BITS, UNKNOWN, TokenFile, end_code
from rnnlm.corpus.vocab import Vocabulary
from rnnlm.reader import Batch

PASSAGE_TOKENS = 2**20
_LARGEST_EXPONENT = 700.0

# Consecutive tokens of a text: the fields of a batch, each with the one axis of time.
Passage = Batch
# Gets a text's passages in order, and returns ln P of each one's targets.
Scorer = Callable[[Passage], np.ndarray]


@dataclass(frozen=True)
class Evaluation:
    """`logprob` is a natural log, and `ppl_known` leaves the OOV tokens out.

    Where the unit is not the word, `tokens`, `oovs` and `ppl` are by unit, and two more figures are given.
    """

    file: str
    sentences: int
    words: int
    oovs: int
    tokens: int
    logprob: float
    ppl: float
    ppl_known: float
    ppl_word: float | None = None
    bits_per_character: float | None = None
    arpa_weight: float | None = None
    tuned: dict[str, Any] | None = None  # the settings that were chosen on validation text

    def fields(self) -> dict[str, Any]:
        """Those that apply, for JSON."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    def summary(self) -> str:
        line = (
            f"{self.file}: {self.sentences:,} sentences, {self.words:,} words, {self.tokens:,} tokens, "
            f"{self.oovs:,} OOVs ({self.oovs / max(self.tokens - self.sentences, 1):.2%}); "
            f"perplexity {self.ppl_known:.2f} without the OOVs"
        )
        if self.ppl_word is None:
            return line
        return f"{line}, {self.ppl_word:.2f} per word; {self.bits_per_character:.4f} bits per character"


def perplexity(logprob: float, tokens: int) -> float:
    """Stops at about 1e304, so that it stays a number in JSON. NaN stays NaN."""
    return math.exp(min(-logprob / max(tokens, 1), _LARGEST_EXPONENT))


def per_word_figures(ppl: float, text: TokenFile, unit: Unit) -> tuple[float | None, float | None]:
    """From the perplexity per unit to that per word, and bits per character. A word model has neither."""
    if unit == "word":
        return None, None
    logprob = -math.log(ppl) * text.tokens
    return perplexity(logprob, text.words + text.sentences), -logprob / math.log(2) / text.characters


def is_stream(text: TokenFile, mode: Mode) -> bool:
    """Whether to cut the text anywhere, and carry the state over. A huge sentence cannot be kept whole."""
    return mode == "stream" or text.has_huge_lines


def read_passages(
    text: TokenFile, vocabulary: Vocabulary, mode: Mode, length: int = PASSAGE_TOKENS
) -> Iterator[Passage]:
    """Passages of `length` tokens, but for the last. Independent sentences are kept whole instead."""
    start, before = 0, end_code(vocabulary)
    while start < text.tokens:
        codes = np.empty(1 + min(length, text.tokens - start), np.int32)
        codes[0] = before
        text.read_into(codes[1:], start)
        keep = np.ones(len(codes), np.int32)
        keep[0] = start > 0
        if mode == "sentence":
            keep[codes & END_BIT != 0] = 0
        if start + length < text.tokens and not is_stream(text, mode):
            codes = codes[: np.flatnonzero(keep == 0)[-1] + 1]
        ids = codes >> ID_SHIFT
        yield Passage(ids[:-1], ids[1:], keep[: len(ids) - 1], codes[1:] & KIND_BITS)
        start, before = start + len(ids) - 1, codes[-1]


def measure(
    scorer: Scorer, passages: Iterable[Passage], text: TokenFile, unit: Unit, name: str
) -> Evaluation:
    known = unknown = 0.0
    for passage in passages:
        logprobs, is_oov = scorer(passage), passage.mask == UNKNOWN
        known += float(logprobs[~is_oov].sum(dtype=np.float64))
        unknown += float(logprobs[is_oov].sum(dtype=np.float64))
    ppl = perplexity(known + unknown, text.tokens)
    ppl_word, bits_per_character = per_word_figures(ppl, text, unit)
    return Evaluation(
        file=name,
        sentences=text.sentences,
        words=text.words,
        oovs=text.oovs,
        tokens=text.tokens,
        logprob=known + unknown,
        ppl=ppl,
        ppl_known=perplexity(known, text.tokens - text.oovs),
        ppl_word=ppl_word,
        bits_per_character=bits_per_character,
    )
