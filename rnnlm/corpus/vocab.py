"""The units that a model knows, with their ids, counts and classes."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import repeat
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from rnnlm.config.schema import DataConfig, Unit
from rnnlm.corpus.classes import classes_by_frequency, classes_from_labels
from rnnlm.corpus.counting import count_units
from rnnlm.corpus.text import BOS, EOS, UNK
from rnnlm.corpus.units import Pieces, Words, make_splitter, read_sentencepiece, train_sentencepiece
from rnnlm.corpus.vocab_files import Listing, read_class_file, read_vocabulary_file
from rnnlm.errors import InputError

MAX_VOCABULARY = 10_000_000
OOV = -1

logger = logging.getLogger("rnnlm")


class _Stored(msgspec.Struct, omit_defaults=True):
    """A vocabulary as model files hold it."""

    version: int
    unit: Unit
    words: list[str]
    counts: list[int]
    class_starts: list[int] | None = None
    sentencepiece_model: bytes | None = None


class Vocabulary:
    def __init__(
        self,
        words: Sequence[str],
        counts: ArrayLike | None = None,
        *,
        unit: Unit = "word",
        class_starts: ArrayLike | None = None,
        sentencepiece_model: bytes | None = None,
    ) -> None:
        """`words` hold </s> and <unk>; `counts` are their occurrences in the training text."""
        self.words: Sequence[str] = tuple(words)
        self.text_counts = np.ones(len(words), np.int64) if counts is None else np.asarray(counts, np.int64)
        self.unit: Unit = unit
        self.class_starts = None if class_starts is None else np.asarray(class_starts, np.int32)
        self.sentencepiece_model = sentencepiece_model
        self._ids = {word: number for number, word in enumerate(words)}
        self._check()
        self.eos, self.unk = self._ids[EOS], self._ids[UNK]

    def __len__(self) -> int:
        return len(self.words)

    @cached_property
    def counts(self) -> np.ndarray:
        """How often a training pass shows each word, on average. Never zero, so that logs are finite."""
        rare, rate = rarest_words(self.text_counts, self.eos, self.unk)
        moved = self.text_counts * rare * rate
        counts = self.text_counts - moved
        counts[self.unk] += moved.sum()
        return np.maximum(counts, 0.5)

    def units(self, words: list[str]) -> list[str]:
        return self._splitter.split(words)

    def lookup(self, units: Iterable[str]) -> list[int]:
        """The id of each unit, or OOV, which tells an unknown unit from a literal <unk>."""
        return list(map(self._ids.get, units, repeat(OOV)))

    def encode(self, words: list[str]) -> list[int]:
        """The ids of a sentence's units, without its </s>."""
        return list(map(self._ids.get, self.units(words), repeat(self.unk)))

    def decode(self, ids: Iterable[int]) -> str:
        return self._splitter.join([self.words[number] for number in ids])

    def to_json(self) -> str:
        starts = None if self.class_starts is None else self.class_starts.tolist()
        stored = _Stored(
            1, self.unit, list(self.words), self.text_counts.tolist(), starts, self.sentencepiece_model
        )
        return msgspec.json.encode(stored).decode()

    @classmethod
    def from_json(cls, text: str | bytes) -> "Vocabulary":
        """Raises ValueError if the text is not what `to_json` writes."""
        stored = msgspec.json.decode(text, type=_Stored)
        if stored.version != 1:
            raise ValueError(f"the vocabulary has format {stored.version}, which needs a newer rnnlm")
        return cls(
            stored.words,
            stored.counts,
            unit=stored.unit,
            class_starts=stored.class_starts,
            sentencepiece_model=stored.sentencepiece_model,
        )

    @cached_property
    def _splitter(self) -> Words:
        return make_splitter(self.unit, self.sentencepiece_model)

    def _check(self) -> None:
        if len(self._ids) != len(self) or EOS not in self._ids or UNK not in self._ids:
            raise ValueError("a vocabulary needs distinct words, </s> and <unk> among them")
        if self.text_counts.shape != (len(self),) or self.text_counts.min() < 0:
            raise ValueError("a vocabulary needs a count for each word")
        if (self.unit == "sentencepiece") != bool(self.sentencepiece_model):
            raise ValueError("a SentencePiece model goes with the unit 'sentencepiece'")
        starts = self.class_starts
        if starts is not None and (
            len(starts) < 2 or starts[0] != 0 or starts[-1] != len(self) or np.diff(starts).min() < 1
        ):
            raise ValueError("classes must cover the vocabulary, and none may be empty")


def rarest_words(counts: np.ndarray, eos: int, unk: int) -> tuple[np.ndarray, float]:
    """Which words stand in for <unk> in a text that has none, and at what share of their occurrences.

    Each gives up half an occurrence a pass, so a text whose rarest words are common hardly changes.
    """
    seen = counts > 0
    seen[eos] = False
    if counts[unk] or not seen.any():
        return np.zeros_like(seen), 0.0
    lowest = int(counts[seen].min())
    return seen & (counts == lowest), 0.5 / lowest


def build_vocabulary(data: DataConfig, files: Sequence[Path], classes: int | None) -> Vocabulary:
    """The vocabulary that `data` asks for, counted on `files`. `classes` is None for a model without any."""
    given = Path(data.dir, data.vocab) if data.vocab else None
    model, listing, size = None, None, data.vocab_size
    if data.unit == "sentencepiece":
        model = read_sentencepiece(given) if given else train_sentencepiece(files, size)
        if data.min_count > 1 or (given and size):
            logger.warning("data.min_count and data.vocab_size cut no piece from a SentencePiece model")
        listing, size, min_count = Listing(Pieces(model).inventory()), None, 1
    else:
        listing, min_count = read_vocabulary_file(given) if given else None, data.min_count

    counted = count_units(files, data.unit, model, data.blank_lines)
    words = _choose_words(counted, listing, size, min_count)
    counts = np.array([counted[word] for word in words], np.int64)
    counts[words.index(UNK)] += counted.total() - counts.sum()
    if given and counts[words.index(UNK)] + counted[EOS] == counted.total():
        raise InputError(f"no word of {files[0]} is in the vocabulary {given}")

    order = np.arange(len(words)) if listing else np.argsort(-counts, kind="stable")
    words, counts = [words[number] for number in order], counts[order]
    starts = None
    if classes is not None:
        class_of = _choose_classes(data, words, counts, listing, classes)
        order = np.argsort(class_of, kind="stable")
        words, counts = [words[number] for number in order], counts[order]
        starts = np.append(np.unique(class_of[order], return_index=True)[1], len(words))
    elif data.class_file:
        logger.warning("data.class_file is not used, because the model has no class output")
    return Vocabulary(words, counts, unit=data.unit, class_starts=starts, sentencepiece_model=model)


def _choose_words(
    counted: Counter[str], listing: Listing | None, size: int | None, min_count: int
) -> list[str]:
    """The words to keep, in the listing's order or else alphabetically, with </s> and <unk>."""
    candidates = dict.fromkeys([*(listing.words if listing else sorted(counted)), EOS, UNK])
    # A listed word that the training text lacks is there on purpose.
    least = min_count if min_count > 1 else 0
    ordinary = [word for word in candidates if word not in (BOS, EOS, UNK) and counted[word] >= least]
    if size is not None:
        ordinary = sorted(ordinary, key=counted.__getitem__, reverse=True)[: size - 2]
    if len(ordinary) + 2 > MAX_VOCABULARY:
        raise InputError(
            f"a vocabulary of {len(ordinary) + 2:,} words is over the limit of {MAX_VOCABULARY:,}: "
            "set data.vocab_size or data.min_count"
        )
    if not ordinary and min_count > 1:
        raise InputError(f"no word occurs {min_count} times: lower the minimum count (data.min_count)")
    kept = {*ordinary, EOS, UNK}
    return [word for word in candidates if word in kept]


def _choose_classes(
    data: DataConfig, words: list[str], counts: np.ndarray, listing: Listing | None, classes: int
) -> np.ndarray:
    if data.class_file:
        path = Path(data.dir, data.class_file)
        return classes_from_labels(words, read_class_file(path, listing.words if listing else words), path)
    if listing and listing.classes:
        return classes_from_labels(words, listing.classes, Path(data.dir, data.vocab or ""))
    return classes_by_frequency(counts, classes)
