"""The one place that opens users' text and splits it into words."""

import codecs
import io
import logging
import os
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from xopen import xopen

from rnnlm.config.schema import BlankLines
from rnnlm.corpus.markers import ALL_MARKERS, Markers, may_hold_markers
from rnnlm.errors import InputError, RnnlmError

# For files that are read by whole lines. Text to train or evaluate on may have lines of any length.
MAX_LINE_CHARACTERS = 2**27

# A path, or None or "-" for standard input.
Source = str | Path | None

_READ_BYTES = 2**18
# So much text is split at a time that its words stay in the processor's cache. A longer line comes in parts.
_PART_CHARACTERS = 2**15
# Kept back where a word is cut: longer than any marker, and than any letter with its accents.
_WORD_TAIL = 64
_LINES_THAT_SHOW_IDS = 10_000

# How a file starts, what it is, and what to do.
_OTHER_FILES = [
    (rb"mmap lm ", "a KenLM binary", "an n-gram model must be the ARPA file that it was built from"),
    (rb"PK\x03\x04", "a zip archive", "unpack it, and name the files inside"),
    (rb".{257}ustar[\0 ]", "a tar archive", "unpack it, and name the files inside"),
    (
        rb"\n.\n.{2,40}\x15.{4}[\x18\n]",
        "a SentencePiece model",
        'as data.vocab, it needs data.unit = "sentencepiece"',
    ),
    (rb".{4}\0{4}\{\"", "a safetensors file", "check the order of the arguments"),
]

logger = logging.getLogger("rnnlm")


class Sentences(NamedTuple):
    """Some sentences of a text, as lists of words.

    With a `sequel`, the last is only part of a very long line, and the next group's first goes on with it.
    `sequel` is then the word that comes next, or "" where the cut falls inside a word.
    """

    words: list[list[str]]
    sequel: str | None = None


def source_name(source: Source) -> str:
    """What messages call the source."""
    return "standard input" if _is_standard_input(source) else str(source)


def is_regular_file(source: Source) -> bool:
    """Whether the source can be read more than once."""
    return not _is_standard_input(source) and os.path.isfile(str(source))  # noqa: PTH113


def split_fields(line: str) -> list[str]:
    return unicodedata.normalize("NFC", line.replace("\ufeff", "")).split()


def split_words(line: str, markers: Markers = ALL_MARKERS) -> list[str]:
    fields = split_fields(line)
    return markers.strip(fields) if may_hold_markers(line) else fields


def read_sentence_groups(
    source: Source,
    blank_lines: BlankLines = "skip",
    *,
    markers: Markers = ALL_MARKERS,
    ids: bool | None = False,
) -> Iterator[list[list[str]]]:
    """Yield the words of whole sentences, many sentences at a time."""
    begun: list[str] = []
    inside_word = False
    for sentences, sequel in read_sentence_parts(source, blank_lines, markers, ids):
        if begun and sentences:
            if inside_word:
                begun[-1] += sentences[0].pop(0)
            begun += sentences[0]
            sentences[0], begun = begun, []
        if sequel is not None:
            begun, inside_word = sentences.pop(), not sequel
        yield sentences


def read_sentence_parts(
    source: Source, blank_lines: BlankLines, markers: Markers, ids: bool | None
) -> Iterator[Sentences]:
    """Yield a text in parts of bounded size, with markers in their canonical spelling.

    `ids` says whether lines start with an utterance id. If it is None, a text that plainly has them is an
    error. So is a text without a word.
    """
    id_check = _IdCheck(source_name(source), ids)
    has_words = False
    rest = ""  # of a line whose end has not arrived
    line_begun = False  # whether that line's first field is behind us
    for block in chain(_slices(_decode(read_blocks(source), source_name(source))), [None]):
        text = unicodedata.normalize("NFC", rest + (("\n" if rest else "") if block is None else block))
        *lines, rest = text.split("\n")
        is_cut = len(rest) > _PART_CHARACTERS
        sentences = list(map(str.split, [*lines, rest] if is_cut else lines))
        if not sentences:
            continue
        id_check.see(sentences[line_begun:])
        if ids:
            for fields in sentences[line_begun:]:
                del fields[:1]

        sequel = None
        if is_cut:
            line_begun = bool(rest.strip()) or (line_begun and not lines)
            words, sequel, rest = _cut_line(sentences.pop(), markers, ends_in_word=not rest[-1].isspace())
        else:
            line_begun = False
        if may_hold_markers(text):
            sentences = [markers.canonical(markers.strip(fields)) for fields in sentences]
        if blank_lines == "skip":
            sentences = list(filter(None, sentences))
        if sequel is not None:
            sentences.append(words)
        has_words = has_words or any(sentences)
        yield Sentences(sentences, sequel)
    if not has_words:
        raise InputError(f"{source_name(source)} is empty: it holds no sentence")
    id_check.finish()


def _slices(blocks: Iterable[str]) -> Iterator[str]:
    for block in blocks:
        for start in range(0, len(block), _PART_CHARACTERS):
            yield block[start : start + _PART_CHARACTERS]


def _cut_line(fields: list[str], markers: Markers, ends_in_word: bool) -> tuple[list[str], str | None, str]:
    """Divide the start of a line into words to hand on, their sequel, and text to read again with the rest.

    The last real word is kept back, with the markers after it, which may turn out to end the line.
    """
    unsure = fields.pop() if ends_in_word and fields else ""
    if len(unsure) > 2 * _WORD_TAIL:
        words = markers.canonical(markers.strip([*fields, unsure[:-_WORD_TAIL]]))
        return words, "", unsure[-_WORD_TAIL:]
    last = len(fields) - 1
    while last > 0 and fields[last] in markers.dropped_at_ends:
        last -= 1
    words = markers.canonical(markers.strip(fields[: last + 1]))
    rest = " ".join([*fields[max(last, 0) :], unsure]) or " "
    return (words[:-1], words[-1], rest) if len(words) > 1 else ([], None, rest)


class _IdCheck:
    """Compares `ids` with what the first lines of a text look like."""

    def __init__(self, name: str, ids: bool | None) -> None:
        self._name, self._ids = name, ids
        self._first_fields: list[str] = []
        self._lines_with_words = 0
        self._done = ids is False

    def see(self, lines: list[list[str]]) -> None:
        if not self._done:
            self._first_fields += [fields[0] for fields in lines if fields]
            self._lines_with_words += sum(len(fields) > 1 for fields in lines)
            if len(self._first_fields) >= _LINES_THAT_SHOW_IDS:
                self.finish()

    def finish(self) -> None:
        if self._done:
            return
        self._done = True
        fields = self._first_fields
        all_differ = len(set(fields)) == len(fields)
        have_digits = all(re.search(r"\d", field) for field in fields)
        if (
            self._ids is None
            and all_differ
            and have_digits
            and self._lines_with_words > max(len(fields) / 2, 1)
        ):
            raise InputError(
                f"{self._name}: each line seems to start with an utterance id, such as {fields[0]!r}. "
                "Set data.ids = true (--ids) to leave them out, or false (--no-ids) if they are words"
            )
        if self._ids and not (all_differ or have_digits):
            logger.warning(
                f"warning: {self._name} seems to have no ids, yet each line's first word is left out"
            )


def read_lines(source: Source) -> Iterator[str]:
    """Yield every line, blank ones too, without its line end."""
    return chain.from_iterable(read_line_groups(source))


def read_rows(source: Source) -> Iterator[tuple[int, list[str]]]:
    """Yield the number, from 1, and the fields of each line that has any."""
    for number, line in enumerate(read_lines(source), 1):
        if fields := split_fields(line):
            yield number, fields


def read_line_groups(source: Source) -> Iterator[list[str]]:
    """Yield the whole lines that have arrived so far, so that a pipe's writer can wait for an answer."""
    return (passage.split("\n") for _, passage in read_passages(source))


def read_byte_lines(source: Source) -> Iterator[list[str]]:
    """`read_line_groups` for a byte model: only LF ends a line, and bytes that are not UTF-8 are escaped."""
    blocks = codecs.iterdecode(read_blocks(source), "utf-8", "surrogateescape")
    return (passage.split("\n") for _, passage in _whole_lines(blocks, source_name(source)))


def read_passages(source: Source) -> Iterator[tuple[int, str]]:
    """Yield runs of whole lines with LF between them, each after the number of its first line."""
    return decode_passages(read_blocks(source), source_name(source))


def decode_passages(blocks: Iterable[bytes], name: str) -> Iterator[tuple[int, str]]:
    """`read_passages`, for a caller that has opened the file to look at its first bytes."""
    return _whole_lines(_decode(blocks, name), name)


def _whole_lines(blocks: Iterator[str], name: str) -> Iterator[tuple[int, str]]:
    lines_done = 0
    unfinished: list[str] = []
    unfinished_length = 0
    for text in blocks:
        finished, line_end, rest = text.rpartition("\n")
        unfinished_length += text.index("\n") if line_end else len(text)
        if unfinished_length > MAX_LINE_CHARACTERS:
            raise InputError(
                f"{name}, line {lines_done + 1}: longer than {MAX_LINE_CHARACTERS:,} characters; "
                "put one sentence on each line"
            )
        if line_end:
            yield lines_done + 1, "".join([*unfinished, finished])
            lines_done += text.count("\n")
            unfinished, unfinished_length = [], len(rest)
        unfinished.append(rest)
    if unfinished_length:
        yield lines_done + 1, "".join(unfinished)


def _decode(blocks: Iterable[bytes], name: str) -> Iterator[str]:
    """Yield the text as it arrives, with LF for every line end and no byte-order mark."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8")(), translate=True)
    lines_done = 0
    for number, block in enumerate(chain(blocks, [b""])):
        try:
            # UTF-16 without a byte-order mark can be valid UTF-8, so its zeros are made invalid.
            text = decoder.decode(block.replace(b"\0", b"\xff"), final=not block)
        except UnicodeDecodeError as error:
            for start, kind, remedy in _OTHER_FILES:
                if number == 0 and re.match(start, block, re.DOTALL):
                    raise InputError(f"{name} is {kind}, where a text file is expected: {remedy}") from error
            line = lines_done + len((error.object[: error.start] + b".").splitlines())
            fault = "this has zero bytes, as UTF-16 does" if b"\0" in block else "this is not UTF-8 text"
            raise InputError(f"{name}, line {line}: {fault}; save the file as UTF-8") from error
        lines_done += text.count("\n")
        # Files joined by `cat` have byte-order marks in the middle too.
        yield text.replace("\ufeff", "")


def unreadable(name: str | Path, error: OSError) -> InputError:
    return InputError(f"cannot read {name}: {error.strerror or error}")


def read_blocks(source: Source) -> Iterator[bytes]:
    """Yield the bytes as they arrive, decompressed."""
    name = source_name(source)
    if _is_standard_input(source) and sys.stdin is None:
        raise InputError("cannot read standard input: it is closed")
    try:
        with ExitStack() as stack:
            stream: Any = (
                sys.stdin.buffer if _is_standard_input(source) else stack.enter_context(Path(name).open("rb"))
            )
            stream = xopen(stream, "rb", threads=0)
            while block := stream.read1(_READ_BYTES):
                yield block
    except (MemoryError, RnnlmError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise unreadable(name, error) from error
        # Each decompressor that xopen may choose has error classes of its own.
        raise InputError(f"{name} is cut short or is not the compressed file it seems: {error}") from error


def _is_standard_input(source: Source) -> bool:
    return source is None or os.fspath(source) == "-"
