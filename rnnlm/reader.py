"""One pass over a text, as batches of inputs, targets, resets and a mask."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from rnnlm.config.schema import Mode
from rnnlm.corpus.hashing import mix_bits
from rnnlm.corpus.layout import sentence_slabs, stream_slabs
from rnnlm.corpus.tokens import END_BIT, ID_SHIFT, KIND_BITS, TokenFile, end_code
from rnnlm.corpus.vocab import Vocabulary, rarest_words

# Enough that Python's share of the work is small, and few enough that the arrays stay in cache.
SLAB_TOKENS = 2**17


class Batch(NamedTuple):
    """The next T steps of B parallel sequences. Each field is int32 [T, B]."""

    inputs: np.ndarray
    targets: np.ndarray
    keep: np.ndarray  # 0 where the state is zeroed before the step
    mask: np.ndarray  # 0 for padding, 1 for a counted position, and 2 for one whose target is an OOV

    @property
    def tokens(self) -> int:
        return int(np.count_nonzero(self.mask))


class Reader:
    """Seeds are (seed, pass number). `training_seed` turns on random resets and the rare words' <unk>.

    With `whole_windows`, only the last of a stream's sequences ends in padding.
    """

    def __init__(
        self,
        tokens: TokenFile,
        vocabulary: Vocabulary,
        *,
        mode: Mode,
        sequences: int,
        window: int,
        shuffle_seed: tuple[int, int] | None = None,
        training_seed: tuple[int, int] | None = None,
        reset_rate: float = 0.0,
        whole_windows: bool = False,
    ) -> None:
        self._tokens, self._vocabulary = tokens, vocabulary
        self._mode, self._sequences, self._window = mode, sequences, window
        self._shuffle_seed, self._sequence_multiple = shuffle_seed, window if whole_windows else 1
        self._reset_rate = reset_rate if training_seed else 0.0
        self._rare, rare_rate = rarest_words(tokens.counts, vocabulary.eos, vocabulary.unk)
        self._rare_rate = rare_rate if training_seed else 0.0
        self._key = np.random.SeedSequence(training_seed or 0).generate_state(1, np.uint64)

    def batches(self, start: int = 0) -> Generator[Batch, None, None]:
        """Yield the pass from batch number `start`, while a thread prepares what follows."""
        self._tokens.mark_used()
        groups = self._batch_groups(start)
        with ThreadPoolExecutor(1, thread_name_prefix="rnnlm-reader") as worker:
            upcoming = worker.submit(next, groups, None)
            while (group := upcoming.result()) is not None:
                upcoming = worker.submit(next, groups, None)
                yield from group

    def _batch_groups(self, start: int) -> Iterator[list[Batch]]:
        step = start * self._window
        steps = max(1, SLAB_TOKENS // (self._sequences * self._window)) * self._window
        shuffler = np.random.default_rng(self._shuffle_seed) if self._shuffle_seed else None
        if self._mode == "stream":
            slabs = stream_slabs(
                self._tokens, self._sequences, steps, step, shuffler, self._sequence_multiple
            )
        else:
            slabs = sentence_slabs(
                self._tokens, self._sequences, steps, step, shuffler, end_code(self._vocabulary)
            )
        for slab in slabs:
            yield self._cut_into_batches(slab, step)
            step += steps

    def _cut_into_batches(self, slab: np.ndarray, first_step: int) -> list[Batch]:
        count = -(-(slab.shape[1] - 1) // self._window)
        codes = np.zeros((1 + count * self._window, self._sequences), np.int32)
        codes[: slab.shape[1]] = slab.T

        ids = codes >> ID_SHIFT
        if self._rare_rate:
            ids.put(self._draw(self._rare.take(ids), self._rare_rate, first_step), self._vocabulary.unk)
        keep = (codes[:-1] & END_BIT) == 0
        if self._mode == "stream":
            resets = self._draw(~keep, self._reset_rate, first_step)
            keep.fill(True)
            keep.put(resets, False)
        if first_step == 0:
            keep[0] = False

        fields = ids[:-1], ids[1:], keep.astype(np.int32), codes[1:] & KIND_BITS
        return list(map(Batch, *(field.reshape(count, self._window, self._sequences) for field in fields)))

    def _draw(self, candidates: np.ndarray, rate: float, first_step: int) -> np.ndarray:
        """Pick flat positions of `candidates` at `rate`, by a hash of their place in the pass.

        A token so draws the same as a target and as an input, and wherever the pass was resumed.
        """
        positions = np.flatnonzero(candidates)
        bits = mix_bits(mix_bits((positions + first_step * self._sequences).astype(np.uint64)) + self._key)
        return positions[bits >> 32 < rate * 2**32]
