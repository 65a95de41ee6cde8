"""Streams one pass over a text as batches.

A batch is the next `window` steps of several parallel sequences. Each sequence goes on in the same column of
the next batch, so the network carries its state from one to the next. Every token is a target exactly once.

    sequence 0    inputs   </s>  the   cat   sat  | </s>  it    ran   ...
                  targets  the   cat   sat   </s> | it    ran   </s>  ...
                  keep     0     1     1     1    | 0     1     1     ...    in sentence mode
                           ------- batch 0 -------|------- batch 1 -------

A pass depends on nothing but the text and the arguments, and all that is random in it comes from their seeds.
So a position is two numbers: the pass, which is in the seeds, and how many of its batches have been taken.
To restore one, make the same Reader and call `batches(start=taken)`.

The text stays on disk (corpus/tokens.py), and only a chunk of it is in memory at a time.
"""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from rnnlm.arithmetic import ceil_div
from rnnlm.config.schema import Mode
from rnnlm.corpus.hashing import mix_bits
from rnnlm.corpus.layout import sentence_chunks, stream_chunks
from rnnlm.corpus.mixture import Mixture
from rnnlm.corpus.tokens import END_BIT, ID_SHIFT, KIND_BITS, TokenFile
from rnnlm.corpus.vocab import Vocabulary

# Enough that Python's share of the work is small, and few enough that the arrays stay in cache.
CHUNK_TOKENS = 2**17
# In training, a huge line is cut into segments that give each sequence several, within these lengths.
SEGMENTS_A_SEQUENCE, SHORTEST_SEGMENT, LONGEST_SEGMENT = 8, 64, 1024

# The run's seed, and the number of the pass.
Seed = tuple[int, int]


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
    def __init__(
        self,
        text: TokenFile | Mixture,
        vocabulary: Vocabulary,
        *,
        mode: Mode,
        sequences: int,
        window: int,
        shuffle_seed: Seed | None = None,
        training_seed: Seed | None = None,
        reset_rate: float = 0.0,
    ) -> None:
        """
        mode           "sentence" zeroes the state before each sentence, and "stream" carries it on
        shuffle_seed   mixes the sentences, or moves the places where a stream is cut into sequences
        training_seed  turns on what only training does: rare words stand in for <unk>, a stream's state is
                       zeroed at `reset_rate` of its sentence ends, huge lines are cut, and a mixture of
                       texts gives this pass's share of each
        """
        self._text, self._vocabulary = text, vocabulary
        self._mode, self._sequences, self._window = mode, sequences, window
        self._shuffle_seed, self._training_seed = shuffle_seed, training_seed
        self._reset_rate = reset_rate if training_seed else 0.0
        self._is_rare, unk_rate = vocabulary.rarest_words(text.unweighted_counts)
        self._unk_rate = unk_rate if training_seed else 0.0
        self._hash_key = np.random.SeedSequence(training_seed or 0).generate_state(1, np.uint64)

    def batches(self, start: int = 0) -> Generator[Batch, None, None]:
        """Yield the pass from batch number `start`, while a thread prepares what follows."""
        groups = self._batch_groups(start)
        with ThreadPoolExecutor(1, thread_name_prefix="rnnlm-reader") as worker:
            upcoming = worker.submit(next, groups, None)
            while (group := upcoming.result()) is not None:
                upcoming = worker.submit(next, groups, None)
                yield from group

    def _batch_groups(self, start: int) -> Iterator[list[Batch]]:
        step = start * self._window
        steps = max(1, CHUNK_TOKENS // (self._sequences * self._window)) * self._window
        for chunk in self._chunks(step, steps):
            yield self._cut_into_batches(chunk, step)
            step += steps

    def _chunks(self, first_step: int, steps: int) -> Iterator[np.ndarray]:
        """Lay the pass out in sequences, and yield `steps` steps of them at a time, [sequence, 1 + step]."""
        text, sequences = self._text, self._sequences
        blocks = text.blocks(self._training_seed)
        shuffler = np.random.default_rng(self._shuffle_seed) if self._shuffle_seed else None
        if self._mode == "sentence":
            return sentence_chunks(blocks, sequences, steps, first_step, shuffler, self._segment_length())
        if shuffler and isinstance(text, Mixture):
            # Otherwise a small text would all come in one stretch of the pass.
            blocks = [blocks[number] for number in shuffler.permutation(len(blocks))]
        rotation = int(shuffler.integers(text.tokens)) if shuffler else 0
        return stream_chunks(blocks, sequences, steps, first_step, rotation)

    def _segment_length(self) -> int | None:
        # A run whose vocabulary has format 1 began with whole lines, and its position counts those batches.
        if not self._training_seed or self._vocabulary.version == 1:
            return None
        length = self._text.tokens // (self._sequences * SEGMENTS_A_SEQUENCE)
        return min(max(length, SHORTEST_SEGMENT), LONGEST_SEGMENT)

    def _cut_into_batches(self, chunk: np.ndarray, first_step: int) -> list[Batch]:
        count = ceil_div(chunk.shape[1] - 1, self._window)
        codes = np.zeros((1 + count * self._window, self._sequences), np.int32)
        codes[: chunk.shape[1]] = chunk.T

        ids = codes >> ID_SHIFT
        if self._unk_rate:
            ids.put(self._draw(self._is_rare.take(ids), self._unk_rate, first_step), self._vocabulary.unk)

        starts_sentence = (codes[:-1] & END_BIT) != 0
        if self._mode == "sentence":
            keep = (~starts_sentence).astype(np.int32)
        else:
            keep = np.ones(starts_sentence.shape, np.int32)
            keep.put(self._draw(starts_sentence, self._reset_rate, first_step), 0)
        if first_step == 0:
            keep[0] = 0

        # A step's target is the next step's input.
        inputs, targets, mask = ids[:-1], ids[1:], codes[1:] & KIND_BITS
        fields = (
            field.reshape(count, self._window, self._sequences) for field in (inputs, targets, keep, mask)
        )
        return list(map(Batch, *fields))

    def _draw(self, candidates: np.ndarray, rate: float, first_step: int) -> np.ndarray:
        """Pick flat positions of `candidates` at `rate`, by a hash of their place in the pass.

        A token so draws the same as a target and as an input, and wherever the pass was resumed.
        """
        positions = np.flatnonzero(candidates)
        places = (positions + first_step * self._sequences).astype(np.uint64)
        return positions[mix_bits(mix_bits(places) + self._hash_key) >> 32 < rate * 2**32]
