"""Laying a pass out in the parallel sequences of a batch.

Both layouts yield chunks of codes, [sequence, 1 + step], from step `first_step` on, `steps` steps at a time.
Column 0 is the code before the chunk. Only the last chunk is shorter. A sequence that has ended is padded.
"""

import bisect
import itertools
from collections.abc import Iterator

import numpy as np

from rnnlm.arithmetic import ceil_div
from rnnlm.corpus.counting import BLOCK_TOKENS
from rnnlm.corpus.tokens import END_BIT, HUGE_LINE, KIND_BITS, Block

# About a million tokens are shuffled together.
BUFFER_BLOCKS = 64


def stream_chunks(
    blocks: list[Block], sequences: int, steps: int, first_step: int, rotation: int
) -> Iterator[np.ndarray]:
    """Each sequence is one contiguous cut of the blocks, which form a circle that starts at `rotation`."""
    places = [0, *itertools.accumulate(block.stop - block.start for block in blocks)]
    total = places[-1]

    def fill(row: np.ndarray, place: int) -> None:
        while len(row):
            place %= total
            number = bisect.bisect_right(places, place) - 1
            file, start, stop = blocks[number]
            start += place - places[number]
            size = min(len(row), stop - start)
            file.read_into(row[:size], start)
            row, place = row[size:], place + size

    shortest, longer_sequences = divmod(total, sequences)
    cuts = [sequence * shortest + min(sequence, longer_sequences) for sequence in range(sequences + 1)]
    for step in range(first_step, cuts[1], steps):
        chunk = np.zeros((sequences, 1 + min(steps, cuts[1] - step)), np.int32)
        for row, (start, end) in zip(chunk, itertools.pairwise(cuts), strict=True):
            fill(row[: max(0, 1 + end - start - step)], rotation + start + step - 1)
        if step == rotation == 0:
            chunk[0, 0] = blocks[0].file.code_before(blocks[0].start)
        yield chunk


def sentence_chunks(
    blocks: list[Block],
    sequences: int,
    steps: int,
    first_step: int,
    shuffler: np.random.Generator | None,
    segment: int | None,
) -> Iterator[np.ndarray]:
    """Each sequence is whole sentences, back to back. A huge line is dealt out `segment` tokens at a time."""
    # Each queue starts with the code before its next step.
    queues = [np.array([blocks[0].file.end_code], np.int32)] * sequences
    to_skip = first_step
    for codes, ends in _sentence_buffers(blocks, shuffler, segment):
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
    blocks: list[Block], shuffler: np.random.Generator | None, segment: int | None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the codes of many sentences, and the position after each sentence."""
    if segment:
        blocks = [part for block in blocks for part in _bounded(block)]
    order = shuffler.permutation(len(blocks)) if shuffler else np.arange(len(blocks))
    for numbers in np.array_split(order, ceil_div(len(order), BUFFER_BLOCKS)):
        parts, lengths = zip(*(_read_sentences(blocks[number], segment) for number in numbers), strict=True)
        codes, ends = np.concatenate(parts), np.concatenate(lengths).cumsum()
        del parts
        yield _shuffled(codes, ends, shuffler) if shuffler else (codes, ends)


def _bounded(block: Block) -> list[Block]:
    """A block is long only if its last sentence is, and these cuts all fall in that sentence."""
    cuts = [
        block.start,
        *range(block.start + BLOCK_TOKENS, block.stop - BLOCK_TOKENS, BLOCK_TOKENS),
        block.stop,
    ]
    return [Block(block.file, start, stop) for start, stop in itertools.pairwise(cuts)]


def _read_sentences(block: Block, segment: int | None) -> tuple[np.ndarray, np.ndarray]:
    """A block's codes, and the length of each sentence or segment in it.

    Any sentence may come to follow any other. So where a sentence is cut, two codes go in that are inputs
    but not targets: </s> after the cut, and before what follows, the token that it really follows.
    """
    file, start, stop = block
    codes = file.read(start, stop)
    bounds = np.union1d([0, len(codes)], np.flatnonzero(codes & END_BIT) + 1)
    if segment and file.has_huge_lines:
        huge = np.flatnonzero(np.diff(bounds) > HUGE_LINE)
        bounds = np.unique(
            np.concatenate([bounds, *(np.arange(bounds[i], bounds[i + 1], segment) for i in huge)])
        )
    before = codes[bounds - 1]
    before[0] = file.code_before(start)
    is_cut = (before & END_BIT) == 0
    if not is_cut.any():
        return codes, np.diff(bounds)
    closes, opens = is_cut[1:], is_cut[:-1]
    places = np.concatenate([bounds[1:][closes], bounds[:-1][opens]])
    inputs = np.concatenate([np.full(closes.sum(), file.end_code), before[:-1][opens]])
    return np.insert(codes, places, inputs & ~KIND_BITS | END_BIT), np.diff(bounds) + closes + opens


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
        wanted = ceil_div(left, len(queues) - done) - len(queues[sequence])
        if wanted > 0 and start < len(codes):
            end = int(ends[ends.searchsorted(min(start + wanted, len(codes)))])
            queues[sequence] = np.concatenate((queues[sequence], codes[start:end]))
            start = end
        left -= len(queues[sequence])
    return queues


def _stack(queues: list[np.ndarray], steps: int) -> np.ndarray:
    chunk = np.zeros((len(queues), 1 + steps), np.int32)
    for row, queue in zip(chunk, queues, strict=True):
        row[: len(queue)] = queue[: 1 + steps]
    return chunk
