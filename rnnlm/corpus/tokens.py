"""Text as a file of token codes, which gives readers random access without holding it in memory.

A code is an int32: the id, then a bit that marks a sentence's end, then two bits that are 1 for an
ordinary token and 2 for an OOV. Zero is padding. The codes are followed by a summary, and its length.
"""

import hashlib
import logging
import os
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import IO

import msgspec
import numpy as np

from rnnlm.config.schema import BlankLines
from rnnlm.corpus.cache import Fingerprint, mark_used
from rnnlm.corpus.text import read_sentence_groups, source_name
from rnnlm.corpus.vocab import OOV, Vocabulary
from rnnlm.errors import RnnlmError
from rnnlm.files import cache_directory, replacing

ID_SHIFT, END_BIT, KIND_BITS = 3, 4, 3
ORDINARY, UNKNOWN = 1, 2
BLOCK_TOKENS = 2**14

logger = logging.getLogger("rnnlm")


class _Summary(msgspec.Struct):
    tokens: int = 0
    sentences: int = 0
    words: int = 0
    oovs: int = 0
    characters: int = 0
    counts: list[int] = []
    block_starts: list[int] = []


class TokenFile:
    """An open file of codes.

    `tokens` is the units plus one </s> a sentence. `characters` counts one space between words and one
    end a sentence. `counts` is by id. `block_starts` cuts the file between sentences, and ends with `tokens`.
    """

    def __init__(self, file: IO[bytes], digests: dict[str, str]) -> None:
        """Raises ValueError if the file is not whole."""
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        end = os.fstat(self._descriptor).st_size - 8
        length = int.from_bytes(os.pread(self._descriptor, 8, max(end, 0)), "little")
        if not 0 < length < end:
            raise ValueError("no summary")
        summary = msgspec.msgpack.decode(os.pread(self._descriptor, length, end - length), type=_Summary)
        if summary.tokens * 4 + length != end:
            raise ValueError("wrong size")
        self.digests = digests
        self.tokens, self.sentences, self.words = summary.tokens, summary.sentences, summary.words
        self.oovs, self.characters = summary.oovs, summary.characters
        self.counts = np.array(summary.counts, np.int64)
        self.block_starts = np.array([*summary.block_starts, summary.tokens], np.int64)

    def read_into(self, codes: np.ndarray, start: int) -> None:
        """Fill a contiguous int32 array with the codes from position `start`."""
        if os.preadv(self._descriptor, [codes.data], start * 4) != codes.nbytes:
            raise RnnlmError(f"a file in {cache_directory('tokens')} was cut short while in use")

    def mark_used(self) -> None:
        mark_used(self._descriptor)


def tokenize(
    files: Sequence[Path], vocabulary: Vocabulary, blank_lines: BlankLines = "skip", *, cache: bool = True
) -> TokenFile:
    """Turn the texts, one after another, into codes. Pass `cache=False` for a text that is used once."""
    texts = Fingerprint(files)
    digests = dict(texts.digests)
    directory = cache_directory("tokens")

    def write(target: IO[bytes]) -> TokenFile:
        _write_codes(target, files, vocabulary, blank_lines, digests)
        texts.require_unchanged()
        return TokenFile(target, digests)

    settings = (blank_lines, vocabulary.unit, vocabulary.words, vocabulary.sentencepiece_model)
    path = texts.cache_path("tokens", *settings) if cache else None
    if path is None:
        try:
            with tempfile.TemporaryFile(dir=directory) as temporary:
                return write(temporary)
        except OSError as error:
            raise RnnlmError(f"cannot write in {directory}: {error.strerror or error}") from error

    with suppress(OSError, ValueError), path.open("rb") as cached:
        return TokenFile(cached, digests)
    logger.info("Tokenising %s into %s", files[0] if len(files) == 1 else f"{len(files)} files", directory)
    # Jobs that race write the same bytes under names of their own, so no lock is needed.
    with replacing(path) as partial, partial.open("w+b") as target:
        return write(target)


def _write_codes(
    target: IO[bytes],
    files: Sequence[Path],
    vocabulary: Vocabulary,
    blank_lines: BlankLines,
    digests: dict[str, str],
) -> None:
    """Also adds the digest of each pipe, which cannot be read twice, to `digests`."""
    summary = _Summary(block_starts=[0])
    counts = np.zeros(len(vocabulary), np.int64)
    for file in files:
        pipe_digest = None if str(file) in digests else hashlib.sha256()
        for sentences in filter(None, read_sentence_groups(file, blank_lines)):
            codes = _encode(sentences, vocabulary)
            target.write(codes.data)
            if pipe_digest:
                pipe_digest.update(codes.data)
            np.add.at(counts, codes >> ID_SHIFT, 1)
            _add_to_summary(summary, sentences, codes)
        if pipe_digest:
            digests[source_name(file)] = pipe_digest.hexdigest()
    summary.counts = counts.tolist()
    summary.block_starts = [start for start in summary.block_starts if start < summary.tokens]
    footer = msgspec.msgpack.encode(summary)
    target.write(footer + len(footer).to_bytes(8, "little"))
    target.flush()


def _encode(sentences: list[list[str]], vocabulary: Vocabulary) -> np.ndarray:
    units = list(map(vocabulary.units, sentences))
    ids = np.array(vocabulary.lookup(chain.from_iterable(units)), np.int32)
    codes = np.where(ids == OOV, vocabulary.unk << ID_SHIFT | UNKNOWN, ids << ID_SHIFT | ORDINARY)
    return np.insert(codes, np.cumsum(list(map(len, units))), end_code(vocabulary))


def end_code(vocabulary: Vocabulary) -> int:
    return vocabulary.eos << ID_SHIFT | END_BIT | ORDINARY


def _add_to_summary(summary: _Summary, sentences: list[list[str]], codes: np.ndarray) -> None:
    next_starts = summary.tokens + np.flatnonzero(codes & END_BIT) + 1
    block_numbers = np.diff(next_starts // BLOCK_TOKENS, prepend=summary.tokens // BLOCK_TOKENS)
    summary.block_starts += next_starts[block_numbers > 0].tolist()
    summary.tokens += len(codes)
    summary.sentences += len(sentences)
    summary.words += sum(map(len, sentences))
    summary.oovs += int(np.count_nonzero(codes & UNKNOWN))
    summary.characters += sum(map(len, map(" ".join, sentences))) + len(sentences)
