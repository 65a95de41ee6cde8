"""Dividing a vocabulary into the classes of a class-factored softmax."""

import logging
from pathlib import Path

import numpy as np

from rnnlm.corpus.text import EOS, UNK
from rnnlm.errors import InputError

logger = logging.getLogger("rnnlm")


def classes_by_frequency(counts: np.ndarray, classes: int) -> np.ndarray:
    """Each word's class. From the commonest word down, classes take equal shares of the sum of √count."""
    classes = min(classes, len(counts))
    order = np.argsort(-counts, kind="stable")
    running = np.sqrt(counts[order]).cumsum()
    numbers = np.arange(1, classes)
    starts = np.searchsorted(running, running[-1] * numbers / classes, side="right") + 1
    # One word may fill several shares, yet every class needs a word of its own.
    starts = numbers + np.minimum(np.maximum.accumulate(starts - numbers), len(counts) - classes)
    class_of = np.empty(len(counts), np.int64)
    class_of[order] = np.searchsorted(starts, np.arange(len(counts)), side="right")
    return class_of


def classes_from_labels(words: list[str], labels: dict[str, str], path: Path) -> np.ndarray:
    """Each word's class, as the file at `path` labels it. Words without a label share one more class."""
    ordinary = [word for word in words if word not in (EOS, UNK)]
    missing = [word for word in ordinary if word not in labels]
    if missing and len(missing) == len(ordinary):
        raise InputError(f"{path} gives a class to no word of the vocabulary; a line should be `word class`")
    if missing:
        logger.warning("%s lacks %d words, such as %r; they share a class", path, len(missing), missing[0])
    # Shorter first puts numbers in their own order.
    names = sorted(set(labels.values()), key=lambda name: (len(name), name))
    numbers = {name: number for number, name in enumerate(names)}
    return np.array([numbers[labels[word]] if word in labels else len(names) for word in words])
