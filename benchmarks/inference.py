"""Scoring, evaluating and sampling: rnnlm beside the best of PyTorch and onnxruntime at equal precision.

    python benchmarks/inference.py data/ptb/ptb.test.txt --nbest lists.nbest

Both sides go from text to results with the same untrained LSTM, whose vocabulary is the commonest words of
the two files, and their log probabilities must agree. Each side has a process of its own. The peer's fastest
two ways are found on the whole work, and then timed in turns with rnnlm.
"""

import argparse
import itertools
import math
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from peak import peak_flops
from shapes import Case
from table import HEADER, Row, count_tokens, run_command
from untrained import LSTM_CASES, OUTPUTS, saved_models

import rnnlm
from rnnlm.corpus.text import read_lines
from rnnlm.formats.nbest import read_nbest

JOBS = {
    "score": "score",
    "stream": "eval by stream",
    "sentence": "eval by sentence",
    "sample": "sample",
}
SAMPLED_TOKENS = 3000
PAUSE = 0.2  # seconds before a turn, since the other side's threads spin for a while after their work

# In each contender's process: its ways of doing the current job.
_ways: dict[str, Callable[[], float]] = {}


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


def command_speed(path: Path, device: str, precision: str, job: str, lines: list[str], tokens: int) -> float:
    """From start to end."""
    options, text = ("--model", path, "--device", device, "--precision", precision), path.with_suffix(".txt")
    if job == "sample":
        seconds, drawn = run_command("sample", *options, "--length", tokens, "--seed", 0)
        return count_tokens(drawn.splitlines()) / seconds
    text.write_text("\n".join(lines), encoding="utf-8")
    words = ["score"] if job == "score" else ["eval", "--mode", job]
    return count_tokens(lines) / run_command(*words, *options, text)[0]


def timed(way: str, pause: float) -> tuple[float, float]:
    """The seconds that the job takes, and its result."""
    time.sleep(pause)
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

    def row(self, case: Case, path: Path, precision: str, job: str, lines: list[str]) -> Row:
        settings, results, flops = (path, self.args.device, precision, job), {}, case.flops_per_token / 3
        share = min(1.0, self.args.gigaflops * 1e9 / (flops * count_tokens(lines)))
        lines, sampled = lines[: math.ceil(share * len(lines))], max(160, round(share * SAMPLED_TOKENS))

        def speed(way: str, pause: float = 0.0) -> float:
            side = self.ours if way == "rnnlm" else self.theirs
            seconds, results[way] = side.submit(timed, way, pause).result()
            return (results[way] if job == "sample" else count_tokens(lines)) / seconds

        ways = self.theirs.submit(prepare_peer, *settings, lines, sampled).result()
        trials = {}
        for way in ways:
            trials[way] = speed(way)
            # The first run may have compiled. Any other that is far behind cannot catch up.
            if "compile" in way or trials[way] > max(trials.values()) / 2:
                trials[way] = max(trials[way], speed(way))
        print(path.stem, precision, job, {way: round(rate) for way, rate in trials.items()}, file=sys.stderr)
        finalists = sorted(trials, key=trials.__getitem__)[-2:]

        self.device = self.ours.submit(prepare_rnnlm, *settings, lines, sampled).result()
        speed("rnnlm")
        rounds = [[speed(way, PAUSE) for way in ("rnnlm", *finalists)] for _ in range(self.args.rounds)]
        ours, *theirs = map(statistics.median, zip(*rounds, strict=True))
        best, way = max(zip(theirs, finalists, strict=True))
        tolerance = 1e-5 if precision == "float32" else 1e-2
        if job != "sample" and not math.isclose(results["rnnlm"], results[way], rel_tol=tolerance):
            sys.exit(f"the two sides disagree: {results['rnnlm']} and {results[way]}")
        row = Row(
            f"{JOBS[job]}: {path.stem}", precision, ours, command_speed(*settings, lines, sampled), best, way
        )
        return row._replace(share=ours * flops / peak_flops(precision)) if self.args.device == "cpu" else row


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--nbest", type=Path, help="`utt-N words` lines to score, in place of the text")
    parser.add_argument("text", type=Path, help="the text to evaluate")
    parser.add_argument("--cases", nargs="+", choices=LSTM_CASES, default=["small"])
    parser.add_argument("--outputs", nargs="+", choices=OUTPUTS, default=["softmax"])
    parser.add_argument("--gigaflops", type=float, default=150, help="a larger model gets less of the text")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=[*JOBS])
    parser.add_argument("--precisions", nargs="+", choices=["float32", "bfloat16"], default=["float32"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    text = [*filter(str.strip, read_lines(args.text))]
    hypotheses = read_nbest(args.nbest).sentences if args.nbest else text

    contest = Contest(args)
    print(HEADER)
    for case, path in saved_models(args.cases, args.outputs, hypotheses + text):
        for precision, job in itertools.product(args.precisions, args.jobs):
            print(contest.row(case, path, precision, job, hypotheses if job == "score" else text), flush=True)
    print(f"\nTokens per second on {contest.device}")


if __name__ == "__main__":
    main()
