"""The spellings of the unknown word and of sentence markers."""

from collections.abc import Container
from dataclasses import dataclass
from itertools import product

BOS, EOS, UNK = "<s>", "</s>", "<unk>"

_SPELLINGS = {
    UNK: ["<unk>"],
    BOS: ["<s>", "!sent_start"],
    EOS: ["</s>", "<eos>", "<sos/eos>", "!sent_end"],
}
# Every spelling in every letter case, so that one look-up tells a marker from a word.
MEANINGS = {
    "".join(letters): meaning
    for meaning, spellings in _SPELLINGS.items()
    for spelling in spellings
    for letters in product(*zip(spelling, spelling.upper(), strict=True))
}


@dataclass(frozen=True)
class Markers:
    """Which fields of a line are not ordinary words, for one model."""

    dropped_at_ends: frozenset[str]
    dropped_inside: frozenset[str]
    meanings: dict[str, str]

    def strip(self, fields: list[str]) -> list[str]:
        """A sentence's words, as they were spelled."""
        start, end = 0, len(fields)
        while start < end and fields[end - 1] in self.dropped_at_ends:
            end -= 1
        while start < end and fields[start] in self.dropped_at_ends:
            start += 1
        words = fields[start:end]
        if self.dropped_inside.isdisjoint(words):
            return words
        return [word for word in words if word not in self.dropped_inside]

    def canonical(self, words: list[str]) -> list[str]:
        """The words, with each marker spelled <s>, </s> or <unk>."""
        if self.meanings.keys().isdisjoint(words):
            return words
        return list(map(self.meanings.get, words, words))


def markers_except(words: Container[str], *, drops_inner_starts: bool = True) -> Markers:
    """The markers of a model that holds `words`: a spelling that it has as a word of its own is that word."""
    meanings = {
        spelling: meaning
        for spelling, meaning in MEANINGS.items()
        if spelling == meaning or spelling not in words
    }
    return Markers(
        frozenset(spelling for spelling, meaning in meanings.items() if meaning != UNK),
        frozenset(
            spelling for spelling, meaning in meanings.items() if meaning == BOS and drops_inner_starts
        ),
        meanings,
    )


def may_hold_markers(text: str) -> bool:
    return "<" in text or ("!" in text and "_" in text)


ALL_MARKERS = markers_except(())
# What a vocabulary of format 1 was counted with.
FORMAT_1_MARKERS = Markers(frozenset((BOS, EOS)), frozenset(), {})
NO_MARKERS = Markers(frozenset(), frozenset(), {})
