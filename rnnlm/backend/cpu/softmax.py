"""The softmax: over stored logits, with its gradient, or over logits that never leave the cache."""

import math

from numba import float64, int64

from rnnlm.arithmetic import ceil_div
from rnnlm.backend.cpu.arguments import Matrix, at, part, share
from rnnlm.backend.cpu.compiling import helper
from rnnlm.backend.cpu.grouped import row_class_range
from rnnlm.backend.cpu.machine import PANEL, WIDTH
from rnnlm.backend.cpu.simd import (
    Vec,
    exp,
    first_from,
    largest,
    load,
    load_like,
    maximum,
    prefetch_floats,
    read_float,
    read_int32,
    real,
    store,
    total,
    write_float,
    zeros,
)
from rnnlm.backend.cpu.system import call_kernel

# Four registers go side by side, since an exponential is a long chain of instructions.
SPAN = 4 * WIDTH
zero_span = zeros(SPAN)


@helper
def _scores(logits: int, bias: int, count: int, like: Vec) -> Vec:
    return load_like(logits, count, like) + load_like(bias, count, like)


@helper
def _last_scores(logits: int, bias: int, count: int) -> Vec:
    """The first `count` of logits + bias, and then minus infinity."""
    return first_from(count, _scores(logits, bias, count, real(0.0)), real(-math.inf))


@helper
def _top_and_mass(logits: int, bias: int, count: int, keeping: bool, next_row: int) -> tuple[float, float]:
    """The largest score, and the sum of exp(score - largest). If `keeping`, the terms replace the logits."""
    body = count - count % SPAN
    tops, last_tops = zero_span() - 3e38, real(-3e38)  # finite, even if all these words are ruled out
    for k in range(0, 4 * body, 4 * SPAN):
        tops = maximum(tops, _scores(logits + k, bias + k, SPAN, tops))
    for k in range(body, count, WIDTH):
        last_tops = maximum(last_tops, _last_scores(logits + 4 * k, bias + 4 * k, count - k))
    top, last_mass = max(largest(tops), largest(last_tops)), real(0.0)
    for k in range(body, count, WIDTH):
        last_terms = exp(_last_scores(logits + 4 * k, bias + 4 * k, count - k) - top)
        last_mass = last_mass + last_terms
        if keeping:
            store(logits + 4 * k, count - k, last_terms)
    mass = float64(total(last_mass))
    # Short stretches in float32, added up in float64, keep a large vocabulary's sum exact.
    for start in range(0, 4 * body, 256 * SPAN):
        stretch = zero_span()
        for k in range(start, min(4 * body, start + 256 * SPAN), 4 * SPAN):
            terms = exp(_scores(logits + k, bias + k, SPAN, stretch) - top)
            stretch = stretch + terms
            if keeping:
                store(logits + k, SPAN, terms)
            if next_row:
                prefetch_floats(next_row + k, SPAN)
        mass += total(stretch)
    return top, mass


def softmax(
    thread: int,
    threads: int,
    logprob: Matrix,
    logits: Matrix,
    bias: Matrix,
    targets: Matrix,
    class_range: Matrix,
    weights: Matrix,
) -> None:
    """The gradient, if there are weights, replaces the logits. Outside a class they are left alone."""
    first_row, end_row = share(logprob.rows, 1, thread, threads)
    for row in range(first_row, end_row):
        first, end = row_class_range(class_range, row) if class_range.address else (int64(0), logits.columns)
        own, count, target = at(logits, row, first), end - first, read_int32(at(targets, row, 0))
        target_score = read_float(at(logits, row, target)) + read_float(at(bias, 0, target))
        top, mass = _top_and_mass(
            own, at(bias, 0, first), count, weights.address != 0, own + logits.row_stride
        )
        write_float(at(logprob, row, 0), target_score - top - math.log(mass))
        if weights.address:
            weight = read_float(at(weights, row, 0))
            scale = real(weight / mass)
            for k in range(0, count, WIDTH):
                store(own + 4 * k, count - k, load(own + 4 * k, count - k) * scale)
            write_float(at(logits, row, target), read_float(at(logits, row, target)) - weight)


def rule_out(thread: int, threads: int, logits: Matrix, words: Matrix, targets: Matrix) -> None:
    first_row, end_row = share(logits.rows, 1, thread, threads)
    for row in range(first_row, end_row):
        target, column, left = read_int32(at(targets, row, 0)), int64(0), words.rows
        while left > 1:
            half = left // 2
            column, left = column + half * (read_int32(at(words, column + half - 1, 0)) < target), left - half
        while column < words.rows and read_int32(at(words, column, 0)) == target:
            write_float(at(logits, row, column), -math.inf)
            column += 1


def score_slabs(
    thread: int,
    threads: int,
    multiply: int,
    target_scores: Matrix,
    tops: Matrix,
    masses: Matrix,
    x: Matrix,
    weight: Matrix,
    panels: Matrix,
    bias: Matrix,
    targets: Matrix,
    slab_columns: int,
    block_rows: int,
    blocks: Matrix,
    scratch: Matrix,
) -> None:
    """`_top_and_mass` of each row of x @ weight.T within each slab of columns, as [slab, row].

    A slab's weights stay in cache while all the rows pass. `blocks` has room for each thread's block of
    logits, and `multiply` is the code of `products.multiply`.
    """
    row_blocks, absent = ceil_div(x.rows, block_rows), Matrix(0, 0, 0, 0, 0)
    block, own_scratch = (
        part(blocks, thread * block_rows, blocks.rows, 0, blocks.columns),
        part(scratch, thread, scratch.rows, 0, scratch.columns),
    )
    first_piece, end_piece = share(tops.rows * row_blocks, 1, thread, threads)
    for piece in range(first_piece, end_piece):
        slab = piece // row_blocks
        first_row, end_row = share(x.rows, 1, piece % row_blocks, row_blocks)
        first, end = slab * slab_columns, min((slab + 1) * slab_columns, weight.rows)
        logits, own_x = (
            part(block, 0, end_row - first_row, 0, end - first),
            part(x, first_row, end_row, 0, x.columns),
        )
        own_weight = part(weight, first, end, 0, weight.columns)
        own_panels = part(panels, first // PANEL, panels.rows, 0, panels.columns)
        matrices = logits, own_x, own_weight, own_panels, absent, absent, absent, absent, own_scratch
        call_kernel(multiply, 0, 1, (*matrices, int64(0), int64(1), int64(1)))
        for row in range(first_row, end_row):
            own, target = at(logits, row - first_row, 0), read_int32(at(targets, row, 0))
            if first <= target < end:
                score = read_float(own + 4 * (target - first)) + read_float(at(bias, 0, target))
                write_float(at(target_scores, row, 0), score)
            top, mass = _top_and_mass(own, at(bias, 0, first), end - first, False, 0)
            write_float(at(tops, slab, row), top)
            write_float(at(masses, slab, row), mass)


def join_slabs(thread: int, threads: int, logprob: Matrix, tops: Matrix, masses: Matrix) -> None:
    """Take each row's log normaliser from `logprob`, which has its target's score."""
    first_row, end_row = share(logprob.rows, 1, thread, threads)
    for row in range(first_row, end_row):
        top, mass = read_float(at(tops, 0, row)), 0.0
        for slab in range(tops.rows):
            top = max(top, read_float(at(tops, slab, row)))
        for slab in range(tops.rows):
            mass += read_float(at(masses, slab, row)) * math.exp(read_float(at(tops, slab, row)) - top)
        write_float(at(logprob, row, 0), read_float(at(logprob, row, 0)) - top - math.log(mass))
