"""A back-off n-gram model from an ARPA file.

As in KenLM's probing model, an n-gram is known by a 64-bit hash alone, so it takes 16 bytes.
"""

import functools
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rnnlm.corpus.hashing import mix_bits
from rnnlm.corpus.markers import BOS, EOS, MEANINGS, UNK
from rnnlm.corpus.text import read_passages
from rnnlm.errors import InputError

LOWEST_LOG10 = -100.0

Aliases = dict[np.uint64, np.uint64]  # from the key of a marker's spelling to the marker's own

_HEADING = re.compile(r"^[ \t]*\\(data\\|end\\|\d+-grams:)[ \t]*$", re.MULTILINE)
_COUNT = re.compile(r"\s*ngram\s+(\d+)\s*=\s*(\d+)\s*")
_IRSTLM = re.compile(r"\s*([iq]ARPA)\b")
_NUMBER_BYTES = 32
_LOW_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)


class ArpaScores(NamedTuple):
    """One entry for each word and each </s>, sentence after sentence."""

    logprobs: np.ndarray  # float64, natural log
    unknown: np.ndarray  # bool: the word was scored as <unk>


class _Ngrams(NamedTuple):
    keys: np.ndarray
    log10s: np.ndarray
    backoffs: np.ndarray

    def find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The indices of those `keys` that are here, and their rows."""
        # Searching in order stays in cache.
        order = keys.argsort()
        rows = self.keys.searchsorted(keys[order])
        order, rows = order[rows < len(self.keys)], rows[rows < len(self.keys)]
        found = self.keys[rows] == keys[order]
        return order[found], rows[found]


class _Fields:
    """The fields of a block of text, as positions in its bytes. Python strings would be far slower."""

    def __init__(self, text: str) -> None:
        self.bytes = np.frombuffer(f" {text}\n{' ' * _NUMBER_BYTES}".encode(), np.uint8)
        # Other white space may be part of a word: the tools that write these files split at no other.
        blank = self.bytes == ord(" ")
        blank |= self.bytes == ord("\t")
        blank |= self.bytes == ord("\n")
        edges = np.flatnonzero(blank[1:] != blank[:-1])
        self.starts, self.lengths = edges[::2] + 1, edges[1::2] - edges[::2]

    def line_ends(self) -> np.ndarray:
        """The number of fields up to the end of each line."""
        return self.starts.searchsorted(np.flatnonzero(self.bytes == ord("\n")))

    def hashes(self, fields: np.ndarray | slice = slice(None)) -> np.ndarray:
        eights = np.ndarray(len(self.bytes) - 7, "<u8", self.bytes, strides=(1,))
        starts, lengths = self.starts[fields], self.lengths[fields]
        hashes = mix_bits(eights[starts] & _LOW_BYTES[np.minimum(lengths, 8)])
        longer, done = np.flatnonzero(lengths > 8), 8
        while len(longer):
            left = lengths[longer] - done
            hashes[longer] = _extend(
                hashes[longer], eights[starts[longer] + done] & _LOW_BYTES[left.clip(0, 8)]
            )
            longer, done = longer[left > 8], done + 8
        return hashes

    def numbers(self, fields: np.ndarray) -> np.ndarray:
        """NaN where a field is not a number."""
        starts, lengths = self.starts[fields], self.lengths[fields]
        width = lengths.max(initial=0) + 1
        if width <= _NUMBER_BYTES:
            rows = sliding_window_view(self.bytes, width)[starts]
            rows = np.where(
                np.arange(width, dtype=np.uint8) < lengths.astype(np.uint8)[:, None], rows, ord(" ")
            )
            rows[:, -1] = ord(",")
            # Nearly every number is also JSON, which has much the fastest parser.
            with suppress(ValueError):
                numbers = msgspec.json.decode(b"[%b]" % rows.tobytes()[:-1], type=list[float])
                if len(numbers) == len(starts):
                    return np.fromiter(numbers, np.float64, len(numbers))
        spans = zip(starts, starts + lengths, strict=True)
        return np.array([_float_or_nan(self.bytes[start:end].tobytes()) for start, end in spans])


def _float_or_nan(field: bytes) -> float:
    try:
        return float(field)
    except ValueError:
        return math.nan


def _extend(keys: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    return mix_bits(keys * 0x9E3779B97F4A7C15 + hashes)


_BOS, _EOS, _UNK, _UPPER_UNK = _Fields(f"{BOS} {EOS} {UNK} {UNK.upper()}").hashes()


def _aliases(words: np.ndarray) -> Aliases:
    """How a file with these words spells the markers. Beside </s>, <eos> is an ordinary word."""
    spellings, meanings = (_Fields(" ".join(column)).hashes() for column in (MEANINGS, MEANINGS.values()))
    chosen = np.isin(spellings, words) & ~np.isin(meanings, words)
    return {_UPPER_UNK: _UNK} | dict(zip(spellings[chosen], meanings[chosen], strict=True))


def _renamed(keys: np.ndarray, aliases: Aliases) -> np.ndarray:
    for spelling, meaning in aliases.items():
        keys[keys == spelling] = meaning
    return keys


class ArpaModel:
    def __init__(self, path: str | Path) -> None:
        self.path = path
        self._tables, self._aliases = _read_tables(path)
        self.order = len(self._tables)
        self.counts = [len(table.keys) for table in self._tables]
        if _EOS not in self._tables[0].keys:
            raise InputError(f"{path} has no {EOS} among its 1-grams, so it cannot end a sentence")
        # <eos> and <sos/eos> both end a sentence and start the next.
        self._bos = _EOS if _BOS not in self._tables[0].keys and _EOS in self._aliases.values() else _BOS
        # The keys before a sentence's first word. No word has the key 0.
        self.start = (*[0] * self.order, int(self._bos))[2:]

    def keys(self, words: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Each word's key, for `logprobs`, and whether it is unknown and so has the key of <unk>."""
        keys = _renamed(_Fields(" ".join(words)).hashes(), self._aliases)
        unknown = np.ones(len(keys), bool)
        unknown[self._tables[0].find(keys)[0]] = False
        # Inside a sentence <s> is no word, though some files give it probability 1.
        unknown |= keys == _BOS
        keys[unknown] = _UNK
        return keys, unknown

    def logprobs(self, ngrams: np.ndarray) -> np.ndarray:
        """ln P of the last word of each row of keys, [n, order], after the others."""
        log10s = np.full(len(ngrams), LOWEST_LOG10)
        for context, table in enumerate(self._tables):
            keys = ngrams[:, -1]
            if context:
                # Back off from this context, unless the whole n-gram is listed.
                before = functools.reduce(_extend, ngrams[:, -1 - context : -1].T)
                positions, rows = self._tables[context - 1].find(before)
                log10s[positions] += self._tables[context - 1].backoffs[rows]
                keys = _extend(before, keys)
            positions, rows = table.find(keys)
            log10s[positions] = table.log10s[rows]
        return log10s * math.log(10)

    def score(self, sentences: Sequence[Sequence[str]]) -> ArpaScores:
        """Score every word and </s> of each sentence, from <s>. The words are a vocabulary's `units`."""
        words, unknown = self.keys([f"{BOS} {' '.join(sentence)} {EOS}" for sentence in sentences])
        lengths = np.array([len(sentence) + 2 for sentence in sentences], np.int64)
        history = np.arange(len(words)) - np.repeat(lengths.cumsum() - lengths, lengths)
        words[history == 0] = self._bos

        log10s, backoffs = np.full(len(words), LOWEST_LOG10), np.zeros(len(words))
        keys = words
        for context, table in enumerate(self._tables):
            if context:
                keys = _extend(np.roll(keys, 1), words)
            # Back off from the context that ends at the previous word, unless the whole n-gram is listed.
            log10s += np.roll(backoffs, 1)
            positions, rows = table.find(keys)
            inside = history[positions] >= context
            positions, rows = positions[inside], rows[inside]
            log10s[positions] = table.log10s[rows]
            backoffs.fill(0)
            backoffs[positions] = table.backoffs[rows]
        return ArpaScores(log10s[history > 0] * math.log(10), unknown[history > 0])


def _read_tables(path: str | Path) -> tuple[list[_Ngrams], Aliases]:
    declared: dict[int, int] = {}
    parts: dict[int, list[_Ngrams]] = {}
    aliases: Aliases = {}

    def find_aliases() -> Aliases:
        return _aliases(np.concatenate([np.zeros(0, np.uint64), *(part.keys for part in parts.get(1, ()))]))

    for order, line, text in _read_sections(path):
        if order == 0:
            declared.update(_parse_counts(text, path, line))
        elif order in declared:
            if order > 1:
                aliases = aliases or find_aliases()
            parts.setdefault(order, []).append(_parse_ngrams(text, order, aliases, path, line))
        else:
            raise InputError(f"{path}, line {line}: the header has no line `ngram {order}=COUNT`")
    aliases = aliases or find_aliases()
    for part in parts.get(1, ()):
        _renamed(part.keys, aliases)
    tables = []
    for order in range(1, len(declared) + 1):
        table = _merge(parts.pop(order, []) or [_parse_ngrams("", order, aliases, path, 0)])
        found, promised = len(table.keys), declared.get(order, "nothing")
        if found != promised:
            raise InputError(f"{path} has {found} {order}-grams, but its header says {promised}")
        tables.append(table)
    if not tables:
        raise InputError(f"{path} has no n-grams")
    return tables, aliases


def _read_sections(path: str | Path) -> Iterator[tuple[int, int, str]]:
    """Yield blocks of whole lines, each after its order (0 for the header) and its first line's number."""
    order = None
    for line, passage in read_passages(path):
        text = unicodedata.normalize("NFC", passage)
        if order is None and (other := _IRSTLM.match(text)):
            raise InputError(
                f"{path} is in IRSTLM's {other[1]} format, whose numbers are not those of an ARPA file: "
                "convert it with `compile-lm --text=yes`, from the model before any quantising"
            )
        *pieces, rest = _HEADING.split(text) if "\\" in text else [text]
        for body, heading in zip(pieces[::2], pieces[1::2], strict=True):
            if order is not None:
                yield order, line, body
            line += body.count("\n")
            if heading == "data\\":
                order = 0
            elif order is not None:
                if heading == "end\\":
                    return
                order = int(heading.partition("-")[0])
        if order is not None:
            yield order, line, rest
    if order is None:
        raise InputError(f"{path} is not an ARPA file: it has no line \\data\\")
    raise InputError(f"{path} is cut short: it has no line \\end\\")


def _parse_counts(text: str, path: str | Path, first_line: int) -> Iterator[tuple[int, int]]:
    for number, line in enumerate(text.split("\n"), first_line):
        if match := _COUNT.fullmatch(line):
            yield int(match[1]), int(match[2])
        elif line.strip():
            raise InputError(f"{path}, line {number}: expected `ngram ORDER=COUNT` or \\1-grams:")


def _parse_ngrams(text: str, order: int, aliases: Aliases, path: str | Path, first_line: int) -> _Ngrams:
    fields = _Fields(text)
    ends = fields.line_ends()
    sizes = np.diff(ends, prepend=0)
    lines = np.flatnonzero(sizes)
    firsts, sizes = (ends - sizes)[lines], sizes[lines]

    log10s, backoffs = fields.numbers(firsts), np.zeros(len(lines))
    has_backoff = sizes == order + 2
    backoffs[has_backoff] = fields.numbers(firsts[has_backoff] + order + 1)
    sound = (has_backoff | (sizes == order + 1)) & (log10s < -LOWEST_LOG10) & (backoffs < -LOWEST_LOG10)
    if not sound.all():
        raise InputError(
            f"{path}, line {first_line + lines[sound.argmin()]}: "
            f"expected a log10 probability, {order} word{'s' * (order > 1)} and an optional back-off"
        )

    keys = _renamed(fields.hashes(firsts + 1), aliases)
    for column in range(2, order + 1):
        keys = _extend(keys, _renamed(fields.hashes(firsts + column), aliases))
    # Some tools write -inf, and a score must be finite.
    return _Ngrams(keys, *(values.clip(LOWEST_LOG10).astype(np.float32) for values in (log10s, backoffs)))


def _merge(parts: list[_Ngrams]) -> _Ngrams:
    """Sort the parts into one table. Empties `parts`, to free their memory early."""
    keys, log10s, backoffs = map(np.concatenate, zip(*parts, strict=True))
    parts.clear()
    order = keys.argsort()
    return _Ngrams(keys[order], log10s[order], backoffs[order])
