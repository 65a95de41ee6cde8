"""Dividing a vocabulary into the classes of a class-factored softmax."""

import logging
from pathlib import Path

import numpy as np

from rnnlm.config.schema import DataConfig
from rnnlm.corpus.vocab import OOV, Vocabulary
from rnnlm.corpus.vocab_files import canonical_words, read_class_file, read_vocabulary_file
from rnnlm.errors import InputError

logger = logging.getLogger("rnnlm")


def with_classes(vocabulary: Vocabulary, data: DataConfig, classes: int) -> tuple[Vocabulary, np.ndarray]:
    """The vocabulary reordered so that each class is a run of ids, and the old id of each new one."""
    path, labelled = _given_classes(vocabulary, data)
    if path is None:
        class_of = classes_by_frequency(vocabulary.text_counts, classes, keep_order=vocabulary.fixed_ids)
    else:
        class_of = _classes_from_labels(vocabulary, labelled, path)
    if vocabulary.fixed_ids:
        runs = np.append(0, np.diff(class_of) != 0).cumsum()
        if runs[-1] + 1 != len(np.unique(class_of)):
            raise InputError(
                f"{path}: this vocabulary keeps its ids, so each class must be a run of consecutive ids. "
                "Leave out data.class_file, or choose another model.output"
            )
        class_of = runs
    order = np.argsort(class_of, kind="stable")
    reordered = vocabulary.replace(
        words=[vocabulary.words[number] for number in order.tolist()],
        counts=vocabulary.text_counts[order],
        class_starts=np.append(np.unique(class_of[order], return_index=True)[1], len(order)),
    )
    return reordered, order


def classes_by_frequency(counts: np.ndarray, classes: int, keep_order: bool = False) -> np.ndarray:
    """Each word's class. From the commonest word down, classes take equal shares of the sum of √count.

    With `keep_order`, they do so from the first id on.
    """
    classes = min(classes, len(counts))
    order = np.arange(len(counts)) if keep_order else np.argsort(-counts, kind="stable")
    running = np.sqrt(counts[order]).cumsum()
    numbers = np.arange(1, classes)
    starts = np.searchsorted(running, running[-1] * numbers / classes, side="right") + 1
    # One word may fill several shares, yet every class needs a word of its own.
    starts = numbers + np.minimum(np.maximum.accumulate(starts - numbers), len(counts) - classes)
    class_of = np.empty(len(counts), np.int64)
    class_of[order] = np.searchsorted(starts, np.arange(len(counts)), side="right")
    return class_of


def _given_classes(vocabulary: Vocabulary, data: DataConfig) -> tuple[Path | None, list[tuple[str, str]]]:
    """The file that gives classes, if any, and its words with their labels."""
    listed = Path(data.dir, data.vocab) if data.vocab and vocabulary.unit in ("word", "char") else None
    listing = read_vocabulary_file(listed) if listed else None
    if data.class_file:
        path = Path(data.dir, data.class_file)
        return path, read_class_file(path, listing.words if listing else vocabulary.words)
    if listing and listing.classes:
        return listed, list(zip(listing.words, listing.classes, strict=True))
    return None, []


def _classes_from_labels(vocabulary: Vocabulary, labelled: list[tuple[str, str]], path: Path) -> np.ndarray:
    """Each word's class. Words without a label share one more class."""
    words, labels = zip(*labelled, strict=True)
    # Shorter first puts numbers in their own order.
    names = sorted(set(labels), key=lambda name: (len(name), name))
    number_of = {name: number for number, name in enumerate(names)}
    numbers = np.array([number_of[label] for label in labels])
    class_of = np.full(len(vocabulary), len(names))
    # The vocabulary's own spelling comes last, and so wins over a marker's other spellings.
    for spelled in canonical_words(words, vocabulary.unit), words:
        ids = np.array(vocabulary.lookup(spelled))
        class_of[ids[ids != OOV]] = numbers[ids != OOV]

    ordinary = np.ones(len(vocabulary), bool)
    ordinary[[vocabulary.eos, vocabulary.unk, *vocabulary.reserved]] = False
    missing = np.flatnonzero(ordinary & (class_of == len(names)))
    if len(missing) and len(missing) == ordinary.sum():
        raise InputError(f"{path} gives a class to no word of the vocabulary; a line should be `word class`")
    if len(missing):
        example = vocabulary.words[missing[0]]
        logger.warning(
            f"warning: {path} lacks {len(missing):,} words, such as {example!r}; they share a class"
        )
    if vocabulary.fixed_ids:
        # Blanks and markers that the file passes over join the class before them, or else the first.
        placed = np.flatnonzero(ordinary | (class_of < len(names)))
        class_of = class_of[placed[np.maximum(placed.searchsorted(np.arange(len(class_of)), "right") - 1, 0)]]
    return class_of
