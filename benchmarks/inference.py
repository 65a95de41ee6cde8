"""Scoring, evaluating and sampling: rnnlm beside PyTorch's best at the same precision, in one run.

    python benchmarks/inference.py data/ptb/ptb.test.txt --nbest lists.nbest

Both sides go from text to results with the same untrained LSTM, whose vocabulary is the commonest words of
the two files, and their log probabilities must agree. Each side has a process of its own. PyTorch's fastest
two ways are found on a part of the work, and then timed in turns with rnnlm on all of it.
"""

import argparse
import itertools
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from peak import peak_flops
from shapes import CASES, Case

import rnnlm
from rnnlm.config.schema import ModelSettings
from rnnlm.corpus.markers import EOS, UNK
from rnnlm.corpus.text import read_lines
from rnnlm.corpus.vocab import Vocabulary
from rnnlm.formats.nbest import read_nbest
from rnnlm.model.file import SavedModel, build_graph
from rnnlm.model.graph import layer_configs
from rnnlm.model.parameters import initial_values

JOBS = {
    "score": "score",
    "stream": "eval, one stream",
    "sentence": "eval, by sentence",
    "sample": "sample, one at a time",
}
SAMPLED_TOKENS = 3000
TRIAL_SHARE = 8  # PyTorch's ways are tried on one line in this many

# In each contender's process: its ways of doing the current job.
_ways: dict[str, Callable[[], float]] = {}


def save_model(case: Case, lines: list[str], path: Path) -> None:
    counted = Counter(word for line in lines for word in line.split() if word != UNK)
    counted.update(f"<filler{number}>" for number in range(case.vocabulary))
    counts = {EOS: len(lines), UNK: 1} | dict(counted.most_common(case.vocabulary - 2))
    vocabulary = Vocabulary([*counts], [*counts.values()])
    layers = layer_configs(ModelSettings(embedding=case.embedding, hidden=case.hidden, dropout=0, tied=False))
    graph = build_graph(layers, vocabulary)
    SavedModel(graph, vocabulary, "stream", "skip", initial_values(graph.tensors, seed=0)).save(path)


def prepare_rnnlm(path: Path, device: str, precision: str, job: str, lines: list[str], tokens: int) -> str:
    model = rnnlm.load(path, device=device, precision=precision)

    def sample() -> float:
        drawn = 0
        while drawn < tokens:
            drawn += len(model.sample(seed=drawn)[0].split()) + 1
        return drawn

    _ways["rnnlm"] = {
        "score": lambda: math.fsum(model.score(lines, unk_penalty=0)),
        "sample": sample,
    }.get(job, lambda: model.perplexity(lines, mode=job).logprob)
    return model.backend.description


def prepare_peer(
    path: Path, device: str, precision: str, job: str, lines: list[str], tokens: int
) -> list[str]:
    from inference_peer import Peer

    peer = Peer(path, device, precision)
    _ways.clear()
    _ways.update(peer.sampling_ways(tokens) if job == "sample" else peer.scoring_ways(lines, job == "stream"))
    return [*_ways]


def timed(way: str) -> tuple[float, float]:
    """The seconds that the job takes, and its result."""
    time.sleep(0.2)  # The other side's threads spin for a while after their work.
    started = time.perf_counter()
    result = _ways[way]()
    return time.perf_counter() - started, result


class Contest:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, context = args, multiprocessing.get_context("spawn")
        self.ours, self.theirs = ProcessPoolExecutor(1, context), ProcessPoolExecutor(1, context)
        self.ours.submit(int).result()
        # These settings make PyTorch faster on a CPU: they stop malloc returning its buffers after each use.
        os.environ.update(MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_="4000000000")
        self.theirs.submit(int).result()
        self.device = ""

    def row(self, path: Path, precision: str, job: str, lines: list[str]) -> str:
        settings, results = (path, self.args.device, precision, job), {}

        def speed(way: str, lines: list[str]) -> float:
            seconds, results[way] = (self.ours if way == "rnnlm" else self.theirs).submit(timed, way).result()
            return (
                results[way] if job == "sample" else sum(len(line.split()) + 1 for line in lines)
            ) / seconds

        part = lines[::TRIAL_SHARE] if self.args.device == "cpu" else lines
        ways = self.theirs.submit(prepare_peer, *settings, part, SAMPLED_TOKENS // TRIAL_SHARE).result()
        trials = {way: max(speed(way, part) for _ in range(2)) for way in ways}
        print(path.stem, precision, job, {way: round(rate) for way, rate in trials.items()}, file=sys.stderr)
        finalists = sorted(trials, key=trials.__getitem__)[-2:]

        self.theirs.submit(prepare_peer, *settings, lines, SAMPLED_TOKENS).result()
        self.device = self.ours.submit(prepare_rnnlm, *settings, lines, SAMPLED_TOKENS).result()
        speed("rnnlm", lines)
        rounds = [[speed(way, lines) for way in ("rnnlm", *finalists)] for _ in range(self.args.rounds)]
        ours, *theirs = map(statistics.median, zip(*rounds, strict=True))
        best, way = max(zip(theirs, finalists, strict=True))
        tolerance = 1e-5 if precision == "float32" else 1e-2
        if job != "sample" and not math.isclose(results["rnnlm"], results[way], rel_tol=tolerance):
            sys.exit(f"the two sides disagree: {results['rnnlm']} and {results[way]}")
        figures = f"{ours:,.0f} | {best:,.0f} | {way} | {ours / best:.2f}"
        if self.args.device == "cpu":
            figures += f" | {ours * CASES[path.stem].flops_per_token / 3 / peak_flops():.0%}"
        return f"| {JOBS[job]} | {path.stem} | {precision} | {figures} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--nbest", type=Path, help="`utt-N words` lines to score, in place of the text")
    parser.add_argument("text", type=Path, help="the text to evaluate")
    parser.add_argument(
        "--cases", nargs="+", choices=["small", "medium", "large", "odd", "250k-words"], default=["small"]
    )
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=[*JOBS])
    parser.add_argument("--precisions", nargs="+", choices=["float32", "bfloat16"], default=["float32"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    text = [*filter(str.strip, read_lines(args.text))]
    hypotheses = read_nbest(args.nbest).sentences if args.nbest else text

    contest = Contest(args)
    columns = ["job", "model", "precision", "rnnlm", "PyTorch's best", "its way", "ratio"]
    columns += [f"share of {peak_flops() / 1e9:.0f} GFLOP/s"] if args.device == "cpu" else []
    print(f"| {' | '.join(columns)} |", "|---" * len(columns) + "|", sep="\n")
    with tempfile.TemporaryDirectory() as directory:
        for name in args.cases:
            path = Path(directory, f"{name}.safetensors")
            save_model(CASES[name], hypotheses + text, path)
            for precision, job in itertools.product(args.precisions, args.jobs):
                print(contest.row(path, precision, job, hypotheses if job == "score" else text), flush=True)
    print(f"\nTokens per second on {contest.device}")


if __name__ == "__main__":
    main()
