"""The neural cache (Grave et al., 2017): the words that followed similar states are likely to come again."""

from dataclasses import dataclass

import numpy as np

from rnnlm.defaults import CACHE_SHARPNESS, CACHE_SIZE
from rnnlm.errors import InputError
from rnnlm.evaluation.evaluator import Scores

# Beyond this, a state that is unlike all the others would have no weight left in float32.
MOST_SHARPNESS = 40.0
_BLOCK_TOKENS = 256


@dataclass(frozen=True, kw_only=True)
class Cache:
    """The last `size` tokens vote, each with exp(`sharpness` times its state's cosine with the present one).

    `weight` is the cache's share of the probability. Unless given, it is learned from the text so far.
    """

    size: int | None = None
    sharpness: float | None = None
    weight: float | None = None

    def __post_init__(self) -> None:
        sharpness, weight = self.sharpness or 0, self.weight or 0
        if not (
            (self.size is None or self.size >= 1) and 0 <= sharpness <= MOST_SHARPNESS and 0 <= weight < 1
        ):
            raise InputError(
                f"{self}: needs size >= 1, sharpness from 0 to {MOST_SHARPNESS:g} and 0 <= weight < 1"
            )


class NeuralCache:
    """Gets the scores of a text's passages in order, and returns ln P of each target under the cache."""

    def __init__(self, cache: Cache, feature_size: int) -> None:
        self._size = cache.size or CACHE_SIZE
        self._sharpness = CACHE_SHARPNESS if cache.sharpness is None else cache.sharpness
        self._states, self._words = np.empty((0, feature_size), np.float32), np.empty(0, np.int32)

    def __call__(self, scores: Scores) -> np.ndarray:
        directions = scores.features / (np.linalg.norm(scores.features, axis=1, keepdims=True) + 1e-20)
        states = np.concatenate([self._states, directions])
        words = np.concatenate([self._words, scores.passage.targets])
        shares = []
        for start in range(len(self._words), len(words), _BLOCK_TOKENS):
            now = slice(start, min(start + _BLOCK_TOKENS, len(words)))
            past = slice(max(start - self._size, 0), now.stop)
            votes = (states[now] * np.float32(self._sharpness)) @ states[past].T
            np.exp(votes, out=votes)
            # Only a corner at each end of the block is too old, or not yet scored.
            offset, rows = start - past.start, len(votes)
            votes[:, offset:] *= np.tri(rows, k=-1, dtype=bool)
            votes[:, :rows] *= ~np.tri(rows, k=offset - self._size - 1, dtype=bool)
            for_target = votes.sum(axis=1, where=words[now, None] == words[past])
            shares.append(for_target / np.maximum(votes.sum(axis=1), 1e-30))
        with np.errstate(divide="ignore"):
            logprobs = np.log(np.concatenate(shares))
        if not len(self._words):  # An empty cache leaves the first token to the network.
            logprobs[0] = scores.logprobs[0]
        self._states, self._words = states[-self._size :].copy(), words[-self._size :]
        return logprobs
