"""One step of a decoder: rnnlm beside onnxruntime's best on the exported model, in one run.

    python benchmarks/step.py data/ptb/ptb.test.txt

A step extends each hypothesis by a word and gives the exactly normalised score of a next word. onnxruntime
is tried with one thread and with all, in float32 and quantised to int8, and its fastest way counts. Each
figure is the best of several turns, and both sides' scores must agree.
"""

import argparse
import functools
import itertools
import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime.quantization import quantize_dynamic
from peak import peak_flops
from table import HEADER, Row
from untrained import LSTM_CASES, saved_models

import rnnlm
from rnnlm.formats.onnx import export_onnx

Way = Callable[[np.ndarray], float]  # from ids [steps, hypotheses] to the sum of their scores
TOLERANCES = {"float32": 1e-5, "int16": 1e-3, "bfloat16": 1e-2, "int8": 1e-2}


def by_onnxruntime(session: onnxruntime.InferenceSession, eos: int, ids: np.ndarray) -> float:
    ports, rows, total = session.get_inputs()[1:], np.arange(ids.shape[1]), 0.0
    names = ["words", *(port.name for port in ports)]
    words, state = (
        np.full_like(ids[0], eos),
        [np.zeros((len(rows), port.shape[1]), np.float32) for port in ports],
    )
    for targets in ids:
        logprobs, *state = session.run(None, dict(zip(names, [words[None], *state], strict=True)))
        total, words = total + logprobs[0, rows, targets].sum(dtype=np.float64), targets
    return total


def by_step(model: rnnlm.Model, ids: np.ndarray) -> float:
    rows, (logprobs, state) = np.arange(ids.shape[1]), model.start()
    total, state = logprobs[0, ids[0]].sum(dtype=np.float64), state[rows * 0]
    for words, targets in itertools.pairwise(ids):
        logprobs, state = model.step(words, state)
        total += logprobs[rows, targets].sum(dtype=np.float64)
    return total


def by_word_scorer(scorer: rnnlm.WordScorer, spellings: np.ndarray, ids: np.ndarray) -> float:
    histories, total = [scorer.start() for _ in ids[0]], 0.0
    for words in spellings[ids].tolist():
        if len(words) == 1:
            logprob, histories[0] = scorer.score(histories[0], words[0])
        else:
            logprobs, histories = scorer.score_many(histories, words)
            logprob = logprobs.sum()
        total += logprob
    return total


def peer_ways(path: Path, eos: int, work: Path) -> dict[str, Way]:
    export_onnx(path, work / "float32.onnx")
    quantize_dynamic(work / "float32.onnx", work / "int8.onnx")
    ways = {}
    for kind, threads in itertools.product(("float32", "int8"), {1, len(os.sched_getaffinity(0))}):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(work / f"{kind}.onnx", options)
        ways[f"{kind}, {threads} threads"] = functools.partial(by_onnxruntime, session, eos)
    return ways


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path, help="gives the untrained models their words")
    parser.add_argument("--cases", nargs="+", choices=LSTM_CASES, default=["small", "86k-words"])
    parser.add_argument("--precisions", nargs="+", choices=TOLERANCES, default=[*TOLERANCES])
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    print(HEADER)
    for case, path in saved_models(args.cases, ["softmax"], args.text.read_text().splitlines()):
        ours: dict[tuple[str, str], Way] = {}
        for precision in args.precisions:
            model = rnnlm.load(path, device="cpu", precision=precision)
            spellings = np.array(model.vocabulary.names, object)
            ours["step", precision] = functools.partial(by_step, model)
            ours["word_scorer", precision] = functools.partial(
                by_word_scorer, model.word_scorer(units=True), spellings
            )
        with tempfile.TemporaryDirectory() as work:
            theirs = peer_ways(path, model.vocabulary.eos, Path(work))
        for hypotheses in (1, 16):
            steps = max(16, 4_000_000 // len(spellings) // (1 + hypotheses // 4))
            ids = np.random.default_rng(0).integers(min(2000, len(spellings)), size=(steps, hypotheses))
            seconds, totals = {}, {}
            for _, (name, way) in itertools.product(range(args.turns), [*ours.items(), *theirs.items()]):
                time.sleep(0.1)  # The other side's threads spin for a while after their work.
                started = time.perf_counter()
                totals[name] = way(ids)
                seconds[name] = min(seconds.get(name, np.inf), (time.perf_counter() - started) / steps)
            best = min(theirs, key=seconds.__getitem__)
            for name in ours:
                if not np.isclose(totals[name], totals["float32, 1 threads"], TOLERANCES[name[1]]):
                    sys.exit(f"the two sides disagree: {totals}")
                (call, precision), speed = name, hypotheses / seconds[name]
                share = speed * case.flops_per_token / 3 / peak_flops(precision)
                feature, peer = f"{call} of {hypotheses}: {path.stem}", hypotheses / seconds[best]
                row = Row(feature, precision, speed, 0, peer, f"onnxruntime, {best}", share)
                print(row._replace(notes=f"{seconds[name] * 1e6:,.0f} µs a step"), flush=True)


if __name__ == "__main__":
    main()
