"""Under fixed weights, a first layer's gates from its input depend on the word alone, and are remembered."""

from typing import Any

import numpy as np

from rnnlm.backend.feed import Feed, Fields
from rnnlm.backend.formula import same
from rnnlm.backend.plain import Backend, Rows
from rnnlm.backend.program import Array

LARGEST_TABLE = 2**25  # elements
WORDS_AT_ONCE = 48
# A shorter text repeats too few of its words.
FEWEST_TOKENS = 4096


def capacity(words: int, gates: int) -> int:
    return min(words, LARGEST_TABLE // gates)


class InputTable:
    """embedding[word] @ weight is rows[places[word]], once `include` has been given the word."""

    def __init__(self, backend: Backend, embedding: Array, weight: Any, gates: int) -> None:
        self.rows = backend.zeros(capacity(len(embedding), gates), gates)
        self.places = backend.zeros(len(embedding), 1, np.uint32)
        self._missing, self._used = np.ones(len(embedding), bool), 0
        fields: Fields = dict.fromkeys(("words", "places"), ((WORDS_AT_ONCE, 1), np.uint32))
        self._feed = Feed(backend, fields | {"count": ((1, 1), np.uint32)})
        (words, places, count), products = self._feed.device.values(), backend.zeros(WORDS_AT_ONCE, gates)
        with backend.record() as self._filling:
            backend.matmul(products, backend.take(embedding, words), weight)
            backend.map(same, Rows(self.rows, places, count), products)
            backend.map(same, Rows(self.places, words, count), places)

    def clear(self) -> None:
        self._missing.fill(True)
        self._used = 0

    def include(self, words: np.ndarray) -> None:
        """There must be room for these. The words before them are dropped if need be."""
        if not (new := words[self._missing[words]]).size:
            return
        if self._used + len(new := np.unique(new)) > len(self.rows):
            self.clear()
            new = np.unique(words)
        self._missing[new] = False
        fed = self._feed.host
        for first in range(0, len(new), WORDS_AT_ONCE):
            count = len(some := new[first : first + WORDS_AT_ONCE])
            fed["words"][:count, 0], fed["count"][0] = some, count
            fed["places"][:count, 0] = np.arange(self._used, self._used + count)
            self._feed.send()
            self._filling.run()
            self._used += count
