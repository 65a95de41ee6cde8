"""Kernels that work row by row: gather, scatter and softmax."""

import math

from rnnlm.backend.cpu.arguments import at, matrix, number, share
from rnnlm.backend.cpu.compiling import helper
from rnnlm.backend.cpu.grouped import row_class_range
from rnnlm.backend.cpu.machine import WIDTH
from rnnlm.backend.cpu.simd import (
    Vec,
    exp,
    largest,
    load,
    maximum,
    positions,
    prefetch,
    read_float,
    read_int32,
    real,
    store,
    total,
    where,
    whole,
    write_float,
)


@helper
def _clear(target: int, count: int) -> None:
    for k in range(0, count, WIDTH):
        store(target + 4 * k, count - k, real(0.0))


@helper
def _add(target: int, source: int, count: int) -> None:
    for k in range(0, count, WIDTH):
        store(target + 4 * k, count - k, load(target + 4 * k, count - k) + load(source + 4 * k, count - k))


def gather(arguments: int, thread: int, threads: int) -> None:
    out, table, ids = matrix(arguments, 0), matrix(arguments, 1), matrix(arguments, 2)
    first, end = share(out.rows, 1, thread, threads)
    for row in range(first, end):
        source, target = at(table, read_int32(at(ids, row, 0)), 0), at(out, row, 0)
        for k in range(0, out.columns, WIDTH):
            store(target + 4 * k, out.columns - k, load(source + 4 * k, out.columns - k))


def scatter(arguments: int, thread: int, threads: int) -> None:
    table, ids, rows = matrix(arguments, 0), matrix(arguments, 1), matrix(arguments, 2)
    for adding in range(number(arguments, 3), 2):
        for row in range(rows.rows):
            word = read_int32(at(ids, row, 0))
            if word % threads != thread:
                continue
            if adding:
                _add(at(table, word, 0), at(rows, row, 0), rows.columns)
            else:
                _clear(at(table, word, 0), rows.columns)


@helper
def _scores(logits: int, bias: int, k: int, count: int) -> Vec:
    scores = load(logits + 4 * k, count - k) + load(bias + 4 * k, count - k)
    return (
        scores
        if count - k >= WIDTH
        else where(positions() < whole(max(count - k, 0)), scores, real(-math.inf))
    )


def softmax(arguments: int, thread: int, threads: int) -> None:
    """The gradient, if there are weights, replaces the logits. Outside a class_range they are left alone."""
    logprob, all_logits, all_bias = matrix(arguments, 0), matrix(arguments, 1), matrix(arguments, 2)
    targets, class_range, weights = matrix(arguments, 3), matrix(arguments, 4), matrix(arguments, 5)
    first_row, end_row = share(logprob.rows, 1, thread, threads)
    for row in range(first_row, end_row):
        first, end = row_class_range(class_range, row) if class_range.address else (0, all_logits.columns)
        logits, bias, count = at(all_logits, row, first), at(all_bias, 0, first), end - first
        target = 4 * (read_int32(at(targets, row, 0)) - first)
        target_score = read_float(logits + target) + read_float(bias + target)
        # Whole vectors go through loops without a branch. The tail, which may be empty, follows.
        body = count - count % (2 * WIDTH)
        tail, further = _scores(logits, bias, body, count), _scores(logits, bias, body + WIDTH, count)
        even, odd = tail, further
        for k in range(0, 4 * body, 8 * WIDTH):
            even = maximum(even, _scores(logits + k, bias + k, 0, WIDTH))
            odd = maximum(odd, _scores(logits + k, bias + k, WIDTH, 2 * WIDTH))
        top = largest(maximum(even, odd))
        tail, further = exp(tail - real(top)), exp(further - real(top))
        # Short runs in float32, added up in float64, keep a large vocabulary's sum exact.
        mass = 0.0 + total(tail + further)
        for start in range(0, 4 * body, 512 * WIDTH):
            run = real(0.0)
            for k in range(start, min(4 * body, start + 512 * WIDTH), 8 * WIDTH):
                even = exp(_scores(logits + k, bias + k, 0, WIDTH) - real(top))
                odd = exp(_scores(logits + k, bias + k, WIDTH, 2 * WIDTH) - real(top))
                run = run + (even + odd)
                if weights.address:
                    store(logits + k, WIDTH, even)
                    store(logits + k + 4 * WIDTH, WIDTH, odd)
                prefetch(logits + all_logits.row_stride + k)
            mass += total(run)
        write_float(at(logprob, row, 0), target_score - top - math.log(mass))
        if weights.address:
            weight = read_float(at(weights, row, 0))
            scale = real(weight / mass)
            for k in range(0, 4 * body, 4 * WIDTH):
                store(logits + k, WIDTH, load(logits + k, WIDTH) * scale)
            store(logits + 4 * body, count - body, tail * scale)
            store(logits + 4 * (body + WIDTH), count - body - WIDTH, further * scale)
            write_float(logits + target, read_float(logits + target) - weight)
