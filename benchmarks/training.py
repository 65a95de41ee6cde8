"""Training tokens per second, rnnlm beside PyTorch's best mode, in one run.

    python benchmarks/training.py --device cpu small medium

A step is forward, backward, clipping and the update, on word ids in memory. Each contender has a
process of its own, so that peak memory is its own. All are warmed up first, then timed in turns.
"""

import argparse
import functools
import itertools
import json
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
from typing import Any

import numpy as np
import tomli_w
from shapes import AWD, AWD_WEIGHT_DECAY, CASES, CLIP, LRATES, RANK, ROUNDS, ZIPF_EPOCH_TOKENS, Case
from table import HEADER, Row, run_command

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

TEXT_TOKENS = 900_000
Step = Callable[[], None]
_prepared: dict[str, Any] = {}  # in a contender's process: by mode, a cached maker of (step, wait)


def text_ids(case: Case, text: Path) -> np.ndarray:
    """[time, sequence]"""
    shape = TEXT_TOKENS // case.batch_size, case.batch_size
    if case.samples:
        return np.random.default_rng(0).choice(case.vocabulary, shape, p=case.frequencies).astype(np.int32)
    words = text.read_text(encoding="utf-8").replace("\n", " </s> ").split()
    ids = {word: rank for rank, (word, _) in enumerate(Counter(words).most_common(case.vocabulary - 1))}
    stream = np.array([ids.get(word, len(ids)) for word in words], np.int32)
    return np.ascontiguousarray(np.resize(stream, shape[::-1]).T)


def model_keys(case: Case) -> dict[str, Any]:
    keys = {"cell": case.cell, "embedding": case.embedding, "hidden": case.hidden, "dropout": case.dropout}
    if case.samples:
        keys |= {"output": "sampled", "samples": case.samples}
    if case.mixtures:
        keys |= {"output": "mixture", "mixtures": case.mixtures}
    if case.cell == "mogrifier":
        keys |= {"rounds": ROUNDS, "rank": RANK}
    keys |= {"tied": bool(case.awd or case.samples or case.mixtures), "layer_norm": case.samples > 0}
    return keys | {"locked_dropout": case.awd} | (AWD if case.awd else {})


def command_speed(case: Case, precision: str, device: str, tokens: int) -> float:
    """Of an epoch of `rnnlm train`, by its own clock: the steps, and reading the text."""
    train = {"optimizer": case.optimizer, "lrate": LRATES[case.optimizer], "clip": CLIP, "epochs": 1}
    train |= {"batch_size": case.batch_size, "bptt": case.bptt, "average_share": 0.0}
    ids = np.random.default_rng(0).choice(case.vocabulary, (tokens // 20, 19), p=case.frequencies)
    lines = [" ".join(f"w{number}" for number in line) + "\n" for line in ids.tolist()]
    with tempfile.TemporaryDirectory() as directory:
        words = [f"w{number}\n" for number in range(case.vocabulary - 2)]
        data = {"dir": directory, "mode": "stream", "ids": False}
        for name, text in (("train", lines), ("valid", lines[:1]), ("vocab", words)):
            Path(directory, name).write_text("".join(text))
            data[name] = name
        config = {"device": device, "precision": precision, "out": f"{directory}/run"}
        config |= {"data": data, "model": {"output": "softmax"} | model_keys(case), "train": train}
        Path(directory, "run.toml").write_text(tomli_w.dumps(config))
        run_command("train", "--config", Path(directory, "run.toml"))
        epoch = json.loads(Path(directory, "run", "metrics.jsonl").read_text())
    return epoch["train_tokens"] / epoch["train_seconds"]


def build_train_step(case: Case, backend):
    from rnnlm.config.schema import ModelSettings
    from rnnlm.model.graph import Graph, layer_configs
    from rnnlm.model.layer import Lexicon, Shape
    from rnnlm.model.parameters import Weights, initial_values
    from rnnlm.trainer import TrainStep
    from rnnlm.training.optimizers import AdamW, Sgd
    from rnnlm.training.state import TrainingState

    model = ModelSettings(**model_keys(case))
    graph = Graph(layer_configs(model), Lexicon(case.frequencies * ZIPF_EPOCH_TOKENS))
    weights = Weights(backend, graph.tensors)
    weights.upload(initial_values(graph.starting_tensors(0.05), seed=0))
    optimizer = (
        Sgd(weight_decay=AWD_WEIGHT_DECAY * case.awd) if case.optimizer == "sgd" else AdamW(weight_decay=0.01)
    )
    shape = Shape(case.bptt, case.batch_size)
    return TrainStep(
        TrainingState(graph, weights, shape, optimizer, clip=CLIP, epoch_tokens=ZIPF_EPOCH_TOKENS)
    )


def prepare_rnnlm(case: Case, modes: list[str], device: str, text: Path) -> str:
    from rnnlm.backend import open_backend
    from rnnlm.reader import Batch

    backend = open_backend(device, modes[0])
    train_step, ids = build_train_step(case, backend), text_ids(case, text)
    ones = np.ones((case.bptt, case.batch_size), np.int32)
    windows = (ids[start : start + case.bptt + 1] for start in range(0, len(ids) - case.bptt - 1, case.bptt))
    batches = itertools.cycle(Batch(window[:-1], window[1:], ones, ones) for window in windows)

    def wait() -> None:
        assert np.isfinite(train_step.state.loss.mean_logprob())

    def step() -> None:
        train_step(next(batches), LRATES[case.optimizer])

    _keep(modes[0], lambda: step, wait)
    return f"rnnlm on {backend.description} in {backend.step_precision}"


def prepare_peer(case: Case, modes: list[str], device: str, text: Path) -> str:
    import peer
    import torch

    ids = text_ids(case, text)
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    notes = ""
    for mode in modes:
        try:
            _keep(mode, functools.partial(peer.trainer, case, mode, ids, device), wait)
        except RuntimeError as error:
            print(f"{mode}: {error}", file=sys.stderr)
            notes += f", which cannot run {mode} here"
    return f"PyTorch {torch.__version__}{notes}"


def _keep(mode: str, build: Callable[[], Step], wait: Callable[[], None]) -> None:
    @functools.cache
    def warm() -> tuple[Step, Callable[[], None]]:
        # PyTorch's CUDA graphs point into memory that later ones reuse, so only the latest is kept.
        for other in _prepared.values():
            other.cache_clear()
        step = build()
        for _ in range(2):
            step()
        wait()
        return step, wait

    warm()
    _prepared[mode] = warm


def steps_per_second(mode: str, seconds: float) -> float:
    if mode not in _prepared:
        return 0.0
    step, wait = _prepared[mode]()

    def timed(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            step()
        wait()
        return (time.perf_counter() - started) / count

    # A precision that the processor has to emulate can take many seconds a step.
    if (first := timed(1)) > 2 * seconds:
        return 1 / first
    return 1 / timed(max(2, round(seconds / timed(1))))


def peak_flops(precision: str) -> float:
    import peak

    return peak.peak_flops(precision)


def peak_megabytes() -> float:
    # Unlike ru_maxrss, this does not start from the parent's.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def peer_modes(case: Case, device: str, precisions: list[str]) -> list[list[str]]:
    """The modes, grouped by process."""
    capturable = ["", "+compile"] + ["+compile+compile-update"] * (case.optimizer == "sgd")
    sparse_only = ["+compile+compile-update", "+adaptive", "+adaptive+compile-update"] * (case.samples > 0)
    variants = capturable + sparse_only
    if device == "cpu":
        return [[precision + extras] for precision in precisions for extras in variants]
    variants += [f"{extras}+graph" for extras in capturable]
    return [
        ["float32"] * (precision == "tf32") + [precision + extras for extras in variants]
        for precision in precisions
    ]


class Contest:
    """One case. Making it starts the contenders' warm-up."""

    def __init__(self, name: str, args: argparse.Namespace) -> None:
        self.name, self.case, self.args = name, CASES[name], args
        self.pools, self.ready = {}, []
        self.ours = {mode: self._enter(prepare_rnnlm, [mode]) for mode in args.precisions.split(",")}
        # These settings make PyTorch faster on a CPU: they stop malloc returning its buffers at each step.
        os.environ.update(MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_="4000000000")
        chosen = [[mode] for mode in args.peer_modes.split(",")] if args.peer_modes else None
        for modes in chosen or peer_modes(self.case, args.device, args.peer_precisions.split(",")):
            self.pools |= dict.fromkeys(modes, self._enter(prepare_peer, modes))
        del os.environ["MALLOC_MMAP_MAX_"], os.environ["MALLOC_TRIM_THRESHOLD_"]

    def _enter(self, prepare: Callable[..., str], modes: list[str]) -> ProcessPoolExecutor:
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.ready.append(pool.submit(prepare, self.case, modes, self.args.device, self.args.text))
        if self.args.device == "cpu":
            self.ready[-1].exception()
        return pool

    def _speed(self, pool: ProcessPoolExecutor, mode: str) -> float:
        """0 for a mode of the peer that fails, or that takes its process with it."""
        try:
            return self.case.tokens * pool.submit(steps_per_second, mode, self.args.seconds).result()
        except RuntimeError as error:
            if pool in self.ours.values():
                raise
            print(f"{self.name}, {mode}: {error}", file=sys.stderr)
            return 0.0

    def rows(self) -> list[Row]:
        """One for each of our precisions."""
        first = {mode: self._speed(pool, mode) for mode, pool in self.pools.items()}
        print(self.name, {mode: round(speed) for mode, speed in first.items()}, file=sys.stderr)
        ranked = sorted(first, key=first.__getitem__)
        # Our float32 meets PyTorch's float32, and our other precisions meet its best.
        rivals = {
            own: [mode for mode in ranked if own != "float32" or mode.startswith("float32")][-2:]
            for own in self.ours
        }
        entries = [(pool, own) for own, pool in self.ours.items()]
        entries += [(self.pools[mode], mode) for mode in ranked if any(mode in x for x in rivals.values())]
        rounds = [[self._speed(*entry) for entry in entries] for _ in range(self.args.rounds)]
        speeds = dict(zip(entries, map(statistics.median, zip(*rounds, strict=True)), strict=True))
        rows = []
        for own, pool in self.ours.items():
            ours = speeds[pool, own]
            best, mode = max(
                ((speeds[self.pools[mode], mode], mode) for mode in rivals[own]), default=(0, "")
            )
            row = Row(f"train: {self.name}", own, ours, peer=best, way=mode if best else "failed")
            flops = ours * self.case.flops_per_token
            if self.args.device == "cpu":
                ran = [pool for mode, pool in self.pools.items() if first[mode]]
                own_peak, *peaks = (pool.submit(peak_megabytes).result() for pool in (pool, *ran))
                notes = f"peak {own_peak:,.0f} MB, PyTorch's least {min(peaks, default=0):,.0f}"
                row = row._replace(share=flops / pool.submit(peak_flops, own).result(), notes=notes)
            else:
                row = row._replace(notes=f"{flops / 1e12:,.0f} TFLOP/s")
            if self.args.command:
                tokens = max(round(ours * 4 * self.args.seconds), 4 * self.case.tokens)
                row = row._replace(command=command_speed(self.case, own, self.args.device, tokens))
            rows.append(row)
        for pool in {*self.ours.values(), *self.pools.values()}:
            pool.shutdown(wait=self.args.device == "cpu")
        return rows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precisions", default="auto", help="rnnlm's, with commas")
    parser.add_argument("--peer-precisions", help="default: all that the device has")
    parser.add_argument("--peer-modes", help="only these, with commas; see peer.py")
    parser.add_argument("--text", type=Path, default=ROOT / "data/ptb/ptb.train.txt")
    parser.add_argument("--seconds", type=float, help="for each timing")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--command", action="store_true", help="time `rnnlm train` too")
    args = parser.parse_args()
    on_gpu = args.device == "cuda"
    args.peer_precisions = args.peer_precisions or ("tf32,float16,bfloat16" if on_gpu else "float32,bfloat16")
    args.seconds = args.seconds or (0.1 if on_gpu else 1.0)
    contests = (Contest(name, args) for name in args.cases)
    if on_gpu:
        # Compiling takes most of the time and hardly any of the GPU, so all contenders warm up at once.
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        contests = list(contests)
        for future in [future for contest in contests for future in contest.ready]:
            future.exception()
    names = {}
    print(HEADER)
    for contest in contests:
        for future in contest.ready[: len(contest.ours)]:
            future.result()
        names |= dict.fromkeys(future.result() for future in contest.ready if not future.exception())
        print(*contest.rows(), sep="\n", flush=True)
    print(f"\nTokens per second: {'; '.join(names)}")


if __name__ == "__main__":
    main()
