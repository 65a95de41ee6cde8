"""Text as a file of token codes, which gives readers random access without holding it in memory.

A code is an int32: the id, then a bit that marks a sentence's end, then two bits that are 1 for an
ordinary token, 2 for an OOV, and 0 for a place that is not predicted. So zero is padding.
"""

import hashlib
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rnnlm.config.schema import BlankLines
from rnnlm.corpus.cache import damaged_in_use
from rnnlm.corpus.counting import SENTENCE_END, CountedText, count_text
from rnnlm.corpus.vocab import OOV, Vocabulary

ID_SHIFT, END_BIT, KIND_BITS = 3, 4, 3
ORDINARY, UNKNOWN = 1, 2
# A sentence of more tokens is too long to be one sequence's work.
HUGE_LINE = 2**12
_HASHED_TOKENS = 2**20


class Block(NamedTuple):
    """A stretch of a text."""

    file: "TokenFile"
    start: int
    stop: int


class TokenFile:
    """A text under a vocabulary.

    `tokens` is the units plus one </s> a sentence. `characters` counts one space between words and one
    end a sentence. `counts` is by id.
    """

    def __init__(self, text: CountedText, vocabulary: Vocabulary) -> None:
        summary = text.summary
        self.tokens, self.sentences, self.words = summary.tokens, summary.sentences, summary.words
        self.characters = summary.characters
        self.has_huge_lines = summary.longest_sentence > HUGE_LINE
        self.end_code = end_code(vocabulary)
        self._store, self._block_starts = text.store, summary.block_starts
        self._digests = text.digests

        ids, unit_counts = np.array(vocabulary.lookup(summary.units), np.int32), np.array(summary.counts)
        unknown = ids == OOV
        ids[unknown] = vocabulary.unk
        self.oovs = int(unit_counts[unknown].sum())
        self.counts = np.zeros(len(vocabulary), np.int64)
        np.add.at(self.counts, ids, unit_counts)
        self._code_of = np.zeros(SENTENCE_END + len(ids), np.int32)
        self._code_of[SENTENCE_END:] = ids << ID_SHIFT | np.where(unknown, UNKNOWN, ORDINARY)
        self._code_of[SENTENCE_END] = self.end_code

    @property
    def digests(self) -> dict[str, str]:
        """What identifies each file's content. A pipe, which cannot be read twice, is known by the codes."""
        codes = hashlib.sha256()
        if None in self._digests.values():
            for start in range(0, self.tokens, _HASHED_TOKENS):
                codes.update(self.read(start, min(start + _HASHED_TOKENS, self.tokens)).data)
        return {name: digest or codes.hexdigest() for name, digest in self._digests.items()}

    @property
    def unweighted_counts(self) -> np.ndarray:
        return self.counts

    def blocks(self, pass_seed: tuple[int, int] | None = None) -> list[Block]:
        """The whole text, cut between sentences. Every pass is the same."""
        self._store.mark_used()
        return [Block(self, *bounds) for bounds in pairwise([*self._block_starts, self.tokens])]

    def read(self, start: int, stop: int) -> np.ndarray:
        numbers = np.frombuffer(self._store.read(start * 4, (stop - start) * 4), np.int32)
        if len(numbers) and not 0 < numbers.min() <= numbers.max() < len(self._code_of):
            raise damaged_in_use()
        return self._code_of.take(numbers)

    def read_into(self, codes: np.ndarray, start: int) -> None:
        codes[:] = self.read(start, start + len(codes))

    def code_before(self, position: int) -> int:
        return int(self.read(position - 1, position)[0]) if position else self.end_code


def end_code(vocabulary: Vocabulary) -> int:
    """The code of a sentence's end, which is also the input before a text's first token."""
    return vocabulary.eos << ID_SHIFT | END_BIT | ORDINARY


def tokenize(
    files: Sequence[Path],
    vocabulary: Vocabulary,
    blank_lines: BlankLines = "skip",
    *,
    ids: bool | None = False,
    cache: bool = True,
) -> TokenFile:
    """Turn the texts, one after another, into codes. Pass `cache=False` for a text that is used once."""
    return TokenFile(count_text(files, vocabulary.text_format(blank_lines, ids), cache=cache), vocabulary)
