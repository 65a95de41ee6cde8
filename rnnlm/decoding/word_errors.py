"""How many words each hypothesis has wrong."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rnnlm.formats.nbest import NbestLists


class WordErrors(NamedTuple):
    counts: np.ndarray  # substitutions, insertions and deletions, by hypothesis
    words: int  # in the references


def count_errors(lists: NbestLists, references: Sequence[list[str]]) -> WordErrors:
    counts = [
        edit_distances(reference, [sentence.split() for sentence in lists.sentences[start : start + size]])
        for reference, start, size in zip(references, lists.starts, lists.sizes, strict=True)
    ]
    return WordErrors(np.concatenate(counts), sum(map(len, references)))


def edit_distances(reference: list[str], hypotheses: Sequence[list[str]]) -> np.ndarray:
    """Levenshtein's table for all the hypotheses at once, a reference word at a time."""
    numbers = {word: number for number, word in enumerate(reference)}
    lengths = np.array([*map(len, hypotheses)])
    columns = np.arange(lengths.max() + 1)
    ids = np.full((len(hypotheses), lengths.max()), -1)
    ids[columns[:-1] < lengths[:, None]] = [numbers.get(word, -1) for words in hypotheses for word in words]
    # The table holds distance - column, which makes insertions a running minimum.
    table = np.zeros((len(hypotheses), len(columns)), np.int64)
    for word in reference:
        substituted = table[:, :-1] - (ids == numbers[word])
        table += 1
        np.minimum(table[:, 1:], substituted, out=table[:, 1:])
        np.minimum.accumulate(table, axis=1, out=table)
    return table[np.arange(len(hypotheses)), lengths] + lengths
