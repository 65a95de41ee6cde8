"""Other tools' vocabulary and class files."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rnnlm.corpus.text import read_rows
from rnnlm.errors import InputError

_KALDI_SYMBOLS = frozenset(("<eps>", "#0", "<brk>"))

# A line's layout, by its number of fields.
_VOCABULARY_LAYOUTS = {1: "word", 2: "word number", 4: "id count word class"}
_CLASS_LAYOUTS = {1: "class", 2: "word class", 3: "class word count", 4: "id count word class"}


class Listing(NamedTuple):
    """The words of a vocabulary file in id order, and their classes if it has them."""

    words: list[str]
    classes: dict[str, str] | None = None


def read_vocabulary_file(path: Path) -> Listing:
    columns = _read_columns(path, _VOCABULARY_LAYOUTS)
    words = columns["word"]
    if "id" in columns:
        return Listing(_in_id_order(words, columns["id"]), dict(zip(words, columns["class"], strict=True)))
    if "number" in columns and _are_kaldi_ids(words, columns["number"]):
        return Listing(
            [word for word in _in_id_order(words, columns["number"]) if word not in _KALDI_SYMBOLS]
        )
    return Listing(words)


def read_class_file(path: Path, words_by_id: Sequence[str]) -> dict[str, str]:
    """Each word's class label. A file of labels alone follows `words_by_id`."""
    columns = _read_columns(path, _CLASS_LAYOUTS)
    words, labels = columns.get("word", words_by_id), columns["class"]
    if len(words) != len(labels):
        raise InputError(f"{path} has {len(labels)} lines, but the vocabulary has {len(words)} words")
    return dict(zip(words, labels, strict=True))


def format_counts(words: Sequence[str], counts: Sequence[int]) -> str:
    return "".join(f"{word} {count}\n" for word, count in zip(words, counts, strict=True))


def format_cntk(words: Sequence[str], counts: Sequence[int], class_starts: Sequence[int]) -> dict[str, str]:
    """CNTK's three files, by name."""
    ends = class_starts[1:]
    classes = [number for number, end in enumerate(ends) for _ in range(class_starts[number], end)]
    rows = enumerate(zip(counts, words, classes, strict=True))
    return {
        "vocab.txt": "".join(f"{i:6}\t{count:10}\t{word}\t{label}\n" for i, (count, word, label) in rows),
        "word2cls.txt": "".join(f"{label}\n" for label in classes),
        "cls2idx.txt": "".join(f"{start}\n" for start in class_starts[:-1]),
    }


def _read_columns(path: Path, layouts: dict[int, str]) -> dict[str, list[str]]:
    """Read a table whose first line picks its layout."""
    columns: dict[str, list[str]] = {}
    for number, fields in read_rows(path):
        if not columns and len(fields) in layouts:
            columns = {name: [] for name in layouts[len(fields)].split()}
        if len(fields) != len(columns):
            expected = [" ".join(columns)] if columns else layouts.values()
            raise InputError(
                f"{path}, line {number}: expected {' or '.join(f'`{layout}`' for layout in expected)}, "
                f"but found {len(fields)} field{'s' * (len(fields) > 1)}"
            )
        for (name, column), field in zip(columns.items(), fields, strict=True):
            if name in ("id", "count", "number") and not _is_number(field):
                raise InputError(
                    f"{path}, line {number}: expected `{' '.join(columns)}`, but {field!r} is not a number"
                )
            column.append(field)
    if not columns:
        raise InputError(f"{path} is empty")
    return columns


def _is_number(field: str) -> bool:
    try:
        return float(field) >= 0
    except ValueError:
        return False


def _are_kaldi_ids(words: list[str], numbers: list[str]) -> bool:
    """`word id` and `word count` look alike, but ids count up from 0, which is <eps>."""
    return ("<eps>", "0") in zip(words, numbers, strict=True) or all(
        number == str(position) for position, number in enumerate(numbers)
    )


def _in_id_order(words: list[str], ids: list[str]) -> list[str]:
    return [word for _, word in sorted(zip(map(float, ids), words, strict=True))]
