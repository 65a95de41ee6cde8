"""Other tools' vocabulary and class files."""

import csv
import math
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from rnnlm.config.schema import Unit
from rnnlm.corpus.markers import EOS, MEANINGS, UNK
from rnnlm.corpus.text import read_lines, split_fields
from rnnlm.corpus.units import SPACE, WORD_START, Pieces, read_sentencepiece
from rnnlm.corpus.vocab import MAX_VOCABULARY, Vocabulary
from rnnlm.errors import InputError

_KALDI_SYMBOLS = frozenset(("<eps>", "#0", "<brk>"))
# In lower case: what recognisers call their blank and their padding.
_BLANKS = frozenset(("<blk>", "<blank>", "<pad>", "[pad]", "<ctc_blank>", "<eps>", "<epsilon>"))
# What a table may call these, the first choice first.
_OTHER_SPELLINGS = {
    EOS: ["<sos/eos>", EOS, "<eos>", "!sent_end"],
    UNK: [UNK, "[unk]"],
    SPACE: [SPACE, " ", WORD_START, "|"],
}
# Fewer numbers could be counts that look like ids by chance.
_FEWEST_UNORDERED_IDS = 8

# A line's layout, by its number of fields.
_VOCABULARY_LAYOUTS = {1: "word", 2: "word number", 4: "id count word class"}
_CLASS_LAYOUTS = {1: "class", 2: "word class", 3: "class word count", 4: "id count word class"}

Rows = list[tuple[int, list[str]]]


class Listing(NamedTuple):
    """The words of a vocabulary file in id order, and their classes if it has them.

    A recogniser's table has `fixed_ids`: a word's place is the id that the model must give it.
    """

    words: list[str]
    classes: list[str] | None = None
    fixed_ids: bool = False


def read_vocabulary_file(path: Path) -> Listing:
    lines = list(read_lines(path))
    if re.match(r'\s*\{\s*"[^\n]*"\s*:', "\n".join(lines[:3])):
        return _read_json(path, "\n".join(lines))
    # A table's line for the space starts with that very character.
    rows = _rows([re.sub(r"^ (?=[ \t]\d+$)", SPACE, line) if line[:1] == " " else line for line in lines])
    columns = _read_columns(path, rows, _VOCABULARY_LAYOUTS)
    words = columns["word"]
    if "id" in columns:
        order = sorted(range(len(words)), key=lambda row: float(columns["id"][row]))
        return Listing([words[row] for row in order], [columns["class"][row] for row in order])
    if "number" not in columns:
        return Listing(words, fixed_ids=words[0].lower() in _BLANKS - _KALDI_SYMBOLS)

    numbers = list(map(float, columns["number"]))
    if ("<eps>", 0) in zip(words, numbers, strict=True):
        return Listing(
            [word for _, word in sorted(zip(numbers, words, strict=True)) if word not in _KALDI_SYMBOLS]
        )
    if _are_ids(numbers):
        return _table(path, list(zip(words, map(int, numbers), strict=True)))
    # SentencePiece's .vocab has log probabilities, in the order of the ids.
    return Listing(words, fixed_ids=max(numbers) <= 0 and min(numbers) < 0)


def read_table(path: Path, unit: Unit | None = None, sentencepiece_model: Path | None = None) -> Vocabulary:
    """A vocabulary with exactly the ids of a SentencePiece model, or of any vocabulary file.

    `sentencepiece_model` splits text into the pieces that `path` lists. Without a `unit`, the files decide.
    """
    if sentencepiece_model is None and (
        unit == "sentencepiece" or (unit is None and path.suffix == ".model")
    ):
        return vocabulary_of_pieces(read_sentencepiece(path))
    words = read_vocabulary_file(path).words
    if sentencepiece_model:
        return vocabulary_of_table(words, "sentencepiece", read_sentencepiece(sentencepiece_model))
    return vocabulary_of_table(words, unit or ("char" if are_characters(words) else "word"))


def are_characters(words: Sequence[str]) -> bool:
    return all(len(word) == 1 or word[:1] + word[-1:] in ("<>", "[]") for word in words)


def vocabulary_of_pieces(model: bytes) -> Vocabulary:
    processor = Pieces(model).processor
    pieces = [processor.id_to_piece(number) for number in range(len(processor))]
    spellings = {UNK: pieces[processor.unk_id()]}
    if processor.eos_id() >= 0 and "<sos/eos>" not in pieces:
        spellings[EOS] = pieces[processor.eos_id()]
    unused = [
        number for number in range(len(pieces)) if processor.is_control(number) or processor.is_unused(number)
    ]
    return vocabulary_of_table(pieces, "sentencepiece", model, spellings, unused)


def vocabulary_of_table(
    tokens: Sequence[str],
    unit: Unit,
    sentencepiece_model: bytes | None = None,
    known_spellings: dict[str, str] | None = None,
    unused: Sequence[int] = (),
) -> Vocabulary:
    """Every token keeps its place. A missing </s> or <unk> is added at the end."""
    spellings = find_spellings(tokens, unit) | (known_spellings or {})
    words = [*tokens, *(name for name in (EOS, UNK) if name not in spellings)]
    in_use = {EOS: EOS, UNK: UNK} | spellings
    first_place = {word: number for number, word in reversed(list(enumerate(words)))}
    reserved = {number for number, word in enumerate(words) if word in MEANINGS or word.lower() in _BLANKS}
    reserved = reserved.union(unused) - {first_place[word] for word in in_use.values()}
    reserved.update(number for number, word in enumerate(words) if first_place[word] != number)
    vocabulary = Vocabulary(
        words,
        unit=unit,
        sentencepiece_model=sentencepiece_model,
        spellings={name: word for name, word in spellings.items() if name != word},
        reserved=sorted(reserved),
        fixed_ids=True,
    )
    vocabulary.appended = len(words) - len(tokens)
    return vocabulary


def find_spellings(words: Sequence[str], unit: Unit) -> dict[str, str]:
    """What a list calls </s>, <unk> and, among characters, <space>."""
    by_lower_case = {word.lower(): word for word in words if word[:1] in "<[!| " + WORD_START}
    by_lower_case |= {name: name for name in _OTHER_SPELLINGS if name in words}
    return {
        name: by_lower_case[found[0]]
        for name, choices in _OTHER_SPELLINGS.items()
        if (found := [choice for choice in choices if choice in by_lower_case])
        and (name != SPACE or unit == "char")
    }


def canonical_words(words: Sequence[str], unit: Unit) -> list[str]:
    """A list's words, with its markers and its space spelled as a text's are. Each keeps its place."""
    meanings = MEANINGS
    if space := find_spellings(words, unit).get(SPACE) if unit == "char" else None:
        meanings = meanings | {space: SPACE}
    return list(map(meanings.get, words, words))


def read_class_file(path: Path, words_by_id: Sequence[str]) -> list[tuple[str, str]]:
    """Words with their class labels. A file of labels alone follows `words_by_id`."""
    lines = list(read_lines(path))
    columns = _read_columns(path, _spreadsheet_rows(lines) or _rows(lines), _CLASS_LAYOUTS)
    words, labels = columns.get("word", words_by_id), columns["class"]
    if "word" not in columns:
        if len(set(labels)) == len(labels) and not all(map(_is_number, labels)):
            raise InputError(f"{path}: expected `word class` on each line, but found only {labels[0]!r}")
        if len(words) != len(labels):
            raise InputError(f"{path} has {len(labels)} lines, but the vocabulary has {len(words)} words")
    return list(zip(words, labels, strict=True))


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


def _read_json(path: Path, text: str) -> Listing:
    try:
        ids = msgspec.json.decode(text, type=dict[str, int])
    except msgspec.MsgspecError as error:
        raise InputError(f"{path}: expected a JSON object that gives each token its id: {error}") from error
    return _table(path, [(unicodedata.normalize("NFC", token), number) for token, number in ids.items()])


def _table(path: Path, entries: list[tuple[str, int]]) -> Listing:
    """An id that no token has is a blank's. Disambiguation symbols after the last token are not tokens."""
    token_of: dict[int, str] = {}
    for token, number in entries:
        if not 0 <= number < MAX_VOCABULARY:
            raise InputError(
                f"{path}: {token!r} has the id {number}; ids go from 0 to {MAX_VOCABULARY - 1:,}"
            )
        if token_of.setdefault(number, token) != token:
            raise InputError(f"{path}: {token_of[number]!r} and {token!r} both have the id {number}")
    tokens = [token_of.get(number, "<blank>") for number in range(max(token_of) + 1)]
    if "#0" in tokens and all(re.fullmatch(r"#\d+", token) for token in tokens[tokens.index("#0") :]):
        del tokens[tokens.index("#0") :]
    return Listing(tokens, fixed_ids=True)


def _are_ids(numbers: list[float]) -> bool:
    """`word id` and `word count` look alike, but ids are 0, 1, 2... or 1, 2, 3..., each once."""
    if numbers == list(range(len(numbers))):
        return True
    rising = sorted(numbers)
    return (
        len(numbers) >= _FEWEST_UNORDERED_IDS
        and rising[0] in (0, 1)
        and rising == list(range(int(rising[0]), int(rising[0]) + len(numbers)))
        and numbers != rising[::-1]
    )


def _rows(lines: list[str]) -> Rows:
    return [(number, fields) for number, fields in enumerate(map(split_fields, lines), 1) if fields]


def _spreadsheet_rows(lines: list[str]) -> Rows | None:
    """The rows of a file in which every line is `word,class` or `word;class`."""
    for delimiter in ",;":
        rows = []
        with suppress(csv.Error):
            for number, cells in enumerate(csv.reader(lines, delimiter=delimiter), 1):
                fields = [field for cell in cells for field in split_fields(cell)]
                if fields and (
                    len(fields) != 2 or [*map(split_fields, cells[:2])] != [fields[:1], fields[1:]]
                ):
                    break
                rows += [(number, fields)] if fields else []
            else:
                return rows
    return None


def _read_columns(path: Path, rows: Rows, layouts: dict[int, str]) -> dict[str, list[str]]:
    """Read a table whose first line picks its layout."""
    columns: dict[str, list[str]] = {}
    for number, fields in rows:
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
        return math.isfinite(float(field))
    except ValueError:
        return False
