"""The one place that opens users' text and splits it into words."""

import codecs
import io
import os
import sys
import unicodedata
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

from xopen import xopen

from rnnlm.config.schema import BlankLines
from rnnlm.errors import InputError

BOS, EOS, UNK = "<s>", "</s>", "<unk>"
# Above text8, which is one line of 100 million characters.
MAX_LINE_CHARACTERS = 2**27

# A path, or None or "-" for standard input.
Source = str | Path | None

_READ_BYTES = 2**18
_MARKERS = frozenset((BOS, EOS))


def source_name(source: Source) -> str:
    """What messages call the source."""
    return "standard input" if _is_standard_input(source) else str(source)


def is_regular_file(source: Source) -> bool:
    """Whether the source can be read more than once."""
    return not _is_standard_input(source) and os.path.isfile(str(source))  # noqa: PTH113


def split_fields(line: str) -> list[str]:
    return unicodedata.normalize("NFC", line).split()


def strip_markers(fields: list[str]) -> list[str]:
    """Drop the <s> and </s> that a sentence already has at its ends."""
    start, end = 0, len(fields)
    while start < end and fields[end - 1] in _MARKERS:
        end -= 1
    while start < end and fields[start] in _MARKERS:
        start += 1
    return fields if end - start == len(fields) else fields[start:end]


def split_words(line: str) -> list[str]:
    fields = split_fields(line)
    return strip_markers(fields) if "s>" in line else fields


def read_sentence_groups(source: Source, blank_lines: BlankLines = "skip") -> Iterator[list[list[str]]]:
    """Yield the words of each sentence, many sentences at a time. A text without a word is an error."""
    has_words = False
    for lines in read_line_groups(source):
        sentences = list(map(split_words, lines))
        has_words = has_words or any(sentences)
        yield sentences if blank_lines == "keep" else list(filter(None, sentences))
    if not has_words:
        raise InputError(f"{source_name(source)} is empty: it holds no sentence")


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


def read_passages(source: Source) -> Iterator[tuple[int, str]]:
    """Yield runs of whole lines with LF between them, each after the number of its first line."""
    name = source_name(source)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8")(), translate=True)
    lines_done = 0
    unfinished: list[str] = []
    unfinished_length = 0
    for block in chain(_read_blocks(source), [b""]):
        try:
            # UTF-16 without a byte-order mark can be valid UTF-8, so its zeros are made invalid.
            text = decoder.decode(block.replace(b"\0", b"\xff"), final=not block)
        except UnicodeDecodeError as error:
            line = lines_done + len((error.object[: error.start] + b".").splitlines())
            raise InputError(
                f"{name}, line {line}: this is not UTF-8 text; save the file as UTF-8"
            ) from error
        # Files joined by `cat` have byte-order marks in the middle too.
        text = text.replace("\ufeff", "")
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


def unreadable(name: str | Path, error: OSError) -> InputError:
    return InputError(f"cannot read {name}: {error.strerror or error}")


def _read_blocks(source: Source) -> Iterator[bytes]:
    name = source_name(source)
    try:
        with ExitStack() as stack:
            stream: Any = sys.stdin.buffer
            if not _is_standard_input(source):
                stream = stack.enter_context(Path(name).open("rb"))
            stream = xopen(stream, "rb", threads=0)
            while block := stream.read1(_READ_BYTES):
                yield block
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise unreadable(name, error) from error
        if isinstance(error, MemoryError):
            raise
        # Each decompressor that xopen may choose has error classes of its own.
        raise InputError(f"{name} is cut short or is not the compressed file it seems: {error}") from error


def _is_standard_input(source: Source) -> bool:
    return source is None or os.fspath(source) == "-"
