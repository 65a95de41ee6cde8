"""The units that a model knows, with their ids, counts and classes."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import repeat
from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from rnnlm.config.schema import BlankLines, Unit
from rnnlm.corpus.counting import TextFormat
from rnnlm.corpus.markers import EOS, FORMAT_1_MARKERS, NO_MARKERS, UNK, Markers, markers_except
from rnnlm.corpus.text import split_words
from rnnlm.corpus.units import BYTE_NAMES, Words, make_splitter
from rnnlm.errors import InputError

MAX_VOCABULARY = 10_000_000
OOV = -1
FORMAT = 2


class _Stored(msgspec.Struct, omit_defaults=True, kw_only=True):
    """A vocabulary as model files hold it."""

    version: int | None = None
    unit: Unit
    words: list[str]
    counts: list[int]
    class_starts: list[int] | None = None
    sentencepiece_model: bytes | None = None
    spellings: dict[str, str] = {}
    reserved: list[int] = []
    fixed_ids: bool = False
    spells_markers: bool = False


class Vocabulary:
    def __init__(
        self,
        words: Sequence[str],
        counts: ArrayLike | None = None,
        *,
        unit: Unit = "word",
        class_starts: ArrayLike | None = None,
        sentencepiece_model: bytes | None = None,
        spellings: Mapping[str, str] | None = None,
        reserved: ArrayLike = (),
        fixed_ids: bool = False,
        spells_markers: bool = False,
        version: int = FORMAT,
    ) -> None:
        """`words` hold </s> and <unk>, and `counts` are their occurrences in a pass over the training text.

        A recogniser's table has `fixed_ids`. It may have other `spellings` of </s>, <unk> and <space>, and
        `reserved` ids that no text holds, such as the blank. With `spells_markers`, a model of characters or
        pieces reads only <s> and </s> at a line's ends as markers, since it learned the rest spelled out.
        """
        self.words: Sequence[str] = tuple(words)
        self.text_counts = np.ones(len(words), np.int64) if counts is None else np.asarray(counts, np.int64)
        self.unit: Unit = unit
        self.class_starts = None if class_starts is None else np.asarray(class_starts, np.int32)
        self.sentencepiece_model = sentencepiece_model
        self.spellings = dict(spellings or {})
        self.reserved = np.asarray(reserved, np.int64)
        self.fixed_ids, self.version = fixed_ids, version
        self.spells_markers = spells_markers or (version == 1 and unit != "word")
        # How many entries at the end a table lacked. Known only to whoever read the table.
        self.appended = 0

        self._check_arrays()
        reserved_ids = set(self.reserved.tolist())
        self._ids = {word: number for number, word in enumerate(words) if number not in reserved_ids}
        distinct = len(self._ids) + len(reserved_ids) == len(self)
        self._ids |= {name: self._ids[word] for name, word in self.spellings.items() if word in self._ids}
        if not distinct or EOS not in self._ids or UNK not in self._ids:
            raise ValueError("a vocabulary needs distinct words, </s> and <unk> among them")
        self.eos, self.unk = self._ids[EOS], self._ids[UNK]

    @classmethod
    def of_bytes(cls) -> "Vocabulary":
        """A byte's id is its value, and a line feed is </s>. No byte is unknown, so `unk` goes unused."""
        spellings = {EOS: BYTE_NAMES[ord("\n")], UNK: BYTE_NAMES[-1]}
        return cls(BYTE_NAMES, unit="byte", spellings=spellings, fixed_ids=True)

    def __len__(self) -> int:
        return len(self.words)

    @cached_property
    def counts(self) -> np.ndarray:
        """How often a training pass shows each word, on average. Never zero, so that logs are finite."""
        rare, rate = self.rarest_words(self.text_counts)
        moved = self.text_counts * rare * rate
        counts = self.text_counts - moved
        counts[self.unk] += moved.sum()
        return np.maximum(counts, 0.5)

    def rarest_words(self, counts: np.ndarray) -> tuple[np.ndarray, float]:
        """Which words stand in for <unk> in a text that has none, and at what share of their occurrences.

        Each gives up half an occurrence a pass, so a text whose rarest words are common hardly changes.
        """
        seen = counts > 0
        seen[self.eos] = False
        if counts[self.unk] or not seen.any() or self.unit == "byte":
            return np.zeros_like(seen), 0.0
        lowest = int(counts[seen].min())
        return seen & (counts == lowest), 0.5 / lowest

    @cached_property
    def names(self) -> Sequence[str]:
        """`words`, with </s>, <unk> and <space> spelled as `units` spells them."""
        if not self.spellings or self.unit == "byte":
            return self.words
        name_of = {self._ids[word]: name for name, word in self.spellings.items()}
        return tuple(name_of.get(number, word) for number, word in enumerate(self.words))

    @cached_property
    def markers(self) -> Markers:
        if self.unit == "byte":
            return NO_MARKERS
        if self.spells_markers:
            return FORMAT_1_MARKERS
        # A table's markers are never words of their own, whatever it calls them.
        return markers_except(() if self.fixed_ids else self._ids, drops_inner_starts=self.version > 1)

    def text_format(self, blank_lines: BlankLines, ids: bool | None) -> TextFormat:
        if self.unit == "byte":
            if ids:
                raise InputError("a byte model reads its text as it is, so it cannot leave out ids")
            return TextFormat("byte", markers=NO_MARKERS)
        return TextFormat(self.unit, self.sentencepiece_model, self.markers, blank_lines, ids)

    def split(self, line: str) -> list[str]:
        """A sentence's words, as they were spelled. For a byte model, the untouched line is one word."""
        if self.unit == "byte":
            return [line] if line else []
        return split_words(line, self.markers)

    def units(self, words: list[str], echo: bool = False) -> list[str]:
        """The units of a sentence's words. With `echo`, markers keep their spelling."""
        canonical = self.markers.canonical(words)
        if echo and canonical != words:
            by_word = zip(words, canonical, self._splitter.split_by_word(canonical), strict=True)
            return [word if unit == name else unit for word, name, units in by_word for unit in units]
        return self._splitter.split(canonical)

    def units_by_word(self, words: list[str]) -> list[list[str]]:
        """`units`, word by word. A <space> goes with the word after it."""
        return self._splitter.split_by_word(self.markers.canonical(words))

    def lookup(self, units: Iterable[str]) -> list[int]:
        """The id of each unit, or OOV, which tells an unknown unit from a literal <unk>."""
        return list(map(self._ids.get, units, repeat(OOV)))

    def encode(self, words: list[str]) -> list[int]:
        """The ids of a sentence's units, without its </s>."""
        return list(map(self._ids.get, self.units(words), repeat(self.unk)))

    def decode(self, ids: Iterable[int]) -> str:
        return self._splitter.join([self.names[number] for number in self._text_ids(ids)])

    def decode_bytes(self, ids: Iterable[int]) -> bytes:
        """`decode` as UTF-8, or a byte model's very bytes."""
        return bytes(self._text_ids(ids)) if self.unit == "byte" else self.decode(ids).encode()

    def with_counts(self, counts: ArrayLike) -> "Vocabulary":
        return self.replace(counts=counts, version=self.version)

    def replace(self, **changes: Any) -> "Vocabulary":
        """A copy in today's format, with these arguments of the constructor changed."""
        names = ["words", "unit", "class_starts", "sentencepiece_model", "spellings", "reserved", "fixed_ids"]
        arguments: dict[str, Any] = {name: getattr(self, name) for name in [*names, "spells_markers"]}
        arguments["counts"] = self.text_counts
        return Vocabulary(**arguments | changes)

    def as_in_training(self) -> "Vocabulary":
        """With the markers that its run began with, so that the run continues on the very same tokens."""
        if self.version > 1:
            return self
        vocabulary = copy.copy(self)
        vocabulary.markers = FORMAT_1_MARKERS
        return vocabulary

    def to_json(self) -> str:
        stored = _Stored(
            version=self.version,
            unit=self.unit,
            words=list(self.words),
            counts=self.text_counts.tolist(),
            class_starts=None if self.class_starts is None else self.class_starts.tolist(),
            sentencepiece_model=self.sentencepiece_model,
            spellings=self.spellings,
            reserved=self.reserved.tolist(),
            fixed_ids=self.fixed_ids,
            spells_markers=self.spells_markers and self.version > 1,
        )
        return msgspec.json.encode(stored).decode()

    @classmethod
    def from_json(cls, text: str | bytes) -> "Vocabulary":
        """Raises ValueError if the text is not what `to_json` writes."""
        stored = msgspec.structs.asdict(msgspec.json.decode(text, type=_Stored))
        stored["version"] = stored["version"] or 1
        if stored["version"] not in (1, FORMAT):
            raise ValueError(f"the vocabulary has format {stored['version']}, which needs a newer rnnlm")
        return cls(**stored)

    @cached_property
    def _splitter(self) -> Words:
        return make_splitter(self.unit, self.sentencepiece_model, self.spells_markers)

    def _text_ids(self, ids: Iterable[int]) -> list[int]:
        numbers = list(ids)
        if numbers and not 0 <= min(numbers) <= max(numbers) < len(self):
            raise InputError(f"word ids must be from 0 to {len(self) - 1}")
        reserved = set(self.reserved.tolist())
        return [number for number in numbers if number not in reserved]

    def _check_arrays(self) -> None:
        if self.text_counts.shape != (len(self),) or self.text_counts.min() < 0:
            raise ValueError("a vocabulary needs a count for each word")
        if (self.unit == "sentencepiece") != bool(self.sentencepiece_model):
            raise ValueError("a SentencePiece model goes with the unit 'sentencepiece'")
        if self.unit == "byte" and list(self.words) != BYTE_NAMES:
            raise ValueError("a vocabulary of bytes has all 256, in order")
        starts = self.class_starts
        if starts is not None and (
            len(starts) < 2 or starts[0] != 0 or starts[-1] != len(self) or np.diff(starts).min() < 1
        ):
            raise ValueError("classes must cover the vocabulary, and none may be empty")
