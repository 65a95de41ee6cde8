"""Laying a text out in sequences.

Both layouts yield slabs of codes, [sequence, 1 + step], from step `first_step` on, at most `steps` steps at a
time. Column 0 is the code before the slab. Only the last slab is shorter.
A sequence that has ended is padded.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from rnnlm.corpus.tokens import END_BIT, TokenFile

# About a million tokens are shuffled together.
BUFFER_BLOCKS = 64


def stream_slabs(
    tokens: TokenFile,
    sequences: int,
    steps: int,
    first_step: int,
    shuffler: np.random.Generator | None,
    multiple: int,
) -> Iterator[np.ndarray]:
    """Each sequence is one contiguous cut of the text, which is a circle: its last </s> precedes its start.

    With a `multiple` above 1, the cuts are equal multiples of it, and the last takes what is left.
    """
    total = tokens.tokens
    rotation = int(shuffler.integers(total)) if shuffler else 0
    shortest, longer_sequences = divmod(total, sequences)
    if multiple > 1:
        shortest, longer_sequences = -(-total // (sequences * multiple)) * multiple, 0
    cuts = [
        min(total, sequence * shortest + min(sequence, longer_sequences)) for sequence in range(sequences + 1)
    ]
    for step in range(first_step, cuts[1], steps):
        slab = np.zeros((sequences, 1 + min(steps, cuts[1] - step)), np.int32)
        for sequence, (start, end) in enumerate(itertools.pairwise(cuts)):
            row = slab[sequence, : max(0, 1 + end - start - step)]
            position = (rotation + start + step - 1) % total
            tokens.read_into(row[: total - position], position)
            if len(row) > total - position:
                tokens.read_into(row[total - position :], 0)
        yield slab


def sentence_slabs(
    tokens: TokenFile,
    sequences: int,
    steps: int,
    first_step: int,
    shuffler: np.random.Generator | None,
    end_code: int,
) -> Iterator[np.ndarray]:
    """Each sequence is whole sentences, back to back."""
    # Each queue starts with the code before its next step.
    queues = [np.array([end_code], np.int32)] * sequences
    to_skip = first_step
    for codes, ends in _sentence_buffers(tokens, shuffler):
        queues = _deal(queues, codes, ends)
        skipped = min(to_skip, min(map(len, queues)) - 1)
        to_skip -= skipped
        queues = [queue[skipped:] for queue in queues]
        while min(map(len, queues)) > steps:
            yield _stack(queues, steps)
            queues = [queue[steps:] for queue in queues]
    queues = [queue[to_skip:] for queue in queues]
    while (longest := max(map(len, queues)) - 1) > 0:
        yield _stack(queues, min(steps, longest))
        queues = [queue[steps:] for queue in queues]


def _sentence_buffers(
    tokens: TokenFile, shuffler: np.random.Generator | None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the codes of many sentences, and the position after each sentence."""
    sizes = np.diff(tokens.block_starts)
    order = shuffler.permutation(len(sizes)) if shuffler else np.arange(len(sizes))
    for blocks in np.array_split(order, -(-len(order) // BUFFER_BLOCKS)):
        codes = np.empty(sizes[blocks].sum(), np.int32)
        for block, part in zip(blocks, np.split(codes, sizes[blocks].cumsum()[:-1]), strict=True):
            tokens.read_into(part, int(tokens.block_starts[block]))
        ends = np.flatnonzero((codes & END_BIT) != 0) + 1
        yield _shuffled(codes, ends, shuffler) if shuffler else (codes, ends)


def _shuffled(
    codes: np.ndarray, ends: np.ndarray, shuffler: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    order = shuffler.permutation(len(ends))
    lengths = np.diff(ends, prepend=0)[order]
    new_ends = lengths.cumsum()
    # The source position goes up by one, except where a sentence starts. np.repeat would hold the GIL.
    sources = np.ones(len(codes), np.intp)
    sources[new_ends - lengths] = ends[order] - lengths - np.append(0, ends[order[:-1]] - 1)
    return codes.take(sources.cumsum(out=sources)), new_ends


def _deal(queues: list[np.ndarray], codes: np.ndarray, ends: np.ndarray) -> list[np.ndarray]:
    """Give each sequence a run of sentences, so that the sequences come out as level as sentences allow."""
    queues = queues.copy()
    left = len(codes) + sum(map(len, queues))
    start = 0
    for done, sequence in enumerate(sorted(range(len(queues)), key=lambda sequence: -len(queues[sequence]))):
        wanted = -(-left // (len(queues) - done)) - len(queues[sequence])
        if wanted > 0 and start < len(codes):
            end = int(ends[ends.searchsorted(min(start + wanted, len(codes)))])
            queues[sequence] = np.concatenate((queues[sequence], codes[start:end]))
            start = end
        left -= len(queues[sequence])
    return queues


def _stack(queues: list[np.ndarray], steps: int) -> np.ndarray:
    slab = np.zeros((len(queues), 1 + steps), np.int32)
    for row, queue in zip(slab, queues, strict=True):
        row[: len(queue)] = queue[: 1 + steps]
    return slab
