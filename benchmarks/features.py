"""The speed of each feature, from the command line and from Python, on a small input and a large one.

    python benchmarks/features.py data/ptb/ptb.train.txt

Each figure is one run from start to end, with kernels cached. A command's includes starting Python, and both
include loading the model. The small input is 20 lines.
"""

import argparse
import itertools
import math
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from table import HEADER, Row, count_tokens, run_command

import rnnlm
from rnnlm.config import DataConfig
from rnnlm.corpus.markers import BOS, EOS
from rnnlm.corpus.training_text import TrainingCorpus

# No kernel was tuned on these sizes.
CONFIG = """
device = "cpu"
[data]
train = "all.txt"
valid = "small.txt"
[model]
embedding = 141
hidden = 237
output = "softmax"
[train]
epochs = 1
"""
TRAINING = {
    "lstm, softmax, by sentence, adamw": [],
    **{cell: [f"model.cell={cell}"] for cell in ("gru", "tanh", "relu", "sigmoid")},
    **{f"{output} output": [f"model.output={output}"] for output in ("class", "sampled")},
    "stream": ["data.mode=stream"],
    "sgd": ["train.optimizer=sgd"],
    "sgd with momentum": ["train.optimizer=sgd", "train.momentum=0.9", "train.lrate=2"],
    **{precision: [f"precision={precision}"] for precision in ("float32", "bfloat16", "int16", "int8")},
    "every regulariser": [
        *(f"model.{key}=0.1" for key in ("word_dropout", "weight_dropout", "ar", "tar")),
        *("model.locked_dropout=true", "model.layer_norm=true", "train.average_after=0"),
    ],
    "characters": ["data.unit=char"],
}
LINES = {"small": 20, "large": 3000}


class Job(NamedTuple):
    name: str
    tokens: int
    command: list[str]
    call: Callable[[], object]


def seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def write_arpa(path: Path, lines: list[str]) -> int:
    """Every n-gram up to 3, with made-up back-offs. Returns their number."""
    sentences = [[BOS, *line.split(), EOS] for line in lines]
    orders = [
        Counter(" ".join(words[i : i + n]) for words in sentences for i in range(len(words) - n + 1))
        for n in (1, 2, 3)
    ]
    text = ["\\data\\", *(f"ngram {n}={len(grams)}" for n, grams in enumerate(orders, 1))]
    for n, grams in enumerate(orders, 1):
        total, backoff = grams.total(), "\t-0.4" * (n < 3)
        text += [
            "",
            f"\\{n}-grams:",
            *(f"{math.log10(c / total):.6f}\t{g}{backoff}" for g, c in grams.items()),
        ]
    path.write_text("\n".join([*text, "", "\\end\\", ""]))
    return sum(map(len, orders))


def training_jobs(tokens: int, runs: Iterator[int]) -> Iterator[Job]:
    for name, keys in TRAINING.items():
        settings = [*keys, f"train.epoch_words={tokens}"]
        options = [word for key in (*settings, f"out=runs/{next(runs)}") for word in ("--set", key)]
        yield Job(
            f"train: {name}",
            tokens,
            ["train", "--config", "run.toml", *options],
            lambda settings=settings: rnnlm.train("run.toml", [*settings, f"out=runs/{next(runs)}"]),
        )


def other_jobs(size: str, lines: list[str], everything: list[str]) -> Iterator[Job]:
    text, tokens, arpa = f"{size}.txt", count_tokens(lines), f"{size}.arpa"

    def use(name: str, model: str, words: list[str], call: Callable, tokens: int = tokens) -> Job:
        command = [*words, "--model", model, "--device", "cpu"]
        return Job(name, tokens, command, lambda: call(rnnlm.load(model, device="cpu")))

    for mode in ("sentence", "stream"):
        words = ["eval", text, "--mode", mode]
        yield use(
            f"eval: {mode}", "softmax", words, lambda model, mode=mode: model.perplexity(text, mode=mode)
        )
    yield use("eval: class output", "class", ["eval", text], lambda model: model.perplexity(text))
    yield use(
        "eval: with an ARPA model",
        "softmax",
        ["eval", text, "--arpa", "mixed.arpa"],
        lambda model: model.perplexity(text, arpa=rnnlm.ArpaModel("mixed.arpa")),
    )
    few = lines[: max(LINES["small"], len(lines) // 20)]
    Path("few.txt").write_text("\n".join(few))
    words = ["eval", "few.txt", "--dynamic"]
    yield use(
        "eval: dynamic",
        "softmax",
        words,
        lambda model: model.perplexity(few, dynamic=True),
        count_tokens(few),
    )
    for output in ("softmax", "class"):
        yield use(f"score: {output} output", output, ["score", text], lambda model: model.score(lines))
        count = len(lines) // 4
        drawn = count_tokens(rnnlm.load(output, device="cpu").sample(count, seed=0))
        words = ["sample", "--count", str(count), "--seed", "0"]
        yield use(
            f"sample: {output} output", output, words, lambda model, n=count: model.sample(n, seed=0), drawn
        )

    source, read = (text, lines) if size == "small" else ("all.txt", everything)
    data = DataConfig(train="", valid="")
    yield Job(
        "vocab",
        count_tokens(read),
        ["vocab", source],
        lambda: TrainingCorpus(data, [[Path(source)]]).vocabulary(),
    )
    ngrams, words = write_arpa(Path(arpa), read), ["score", "small.txt", "--model", "softmax", "--arpa", arpa]
    yield Job("load an ARPA model (n-grams)", ngrams, words, lambda: rnnlm.ArpaModel(arpa))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path)
    parser.add_argument("--only", default="", help="time the jobs whose names hold this")
    args = parser.parse_args()
    everything = args.text.read_text().splitlines()
    notes: dict[str, str] = {}
    print(HEADER)
    runs = itertools.count()
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        Path("run.toml").write_text(CONFIG)
        for name, count in (LINES | {"all": None}).items():
            Path(f"{name}.txt").write_text("\n".join(everything[:count]))
        write_arpa(Path("mixed.arpa"), everything[: LINES["large"]])
        for output in ("softmax", "class"):
            rnnlm.train("run.toml", [f"out={output}", f"model.output={output}", "train.epoch_words=50000"])
        for size, count in LINES.items():
            lines = everything[:count]
            for job in itertools.chain(
                training_jobs(count_tokens(lines), runs), other_jobs(size, lines, everything)
            ):
                if args.only not in job.name:
                    continue
                if size == "small":
                    job.call()
                command, call = run_command(*job.command)[0], seconds(job.call)
                if size == "small":
                    notes[job.name] = f"{count} lines: command {command:.2f} s, Python {call:.2f} s"
                else:
                    speeds = job.tokens / call, job.tokens / command
                    print(Row(f"{job.name}, start to end", "", *speeds, notes=notes[job.name]), flush=True)

        Path("line.txt").write_text(everything[0])
        line = "eval", "--model", "softmax", "--device", "cpu", "line.txt"
        (helping, _), (cached, _) = run_command("--help"), run_command(*line)
        uncached, _ = run_command(*line, RNNLM_CACHE_DIR="empty")
        times = f"--help {helping:.2f} s; eval of a line {cached:.2f} s, or {uncached:.1f} s with no cache"
        print(Row("start-up", "", 0, notes=times))


if __name__ == "__main__":
    main()
