"""Time and peak memory of the path from text to batches, as the text grows.

Each figure comes from a fresh process on one core. Needs about 1 GB of temporary disk.
"""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import numpy as np
from training import peak_megabytes

from rnnlm.config.schema import DataConfig, Mode
from rnnlm.corpus.training_text import TrainingCorpus, TrainingText
from rnnlm.corpus.vocab import Vocabulary
from rnnlm.reader import Reader

WORDS, SEQUENCES, WINDOW = 100_000, 32, 32


def write_text(path: Path, millions: int, one_line: bool) -> None:
    """A million tokens with Zipf's frequencies, 21 a sentence on average, written again and again."""
    random = np.random.default_rng(0)
    words = np.array([f"w{rank} " for rank in range(WORDS)], object)
    weights = 1 / np.arange(1, WORDS + 1)
    tokens = random.choice(words, 1_000_000, p=weights / weights.sum())
    tokens[random.choice(np.arange(1, len(tokens) - 1, 2), len(tokens) // 21, replace=False)] = "\n"
    tokens[-1] = "\n"
    million = "".join(tokens).replace("\n", "stop " if one_line else "\n")
    with path.open("w") as file:
        file.writelines([million] * millions)


def open_text(path: Path) -> tuple[TrainingText, Vocabulary]:
    corpus = TrainingCorpus(DataConfig(train="", valid=""), [[path]])
    vocabulary = corpus.vocabulary()
    return corpus.open(vocabulary), vocabulary


def prepare(path: Path) -> str:
    start = time.process_time()
    text, vocabulary = open_text(path)
    return (
        f"{text.tokens:,} tokens of {len(vocabulary):,} kinds in {text.sentences:,} lines: "
        f"reading {time.process_time() - start:.1f} s, peak {peak_megabytes():.0f} MB"
    )


def read(path: Path, mode: Mode) -> str:
    start = time.process_time()
    text, vocabulary = open_text(path)
    reader = Reader(
        text,
        vocabulary,
        mode=mode,
        sequences=SEQUENCES,
        window=WINDOW,
        shuffle_seed=(1, 1),
        training_seed=(1, 1),
        reset_rate=0.01,
    )
    cached = time.process_time() - start
    start, start_here = time.process_time(), time.thread_time()
    batches = sum(1 for _ in reader.batches())
    seconds, seconds_here = time.process_time() - start, time.thread_time() - start_here
    peak = peak_megabytes()
    start = time.process_time()
    next(reader.batches(batches - 1))
    return (
        f"  {mode}: start from the cache {cached:.2f} s; a pass {seconds:.2f} s; "
        f"a batch {seconds / batches * 1e6:.1f} µs, "
        f"{seconds_here / batches * 1e6:.1f} µs of it in the consumer's thread; peak {peak:.0f} MB; "
        f"resuming at the end {time.process_time() - start:.3f} s"
    )


@click.command(help=__doc__)
@click.argument("millions", nargs=-1, type=int)
@click.option("--one-line", is_flag=True, help="Write the whole text on one line.")
def main(millions: tuple[int, ...], one_line: bool) -> None:
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as directory, fresh:
        os.environ["RNNLM_CACHE_DIR"] = directory
        path = Path(directory, "text.txt")
        for size in millions or (10, 100):
            fresh.submit(write_text, path, size, one_line).result()
            print(fresh.submit(prepare, path).result(), flush=True)
            for mode in "stream", "sentence":
                print(fresh.submit(read, path, mode).result(), flush=True)


if __name__ == "__main__":
    main()
