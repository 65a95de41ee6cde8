"""Which units belong to which word."""

import re

from rnnlm.corpus.markers import EOS
from rnnlm.corpus.vocab import Vocabulary
from rnnlm.errors import InputError

_WORD_BEFORE = ["a"]


class Speller:
    """The space before a word is part of that word."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        if vocabulary.unit == "sentencepiece" and any("▁" in piece.strip("▁") for piece in vocabulary.words):
            raise InputError("some of this model's pieces span two words, so it can score only whole lines")
        self._vocabulary = vocabulary
        self._units_before = len(vocabulary.units(_WORD_BEFORE))

    def units(self, word: str, first: bool) -> list[str]:
        """A word's units, as the sentence's first word or as a later one. A sentence marker has none."""
        words = self._vocabulary.split(word)
        if first or not words:
            return self._vocabulary.units(words)
        return self._vocabulary.units(_WORD_BEFORE + words)[self._units_before :]

    def words(self, sentence: str) -> list[tuple[str, int]]:
        """Each word as it is written, and last </s>, with its number of units."""
        if self._vocabulary.unit == "byte":
            *words, rest = re.findall(r"\s*\S+|\s*\Z", sentence)[: len(sentence.split()) + 1]
            sizes = [len(self._vocabulary.units([text])) for text in (*words, rest)]
            return [*zip(map(str.strip, words), sizes, strict=False), (EOS, sizes[-1] + 1)]
        words = self._vocabulary.split(sentence)
        return [*zip(words, map(len, self._vocabulary.units_by_word(words)), strict=True), (EOS, 1)]
