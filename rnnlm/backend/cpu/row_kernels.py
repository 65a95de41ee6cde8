"""Kernels that copy or add whole rows: gather, scatter and scan."""

from rnnlm.backend.cpu.arguments import Matrix, at, share
from rnnlm.backend.cpu.machine import WIDTH
from rnnlm.backend.cpu.simd import load, prefetch, read_int32, real, store

# Rows between fetching one from the table and using it.
LEAD = 4


def gather(thread: int, threads: int, out: Matrix, table: Matrix, ids: Matrix) -> None:
    first, end = share(out.rows, 1, thread, threads)
    for row in range(first, end):
        source, target = at(table, read_int32(at(ids, row, 0)), 0), at(out, row, 0)
        coming = at(table, read_int32(at(ids, min(row + LEAD, end - 1), 0)), 0)
        for k in range(0, out.columns, WIDTH):
            prefetch(coming + 4 * k)
            store(target + 4 * k, out.columns - k, load(source + 4 * k, out.columns - k))


def scatter(thread: int, threads: int, table: Matrix, ids: Matrix, rows: Matrix, accumulate: int) -> None:
    """Each id belongs to one thread, which adds its rows in order."""
    for adding in range(accumulate, 2):
        for row in range(rows.rows):
            word, coming = read_int32(at(ids, row, 0)), read_int32(at(ids, min(row + LEAD, rows.rows - 1), 0))
            for k in range(0, rows.columns if coming % threads == thread else 0, WIDTH):
                prefetch(at(table, coming, k))
            source, target = at(rows, row, 0), at(table, word, 0)
            for k in range(0, rows.columns if word % threads == thread else 0, WIDTH):
                count = rows.columns - k
                sums = load(target + 4 * k, count) + load(source + 4 * k, count) if adding else real(0.0)
                store(target + 4 * k, count, sums)


def scan(thread: int, threads: int, sums: Matrix, factors: Matrix, sequences: int, reverse: int) -> None:
    first, end = share(sequences, 1, thread, threads)
    for turn in range(sequences, sums.rows, sequences):
        start = sums.rows - turn if reverse else turn
        for row in range(start + first, start + end):
            source, target = at(sums, row - sequences, 0), at(sums, row, 0)
            if reverse:
                source, target = target, source
            for k in range(0, sums.columns, WIDTH):
                count = sums.columns - k
                carried = load(at(factors, row, k), count) * load(source + 4 * k, count)
                store(target + 4 * k, count, load(target + 4 * k, count) + carried)
