"""The one pass over a text, which counts its units and stores it as numbers.

Units are numbered as they are met, so the result serves every vocabulary: a table turns numbers into ids.
The stored file is an int32 a token, then the summary, then the summary's length.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path

import msgspec
import numpy as np

from rnnlm.config.schema import BlankLines, Unit
from rnnlm.corpus.cache import Fingerprint, Store
from rnnlm.corpus.markers import ALL_MARKERS, EOS, UNK, Markers
from rnnlm.corpus.text import Sentences, read_blocks, read_sentence_parts, source_name
from rnnlm.corpus.units import BYTE_NAMES, Words, make_splitter
from rnnlm.errors import InputError

MAX_DISTINCT_WORDS = 50_000_000
MAX_WORD_CHARACTERS = 2**20
# Sentences are shuffled in blocks of about this many tokens.
BLOCK_TOKENS = 2**14
# The number of a sentence's end. Nothing has the number 0, so that a zeroed file shows.
SENTENCE_END = 1

_LENGTH_BYTES = 8

logger = logging.getLogger("rnnlm")


@dataclass(frozen=True)
class TextFormat:
    """All that decides which units a file holds."""

    unit: Unit = "word"
    sentencepiece_model: bytes | None = None
    markers: Markers = ALL_MARKERS
    blank_lines: BlankLines = "skip"
    ids: bool | None = False


class Summary(msgspec.Struct):
    """`units` and `counts` go by number, from SENTENCE_END on. TokenFile explains the rest."""

    units: list[str] = []
    counts: list[int] = []
    block_starts: list[int] = []
    tokens: int = 0
    sentences: int = 0
    words: int = 0
    characters: int = 0
    longest_sentence: int = 0


@dataclass(frozen=True)
class CountedText:
    store: Store
    summary: Summary
    digests: dict[str, str | None]  # None for a pipe


def count_text(files: Sequence[Path], form: TextFormat, *, cache: bool = True) -> CountedText:
    """Read the files, one after another, unless the cache has them."""
    texts = Fingerprint(files)
    digests = {str(file): texts.digests.get(str(file)) for file in files}
    name = texts.cache_name(form) if cache else None
    if name and (store := Store.find(name)):
        end = store.size - _LENGTH_BYTES
        length = int.from_bytes(store.read(end, _LENGTH_BYTES), "little")
        summary = msgspec.msgpack.decode(store.read(end - length, length), type=Summary)
        return CountedText(store, summary, digests)

    if name:
        logger.info("Reading %s", files[0] if len(files) == 1 else f"{len(files)} files")
    writer = _Writer(Store(name))
    if form.unit == "byte":
        _add_bytes(writer, files)
    else:
        _add_sentences(writer, files, form)
    texts.require_unchanged()
    writer.finish()
    return CountedText(writer.store, writer.summary, digests)


class _Writer:
    def __init__(self, store: Store) -> None:
        self.store, self.summary = store, Summary(block_starts=[0])
        self._counts = np.zeros(2**10, np.int64)
        self._sentence_start = 0

    def add(self, numbers: np.ndarray) -> None:
        if not len(numbers):
            return
        self.store.append(numbers.tobytes())
        if (highest := int(numbers.max())) >= len(self._counts):
            self._counts = np.pad(self._counts, (0, highest))
        np.add.at(self._counts, numbers, 1)

        summary = self.summary
        starts = np.append(self._sentence_start, summary.tokens + np.flatnonzero(numbers == SENTENCE_END) + 1)
        summary.block_starts += starts[1:][np.diff(starts // BLOCK_TOKENS) > 0].tolist()
        summary.tokens += len(numbers)
        summary.sentences += len(starts) - 1
        longest = int(np.diff(starts, append=summary.tokens).max())
        summary.longest_sentence = max(summary.longest_sentence, longest)
        self._sentence_start = int(starts[-1])

    def finish(self) -> None:
        summary = self.summary
        summary.counts = self._counts[SENTENCE_END:][: len(summary.units)].tolist()
        summary.block_starts = [start for start in summary.block_starts if start < summary.tokens]
        # Bytes may end without a line end.
        summary.sentences += self._sentence_start < summary.tokens
        footer = msgspec.msgpack.encode(summary)
        self.store.append(footer + len(footer).to_bytes(_LENGTH_BYTES, "little"))
        self.store.keep()


def _add_sentences(writer: _Writer, files: Sequence[Path], form: TextFormat) -> None:
    splitter = make_splitter(
        form.unit, form.sentencepiece_model, spells_markers=UNK not in form.markers.meanings
    )
    number_of: defaultdict[str, int] = defaultdict(count(SENTENCE_END + 1).__next__)
    summary = writer.summary
    for file in files:
        parts: Iterable[Sentences] = read_sentence_parts(file, form.blank_lines, form.markers, form.ids)
        if form.unit != "char":
            parts = _whole_words(parts, source_name(file), may_cut=form.unit != "word")
        for sentences, sequel in parts:
            writer.add(_numbered(Sentences(sentences, sequel), splitter, number_of))
            summary.words += sum(map(len, sentences)) - (sequel == "")
            summary.characters += sum(map(len, map(" ".join, sentences))) + len(sentences) - (sequel == "")
            if len(number_of) > MAX_DISTINCT_WORDS:
                raise InputError(
                    f"{source_name(file)}: over {MAX_DISTINCT_WORDS:,} different words; "
                    "put spaces between words, or use characters as the unit"
                )
    summary.units = [EOS, *number_of]


def _numbered(part: Sentences, splitter: Words, number_of: dict[str, int]) -> np.ndarray:
    units = splitter.split_all(part.words)
    if part.sequel:
        units[-1].extend(splitter.between(part.words[-1][-1], part.sequel))
    ends = np.fromiter(map(len, units), np.intp, len(units)).cumsum()
    numbers = np.fromiter(map(number_of.__getitem__, chain.from_iterable(units)), np.int32)
    return np.insert(numbers, ends if part.sequel is None else ends[:-1], SENTENCE_END)


def _whole_words(parts: Iterable[Sentences], name: str, may_cut: bool) -> Iterable[Sentences]:
    """Mend the words that were cut between parts. One that is over the limit stays cut, if it may."""
    begun = ""
    for sentences, sequel in parts:
        if begun and sentences:
            sentences[0][0], begun = begun + sentences[0][0], ""
            if len(sentences[0][0]) > MAX_WORD_CHARACTERS and not may_cut:
                raise InputError(
                    f"{name} has a word of over {MAX_WORD_CHARACTERS:,} characters: "
                    "put spaces between words, or use characters as the unit"
                )
        if sequel == "" and not (may_cut and len(sentences[-1][-1]) > MAX_WORD_CHARACTERS):
            begun = sequel = sentences[-1].pop()
            if not sentences[-1]:
                sentences, sequel = sentences[:-1], None
        yield Sentences(sentences, sequel)


def _add_bytes(writer: _Writer, files: Sequence[Path]) -> None:
    summary = writer.summary
    line_feed = ord("\n")
    summary.units = [BYTE_NAMES[line_feed], *BYTE_NAMES]
    number_of = np.arange(256, dtype=np.int32) + SENTENCE_END + 1
    number_of[line_feed] = SENTENCE_END
    for file in files:
        size_before, last_byte = summary.tokens, b" "
        for block in read_blocks(file):
            writer.add(number_of.take(np.frombuffer(block, np.uint8)))
            summary.words += len((last_byte + block).split()) - (not last_byte.isspace())
            last_byte = block[-1:]
        if summary.tokens == size_before:
            raise InputError(f"{source_name(file)} is empty")
    summary.characters = summary.tokens
